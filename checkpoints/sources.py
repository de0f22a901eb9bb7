"""Recognises what a SOURCE is, and opens it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hloserve.checkpoints import hub
from hloserve.checkpoints.checkpoint import Checkpoint, EncoderCheckpoint
from hloserve.checkpoints.files import fingerprint, local_path, reading
from hloserve.checkpoints.formats import huggingface, meta, orbax_folder, peft
from hloserve.checkpoints.formats.gguf_file import open_gguf, part_names, read_metadata
from hloserve.checkpoints.formats.huggingface_encoder import is_encoder, open_encoder, open_encoder_tokenizer
from hloserve.checkpoints.formats.sentence_transformers import is_text_encoder
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.encoders import WORD_PIECES
from hloserve.checkpoints.tokenizers.gguf_metadata import gguf_tokenizer
from hloserve.checkpoints.tokenizers.huggingface import VOCABULARY, read_tokenizer
from hloserve.checkpoints.tokenizers.sentencepiece_model import read_sentencepiece
from hloserve.model.errors import InputError, about
from hloserve.model.weights.adapters import Adapter

_MODEL_SUFFIXES = (".safetensors", ".gguf", ".pth", ".bin", ".json")


def open_checkpoint(source: str | Path, *, needs_weights: bool = True, revision: str | None = None) -> Checkpoint:
    """Opens a decoder's checkpoint."""
    checkpoint = open_any_checkpoint(source, needs_weights=needs_weights, revision=revision)
    if isinstance(checkpoint, EncoderCheckpoint):
        raise InputError(f"{source} is an encoder, which generates no text; only `hloserve serve` and `plan` take one")
    return checkpoint


def open_any_checkpoint(
    source: str | Path, *, needs_weights: bool = True, revision: str | None = None
) -> Checkpoint | EncoderCheckpoint:
    """Opens a decoder or an encoder. Without `needs_weights`, a Hugging Face model's config.json is enough."""
    path, name = _existing(source), str(source)
    if path and revision:
        raise InputError(f"--revision goes with a model on the hub, and {source} is a path here")
    is_config_only = not needs_weights and not (path and any(map(any, map(path.glob, huggingface.WEIGHT_FILES))))
    path = path or hub.fetch_checkpoint(name, revision, needs_weights=needs_weights)
    if path.is_file() and any(map(path.match, [huggingface.CONFIG, *huggingface.WEIGHT_FILES, *meta.FILES[:2]])):
        return replace(open_any_checkpoint(path.parent, needs_weights=needs_weights), name=name)
    if path.suffix == ".py" and path.is_file():
        raise InputError(f"{source} is code, which is never run; export its model from Python, with hlo.save")
    if path.suffix in (".safetensors", ".json", ".pth", ".bin") and path.is_file():
        raise InputError(f"{source} is not read by itself; name the folder of a checkpoint")
    before = fingerprint(_files_of(path))  # So that a file that changes while it is read gets another one next time.
    checkpoint = _open_format(path, name, is_config_only)
    return replace(checkpoint, fingerprint=before) if isinstance(checkpoint, Checkpoint) else checkpoint


def _files_of(path: Path) -> Iterable[Path]:
    if path.is_file():
        return map(path.with_name, part_names(path.name))
    if (path / orbax_folder.MANIFEST).exists():
        return path.rglob("*")
    return (file for file in path.glob("*") if file.suffix in _MODEL_SUFFIXES)


def has_meta_form(folder: Path) -> bool:
    """Whether the folder is read in Meta's form. One that also has the whole of transformers' form is read as that."""
    has_transformers_form = (folder / huggingface.CONFIG).exists() and any(folder.glob("model*.safetensors"))
    return (folder / "params.json").exists() and not has_transformers_form


def _open_format(path: Path, name: str, is_config_only: bool) -> Checkpoint | EncoderCheckpoint:
    if path.is_file():
        return open_gguf(path, name)
    if (path / orbax_folder.MANIFEST).exists():
        return orbax_folder.open_orbax(path, name)
    if has_meta_form(path):
        return meta.open_meta(path, name)
    if (path / huggingface.CONFIG).exists():
        if is_encoder(path):
            return open_encoder(path, name, is_config_only=is_config_only)
        return (huggingface.open_config if is_config_only else huggingface.open_huggingface)(path, name)
    if len(ggufs := {part_names(file.name)[0] for file in path.glob("*.gguf")}) == 1:
        return open_gguf(path / ggufs.pop(), name)
    raise InputError(
        f"{name} is not a checkpoint: it has no config.json, params.json or {orbax_folder.MANIFEST}. "
        f"For GGUF, name the file, as in {name}/model.gguf"
    )


def open_tokenizer(source: str | Path) -> Tokenizer:
    """Opens a tokenizer's own file, or that of a checkpoint, whose weights are not needed."""
    return _read_any_tokenizer(_find_tokenizer(source), source)


def _find_tokenizer(source: str | Path) -> Path:
    return _existing(source) or hub.fetch_tokenizer(str(source))


def _read_any_tokenizer(path: Path, source: str | Path) -> Tokenizer:
    if (path / orbax_folder.MANIFEST).exists():
        tokenizer = orbax_folder.open_orbax(path, str(source)).tokenizer
    elif path.suffix == ".model" and path.is_file():
        tokenizer = read_sentencepiece(path)
    elif path.is_dir() and ((path / WORD_PIECES).exists() or is_text_encoder(path)):
        tokenizer = open_encoder_tokenizer(path)
    elif path.is_dir() or path.name == VOCABULARY:
        tokenizer = read_tokenizer(path if path.is_dir() else path.parent)
    else:
        metadata = read_metadata(path)
        with reading(path):
            tokenizer = gguf_tokenizer(metadata)
    if not tokenizer.backend:
        raise InputError(f"{source} has no tokenizer")
    return tokenizer


def choose_tokenizer(own: Tokenizer, source: str | Path | None) -> Tokenizer:
    """The tokenizer of `source`, or without one the model's own."""
    return _in_place_of(own, open_tokenizer(source)) if source else own


def choose_tokenizer_with_folder(own: Tokenizer, source: str | Path | None) -> tuple[Tokenizer, Path | None]:
    """The same, and the folder if `source` is one, here or on the hub. It may have an encoder's settings."""
    if not source:
        return own, None
    path = _find_tokenizer(source)
    return _in_place_of(own, _read_any_tokenizer(path, source)), path if path.is_dir() else None


def _in_place_of(own: Tokenizer, given: Tokenizer) -> Tokenizer:
    """The given tokenizer, with what it cannot know taken from the model's own.

    A bare vocabulary does not know how the model ends a turn, so that much of the model's own is kept. The model's
    defaults for generating are those of its weights, so the tokenizer's count only where it has none.
    """
    return replace(
        given,
        end_ids=given.end_ids | own.end_ids,
        chat_template=given.chat_template or own.chat_template,
        template_tokens=own.template_tokens | given.template_tokens,
        generation_defaults=(own if own.generation_defaults.given() else given).generation_defaults,
    )


def open_adapter(name: str, source: str | Path, base: Checkpoint) -> Adapter:
    with about(f"the adapter {name}"):
        if name == base.name:
            raise InputError("that is the base model's name")
        path = _existing(source) or hub.fetch_adapter(str(source))
        return peft.open_peft(path.parent if path.name in (peft.CONFIG, peft.WEIGHTS) else path, name, base)


def _existing(source: str | Path) -> Path | None:
    path = local_path(source)
    return path if path.exists() and source != "" else None
