"""Builds a tokenizer from a bare vocabulary, as GGUF and SentencePiece files hold it."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from hloserve.model.errors import InputError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Words that also end where the case changes.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+SUFFIX|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*SUFFIX"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


class Rule(NamedTuple):
    """How a byte-level vocabulary is applied. GGUF holds only its name."""

    splits: list[str]  # Cut the text into words, one after another, before merging.
    ignore_merges: bool = False  # Whether a word that is in the vocabulary is taken whole.
    adds_first: bool = False  # Whether a prompt starts with the first token, if the file does not say.
    composes: bool = False  # Whether a text is first put in Unicode's composed form, NFC.


_RULES = {
    ("gpt-2", "olmo"): Rule([_GPT2_WORDS]),
    ("smollm", "refact", "starcoder"): Rule([_ONE_DIGIT, _GPT2_WORDS]),
    ("qwen2", "deepseek-r1-qwen"): Rule([_WORDS.replace("DIGITS", _ONE_DIGIT)], composes=True),
    ("dbrx",): Rule([_WORDS.replace("DIGITS", _THREE_DIGITS)]),
    ("smaug-bpe",): Rule([_WORDS.replace("DIGITS", _THREE_DIGITS)], ignore_merges=True),
    ("llama3", "llama-v3", "llama-bpe", "falcon3"): Rule([_WORDS.replace("DIGITS", _THREE_DIGITS)], True, True),
    ("tekken",): Rule([_CASED_WORDS.replace("DIGITS", _ONE_DIGIT).replace("SUFFIX", "")], True, True),
    ("gpt-4o",): Rule(
        [_CASED_WORDS.replace("DIGITS", _THREE_DIGITS).replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")]
    ),
}


def rule_named(name: str) -> Rule:
    rules = {each: rule for names, rule in _RULES.items() for each in names}
    if name not in rules:
        raise InputError(f"tokenizer.ggml.pre is {name!r}; only {', '.join(rules)} are implemented")
    return rules[name]


def byte_level(pieces: Sequence[str], merges: Sequence[str], rule: Rule) -> tokenizers.Tokenizer:
    pairs = [(first, second) for first, _, second in (merge.partition(" ") for merge in merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE(_ids(pieces), pairs, ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.splits]
    if rule.composes:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(pieces: Sequence[str], scores: Sequence[float], *, space_first: bool) -> tokenizers.Tokenizer:
    """A BPE tokenizer for a SentencePiece vocabulary.

    SentencePiece joins whichever neighbours make the best-scoring piece, so every way to make one is a merge.
    """
    ids = _ids(pieces)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    # Runs of spaces all score alike, and then the leftmost pair goes first: the longest run so far grows.
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] * space_first
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    strip = [decoders.Strip(" ", left=1)] * space_first
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def add_special_tokens(
    tokenizer: tokenizers.Tokenizer,
    pieces: Sequence[str],
    types: Sequence[int],
    first: int | None,
    last: int | None,
    stripping: Container[str] = (),
) -> None:
    """Declares a vocabulary's special tokens to the tokenizer.

    `first` and `last` are put around every prompt. Those of `stripping` swallow the spaces after them.
    """
    whole = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(piece, normalized=False, rstrip=piece in stripping, special=whole[TokenType(type)])
            for piece, type in zip(pieces, types, strict=True)
            if type in whole
        ]
    )
    named = {name: id for name, id in (("first", first), ("last", last)) if id is not None}
    if named:
        template = [name for name in ("first", "$A", "last") if name in (*named, "$A")]
        special = [{"id": name, "ids": [id], "tokens": [pieces[id]]} for name, id in named.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)


def _ids(pieces: Sequence[str]) -> dict[str, int]:
    return {piece: id for id, piece in enumerate(pieces)}
