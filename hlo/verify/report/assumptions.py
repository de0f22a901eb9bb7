"""What a verdict takes for granted about values that the file does not hold."""

from collections import defaultdict
from typing import NamedTuple

from hlo.compare.proof.prover import OVER_THE_REALS
from hlo.ir.magnitudes import MASKED
from hlo.verify.assumed import ANGLE_ERROR, FLOAT32_ERROR
from hlo.verify.expectation import describe_value
from hlo.verify.recognise.bind import Binding
from hlo.verify.signature import CACHE_ROLES, ROPE_ROLES, Port, Signature

_SENTENCES = {
    "tokens": "token ids are within the vocabulary",
    "positions": "positions are consecutive, and the first is {starts}",
    "start": "the first token's position is {starts}",
    "logit_position": "the token whose logits are returned is one of those passed, named by its {logits}",
    "mask": "the mask is causal: row p opens slots {first} to p and closes the rest",
    "padding_mask": "the attention mask is all ones, so no token is padding",
    "rope_table": "the RoPE table holds exp(i * position * frequency); {frequencies}",
    "rope_cos": "this RoPE table holds cos(position * frequency); {frequencies}",
    "rope_sin": "this RoPE table holds sin(position * frequency)",
    "rope_cos_sin": "the RoPE table holds the cosine and sine of position * frequency; {frequencies}",
    "rope_frequencies": "the RoPE frequencies are the model's; {frequencies}",
    "epsilon": "the norm's epsilon is {epsilon}",
    "scale": "the attention scale is {value:.6g}",
    "rope_scale": "the factor on the RoPE table is {value:.6g}",
    "embedding_scale": "the factor on the embedding is {value:.6g}",
    "mask_open": "the mask's value for a visible slot is 0",
    "mask_closed": "the mask's value for a hidden slot is the lowest float",
    "true": "the flag that the mask is built from is true",
    "index_wrap": "the offset for negative indices does not matter, because no index is negative",
    "constant": "a scalar is {value:g}",
}


class Assumption(NamedTuple):
    """One sentence of the report's list, with the module's arguments that it is about."""

    role: str
    arguments: list[int]
    sentence: str

    def __str__(self) -> str:
        if not self.arguments:
            return self.sentence
        shown = ", ".join(map(str, self.arguments[:4])) + (", ..." if len(self.arguments) > 4 else "")
        return f"{self.sentence} ({'arguments' if len(self.arguments) > 1 else 'argument'} {shown})"


def describe_port(signature: Signature, port: Port, is_known: bool) -> str:
    """What the argument was taken to hold. `is_known` says whether real values gave the model's constants."""
    starts, ropes = signature.starts, [port.rope] if port.rope else signature.config.ropes
    return _SENTENCES[str(port.role)].format(
        value=port.value,
        logits=signature.logits,
        starts=f"from {starts[0]} to {starts[-1]}" if len(starts) > 1 else starts[0],
        first=f"p - {port.window - 1}" if port.window else 0,
        frequencies=f"RoPE has {describe_value(ropes[0])}" if is_known and ropes else "those are not in the file",
        epsilon=f"{signature.config.norm_eps:g}" if is_known else "the model's; it is not in the file",
    )


def list_assumptions(binding: Binding, config_source: str, reach: int) -> tuple[list[Assumption], list[str]]:
    """The report's two lists: what is assumed, and what is settled by the module's own values or by a config."""
    signature, found = binding.signature, defaultdict(list)
    for role in _SENTENCES:
        for index, port in enumerate(signature.arguments):
            if port.role != role:
                continue
            evidence = config_source if role in ("epsilon", *ROPE_ROLES) else ""
            if index in binding.weights:
                evidence = "its own values"
            sentence = describe_port(signature, port, is_known=bool(evidence))
            found[role, sentence, evidence].append(binding.plain.arguments[index].whole)
    assumed, settled = [], []
    for (role, sentence, evidence), arguments in found.items():
        assumption = Assumption(role, arguments, sentence)
        if evidence:
            settled.append(f"by {evidence}, {assumption}")
        else:
            assumed.append(assumption)
    assumed += [Assumption(role, [], sentence) for role, sentence in _in_general(binding, config_source, reach).items()]
    return assumed, settled


def premises_of_proofs(binding: Binding) -> list[Assumption]:
    signature = binding.signature
    sentences = [*OVER_THE_REALS, f"a mask of {MASKED:,.0f} or less hides its slot, as one of -inf does"]
    if signature.config.ropes and not signature.find(*ROPE_ROLES):
        errors = f"{FLOAT32_ERROR:g} or their rounding, and a table within {ANGLE_ERROR:g} more for each position"
        sentences.append(f"constants for RoPE stand for the model's, if they are within {errors}")
    if any(layer.routing for layer in signature.config.layers):
        sentences.append("no two of a token's scores for the experts are equal")
    if "specialise" in binding.plain.passes:
        sizes = f"{signature.batch} x {signature.length} tokens and {signature.slots} slots"
        sentences.append(f"proofs are for {sizes}; a longer text is checked to have the same operations and positions")
    return [Assumption("proof", [], each) for each in sentences]


def _in_general(binding: Binding, config_source: str, reach: int) -> dict[str, str]:
    """The assumptions that are about no one argument, by topic."""
    signature, sentences = binding.signature, {}
    if not config_source:
        sentences["reach"] = f"nothing is known past {reach} tokens: another window or RoPE there would not show"
    if "specialise" in binding.plain.passes:
        sentences["sizes"] = f"it treats a batch of any size as it does one of {signature.batch}"
    if not signature.find(*CACHE_ROLES) and signature.slots > signature.length:
        sentences["empty cache"] = "the tokens begin a text, since the module's cache starts as zeros"
    if any(port.role in CACHE_ROLES for port in signature.results):
        sentences["results"] = "each returned cache is passed back as the one that it came from"
    order = "[inputs, outputs]" if signature.inputs_first else "[outputs, inputs]"
    sentences["weights"] = f"each weight is passed in the role that its use gives it, and square matrices are {order}"
    return sentences
