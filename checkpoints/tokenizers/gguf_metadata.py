"""The tokenizer and the chat template in a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from hloserve.checkpoints.tokenizer import Tokenizer, one_template
from hloserve.checkpoints.tokenizers import vocabulary
from hloserve.checkpoints.tokenizers.generation_config import gguf_defaults
from hloserve.model.errors import InputError

# llama.cpp ends a turn at these too, since files often name only one end token.
_END_PIECES = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
# For each of a template's variables, the key of its id.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# GGUF cannot say that a special token swallows the spaces after it. llama.cpp goes by these in the model's name.
_STRIPPING_NAMES, _NEVER_STRIPPING = ("phi-3", "phi3", "phi 3"), ("<unk>", "<s>", "<|endoftext|>")


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, pieces = keys.get("model", "none"), keys.get("tokens", [])
    # Converters pad the vocabulary to the embedding's size. Left out here, the padding is never sampled.
    types = keys.get("token_type", [TokenType.NORMAL] * len(pieces))
    size = len(pieces)
    while size and (types[size - 1] == TokenType.UNUSED or pieces[size - 1] == f"[PAD{size - 1}]"):
        size -= 1
    pieces = pieces[:size]
    if kind in ("none", "no_vocab") or not pieces:
        return Tokenizer(generation_defaults=gguf_defaults(metadata))
    if kind == "gpt2":
        rule = vocabulary.rule_named(keys.get("pre", "default"))
        backend, adds_first = vocabulary.byte_level(pieces, keys.get("merges", []), rule), rule.adds_first
    elif kind == "llama":
        scores = keys.get("scores", [0] * len(pieces))
        backend = vocabulary.sentencepiece(pieces, scores, space_first=keys.get("add_space_prefix", True))
        keys, adds_first = {"bos_token_id": 1, "eos_token_id": 2} | keys, True
    else:
        raise InputError(f"tokenizer.ggml.model is {kind!r}; only 'gpt2' and 'llama' are implemented")

    ids = {key.removesuffix("_token_id"): id for key, id in keys.items() if key.endswith("_token_id") and id < size}
    first = ids.get("bos") if keys.get("add_bos_token", adds_first) else None
    last = ids.get("eos") if keys.get("add_eos_token") else None
    strips = any(name in str(keys.get("general.name")).lower() for name in _STRIPPING_NAMES)
    stripping = set(pieces).difference(_NEVER_STRIPPING) if strips else ()
    vocabulary.add_special_tokens(backend, pieces, types[:size], first, last, stripping)
    ends = {*map(ids.get, ("eos", "eot", "eom")), *map(backend.token_to_id, _END_PIECES)}
    return Tokenizer(
        backend,
        frozenset(id for id in ends if id is not None),
        one_template(keys.get("tokenizer.chat_template"), keys.get("tokenizer.chat_template.tool_use")),
        {f"{name}_token": pieces[ids[key]] for name, key in _NAMED.items() if key in ids},
        gguf_defaults(metadata),
    )
