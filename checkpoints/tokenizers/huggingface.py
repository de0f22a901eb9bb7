"""Hugging Face's tokenizer files, read in the order of precedence that transformers gives them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import BaseModel, ConfigDict, RootModel

from hloserve.checkpoints.files import read_json, read_json_if_there, reading
from hloserve.checkpoints.tokenizer import Tokenizer, one_template
from hloserve.checkpoints.tokenizers.generation_config import GENERATION_CONFIG, read_generation_config
from hloserve.checkpoints.tokenizers.sentencepiece_model import read_sentencepiece
from hloserve.checkpoints.tokenizers.stored import StoredTokenizer

VOCABULARY, PIECES = "tokenizer.json", "tokenizer.model"
BYTE_PAIR_FILES = ("vocab.json", "merges.txt")  # An older form of a vocabulary, which only transformers reads.
SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_ADDED_TOKENS = "added_tokens.json"
SETTINGS_FILES = [SETTINGS, _ADDED_TOKENS, _SPECIAL_TOKENS, GENERATION_CONFIG, *_TEMPLATES.values()]


class _AddedToken(BaseModel):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow")  # Any key that ends in _token may name a special one.

    added_tokens_decoder: dict[int, _AddedToken] | None = None
    extra_special_tokens: dict[str, str | _AddedToken] | list[Any] | None = None
    additional_special_tokens: list[Any] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None
    # These count only without a tokenizer.json, whose own post-processor says what to add.
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None


def read_tokenizer(
    folder: Path, configured_end: int | list[int] | None = None, bare: Tokenizer | None = None
) -> Tokenizer:
    """The tokenizer in a Hugging Face folder. `bare` stands in for a missing vocabulary.

    Every id that any of the files names as an end of text ends a turn.
    """
    generation = read_generation_config(folder)
    end_ids = {*_as_ids(configured_end), *_as_ids(generation.eos_token_id)}
    settings = read_json_if_there(folder / SETTINGS, _Settings)
    if (folder / VOCABULARY).exists():
        bare = Tokenizer(_read_vocabulary(folder))
    elif (folder / PIECES).exists():
        adds_first, adds_last = settings.add_bos_token is not False, bool(settings.add_eos_token)
        bare = read_sentencepiece(folder / PIECES, adds_first=adds_first, adds_last=adds_last)
    elif not bare:
        return Tokenizer(end_ids=frozenset(end_ids), generation_defaults=generation.defaults())
    assert bare.backend

    named = bare.template_tokens | _named_tokens(folder, settings)
    if settings.added_tokens_decoder is None and (folder / _ADDED_TOKENS).exists():
        older = read_json(folder / _ADDED_TOKENS, RootModel[dict[str, int]]).root
        bare.backend.add_tokens(
            [text for text in sorted(older, key=older.__getitem__) if bare.backend.token_to_id(text) is None]
        )
    lists = settings.additional_special_tokens, settings.extra_special_tokens
    listed = [text for each in lists if isinstance(each, list) for text in each if isinstance(text, str)]
    _add_tokens(bare.backend, settings, [*named.values(), *listed])
    end_ids.update(_as_ids(bare.backend.token_to_id(named.get("eos_token", ""))))
    return Tokenizer(bare.backend, frozenset(end_ids), _chat_template(folder, settings), named, generation.defaults())


def _named_tokens(folder: Path, settings: _Settings) -> dict[str, str]:
    """The special tokens by name, such as bos_token.

    The older file of them counts only if the settings do not list the added tokens.
    """
    given = dict(settings.model_extra or {})
    if settings.added_tokens_decoder is None and (folder / _SPECIAL_TOKENS).exists():
        given |= read_json(folder / _SPECIAL_TOKENS, RootModel[dict[str, Any]]).root
    given = {key: token for key, token in given.items() if key.endswith("_token")}
    if isinstance(settings.extra_special_tokens, dict):
        given |= settings.model_dump(include={"extra_special_tokens"})["extra_special_tokens"]
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in given.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str) and text}


def _add_tokens(backend: tokenizers.Tokenizer, settings: _Settings, named: Iterable[str]) -> None:
    """The settings may list tokens that the vocabulary lacks, or that it would split."""
    listed = sorted((settings.added_tokens_decoder or {}).items())
    backend.add_tokens([tokenizers.AddedToken(**token.model_dump()) for _, token in listed])
    whole = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in named if text not in whole and backend.token_to_id(text) is not None])


def _chat_template(folder: Path, settings: _Settings) -> str | None:
    templates = {}
    for name, file in _TEMPLATES.items():
        if (folder / file).exists():
            with reading(folder / file):
                templates[name] = (folder / file).read_text(encoding="utf-8-sig")
    if not templates and isinstance(given := settings.chat_template, list):
        templates = {each.name: each.template for each in given}
    elif not templates and settings.chat_template:
        templates = given if isinstance(given, dict) else {"default": str(given)}
    return one_template(templates.get("default"), templates.get("tool_use"))


def _read_vocabulary(folder: Path) -> tokenizers.Tokenizer:
    with reading(folder / VOCABULARY):
        return tokenizers.Tokenizer.from_str((folder / VOCABULARY).read_text(encoding="utf-8-sig"))


def restore_tokenizer(folder: Path, stored: StoredTokenizer) -> Tokenizer:
    backend = _read_vocabulary(folder) if stored.has_tokenizer else None
    return Tokenizer(
        backend, frozenset(stored.end_ids), stored.chat_template, stored.template_tokens, stored.generation_defaults
    )


def store_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Writes its vocabulary, and returns the fields of a `StoredTokenizer`."""
    if tokenizer.backend:
        (folder / VOCABULARY).write_text(tokenizer.backend.to_str(), encoding="utf-8")
    return {
        "has_tokenizer": bool(tokenizer.backend),
        "end_ids": sorted(tokenizer.end_ids),
        "chat_template": tokenizer.chat_template,
        "template_tokens": tokenizer.template_tokens,
        "generation_defaults": tokenizer.generation_defaults,
    }


def _as_ids(value: int | list[int] | None) -> Iterable[int]:
    return [value] if isinstance(value, int) else value or []
