"""Hugging Face's tokenizer files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import BaseModel

from checkpoints.files import read_json, reading
from checkpoints.meta import read_sentencepiece
from checkpoints.stored_tokenizer import StoredTokenizer
from checkpoints.tokenizer import Tokenizer

FILES = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


class _AddedToken(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _GenerationConfig(BaseModel):
    eos_token_id: int | list[int] | None = None


def read_tokenizer(folder: Path, configured_end: int | list[int] | None = None) -> Tokenizer:
    """Every id that any of the files names as an end of text ends a turn."""
    vocabulary, pieces, settings, generation, template = (folder / name for name in FILES)
    end_ids = set(_as_ids(configured_end))
    if generation.exists():
        end_ids.update(_as_ids(read_json(generation, _GenerationConfig).eos_token_id))
    if vocabulary.exists():
        backend = _read_vocabulary(folder)
    elif pieces.exists() and (converted := read_sentencepiece(pieces).backend):
        backend = converted
    else:
        return Tokenizer(end_ids=frozenset(end_ids))

    config = read_json(settings, _TokenizerConfig) if settings.exists() else _TokenizerConfig()
    named = {"bos_token": config.bos_token, "eos_token": config.eos_token}
    template_tokens = {key: token if isinstance(token, str) else token.content for key, token in named.items() if token}
    end_ids.update(_as_ids(backend.token_to_id(template_tokens.get("eos_token", ""))))

    chat_template = config.chat_template
    if template.exists():
        with reading(template):
            chat_template = template.read_text(encoding="utf-8-sig")
    elif isinstance(chat_template, list):
        chat_template = next((each.template for each in chat_template if each.name == "default"), None)
    return Tokenizer(backend, frozenset(end_ids), chat_template, template_tokens)


def _read_vocabulary(folder: Path) -> tokenizers.Tokenizer:
    with reading(folder / FILES[0]):
        return tokenizers.Tokenizer.from_str((folder / FILES[0]).read_text(encoding="utf-8-sig"))


def restore_tokenizer(folder: Path, stored: StoredTokenizer) -> Tokenizer:
    backend = _read_vocabulary(folder) if stored.has_tokenizer else None
    return Tokenizer(backend, frozenset(stored.end_ids), stored.chat_template, stored.template_tokens)


def store_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Writes its vocabulary, and returns the fields of a `StoredTokenizer`."""
    if tokenizer.backend:
        (folder / FILES[0]).write_text(tokenizer.backend.to_str(), encoding="utf-8")
    return {
        "has_tokenizer": bool(tokenizer.backend),
        "end_ids": sorted(tokenizer.end_ids),
        "chat_template": tokenizer.chat_template,
        "template_tokens": tokenizer.template_tokens,
    }


def _as_ids(value: int | list[int] | None) -> Iterable[int]:
    return [value] if isinstance(value, int) else value or []
