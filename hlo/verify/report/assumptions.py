"""What a verdict takes for granted about values that the file does not hold."""

from typing import NamedTuple

from hlo.verify.signature import Signature

_SENTENCES = {
    "tokens": "token ids are within the vocabulary",
    "positions": "positions are consecutive and within the {slots} slots",
    "start": "the first token's position leaves room for the others within the {slots} slots",
    "logit_position": "the token whose logits are returned is one of those passed, named by its {logits}",
    "mask": "the mask is causal: row p opens slots 0 to p and closes the rest",
    "padding_mask": "the attention mask is all ones, so no token is padding",
    "rope_table": "the RoPE table holds exp(i * position * frequency); the frequencies are not in the file",
    "rope_cos": "this RoPE table holds cos(position * frequency); the frequencies are not in the file",
    "rope_sin": "this RoPE table holds sin(position * frequency)",
    "rope_cos_sin": "the RoPE table holds the cosine and sine of position * frequency",
    "rope_frequencies": "the RoPE frequencies are the model's; they are not in the file",
    "epsilon": "the norm's epsilon is the model's; {value:g} was used",
    "scale": "the attention scale is {value:.6g}, which divides the scores by the root of the head size",
    "rope_scale": "the factor on the RoPE table is 1",
    "mask_open": "the mask's value for a visible slot is 0",
    "mask_closed": "the mask's value for a hidden slot is the lowest float",
    "true": "the flag that the mask is built from is true",
    "index_wrap": "the offset for negative indices does not matter, because no index is negative",
}


class Assumption(NamedTuple):
    role: str
    arguments: list[int]
    sentence: str

    def __str__(self) -> str:
        if not self.arguments:
            return self.sentence
        shown = ", ".join(map(str, self.arguments[:4])) + ", ..." * (len(self.arguments) > 4)
        return f"{self.sentence} (argument{'s' * (len(self.arguments) > 1)} {shown})"


def list_assumptions(signature: Signature) -> list[Assumption]:
    found = []
    for role, sentence in _SENTENCES.items():
        if indices := [index for index, port in enumerate(signature.arguments) if port.role == role]:
            value = signature.arguments[indices[0]].value
            found.append(Assumption(role, indices, sentence.format(value=value, **vars(signature))))
    order = "[inputs, outputs]" if signature.inputs_first else "[outputs, inputs]"
    sentence = f"each weight is passed in the role that its use gives it, and square matrices are {order}"
    if any(port.role == "keys" for port in signature.results):
        found.append(Assumption("results", [], "each returned cache is passed back as the one that it came from"))
    return [*found, Assumption("weights", [], sentence)]
