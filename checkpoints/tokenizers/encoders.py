"""The tokenizers of BERT, RoBERTa and XLM-RoBERTa.

transformers takes the vocabulary from tokenizer.json, but its classes build their own normaliser and pre-tokenizer
from tokenizer_config.json. The two files of a real model often disagree, as on case, so the same is done here.
"""

from collections.abc import Callable
from pathlib import Path

import tokenizers
from pydantic import BaseModel
from tokenizers import normalizers, pre_tokenizers, processors

from hloserve.checkpoints.files import read_json_if_there, reading
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.huggingface import SETTINGS, VOCABULARY, read_tokenizer
from hloserve.model.errors import InputError

WORD_PIECES = "vocab.txt"
_CLASSES = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
_BERT_TOKENS = {
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}


class _Settings(BaseModel):
    tokenizer_class: str | None = None
    model_max_length: float | None = None  # 1e30 stands for no limit.
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    model_input_names: list[str] | None = None


class _Config(BaseModel):
    model_type: str = ""
    tokenizer_class: str | None = None


def _class_name(folder: Path, settings: _Settings) -> str:
    config = read_json_if_there(folder / "config.json", _Config)
    name = settings.tokenizer_class or config.tokenizer_class or _CLASSES.get(config.model_type, "")
    return name.removesuffix("Fast")


def has_token_types(folder: Path) -> bool:
    """Whether the model is told which string of a pair each token is from."""
    settings = read_json_if_there(folder / SETTINGS, _Settings)
    names = settings.model_input_names
    return _class_name(folder, settings) == "BertTokenizer" if names is None else "token_type_ids" in names


def tokenizer_max_length(folder: Path) -> int | None:
    length = read_json_if_there(folder / SETTINGS, _Settings).model_max_length
    return int(length) if length and 0 < length < 2**31 else None


def read_encoder_tokenizer(folder: Path, *, lower_case: bool) -> Tokenizer:
    """An encoder's tokenizer. `lower_case` is sentence-transformers' setting, on top of the tokenizer's own."""
    settings = read_json_if_there(folder / SETTINGS, _Settings)
    name = _class_name(folder, settings)
    if (folder / VOCABULARY).exists():
        tokenizer = read_tokenizer(folder)
    elif name == "BertTokenizer" and (folder / WORD_PIECES).exists():
        tokenizer = read_tokenizer(folder, bare=_read_word_pieces(folder / WORD_PIECES))
    else:
        raise InputError(f"{folder} has no {VOCABULARY}; transformers writes one when it saves the tokenizer again")
    backend = tokenizer.backend
    assert backend
    if rebuild := _REBUILDERS.get(name):
        rebuild(backend, settings)
    if lower_case:
        add_lower_casing(backend)
    return tokenizer


def add_lower_casing(backend: tokenizers.Tokenizer) -> None:
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def _read_word_pieces(file: Path) -> Tokenizer:
    with reading(file):
        # Not splitlines, since a piece may be a character at which that splits.
        pieces = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        ids = {piece: id for id, piece in enumerate(pieces)}
        if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in ids]:
            raise InputError(f"it has no {missing[0]}")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    backend.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return Tokenizer(backend, template_tokens=_BERT_TOKENS)


def _as_bert(backend: tokenizers.Tokenizer, settings: _Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.tokenize_chinese_chars,
        strip_accents=settings.strip_accents,
        lowercase=settings.do_lower_case,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _as_roberta(backend: tokenizers.Tokenizer, settings: _Settings) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.add_prefix_space))


def _as_xlm_roberta(backend: tokenizers.Tokenizer, settings: _Settings) -> None:
    own = backend.normalizer
    steps = [own[index] for index in range(len(own))] if isinstance(own, normalizers.Sequence) else [own]
    backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    marker = pre_tokenizers.Metaspace(prepend_scheme="never" if settings.add_prefix_space is False else "always")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])


_REBUILDERS: dict[str, Callable[[tokenizers.Tokenizer, _Settings], None]] = {
    "BertTokenizer": _as_bert,
    "RobertaTokenizer": _as_roberta,
    "XLMRobertaTokenizer": _as_xlm_roberta,
}
