"""Recognises what a SOURCE is, and opens it."""

from pathlib import Path

from checkpoints import gguf_header, hf_tokenizer, hub, huggingface, meta, orbax_folder
from checkpoints.checkpoint import Checkpoint
from checkpoints.files import local_path, reading
from checkpoints.gguf_file import gguf_tokenizer, open_gguf
from checkpoints.tokenizer import Tokenizer
from model.errors import InputError


def open_checkpoint(source: str | Path, *, needs_weights: bool = True) -> Checkpoint:
    """Without `needs_weights`, a Hugging Face model's config.json is enough."""
    files = huggingface.SMALL_FILES + (huggingface.WEIGHT_FILES if needs_weights else [])
    path, name = _locate(source, files), str(source)
    if path.is_file() and any(map(path.match, ["config.json", *huggingface.WEIGHT_FILES, *meta.FILES[:2]])):
        path = path.parent
    elif path.suffix in (".safetensors", ".json", ".pth", ".bin") and path.is_file():
        raise InputError(f"{source} is not read by itself; name the folder of a checkpoint")
    if path.is_file():
        return open_gguf(path, name)
    if (path / orbax_folder.MANIFEST).exists():
        return orbax_folder.open_orbax(path, name)
    is_meta = (path / "params.json").exists()
    if (path / "config.json").exists() and (not is_meta or any(path.glob("model*.safetensors"))):
        return huggingface.open_huggingface(path, name, needs_weights=needs_weights)
    if is_meta:
        return meta.open_meta(path, name)
    if len(ggufs := list(path.glob("*.gguf"))) == 1:
        return open_gguf(ggufs[0], name)
    raise InputError(
        f"{source} is not a checkpoint: it has no config.json, params.json or {orbax_folder.MANIFEST}. "
        f"For GGUF, name the file, as in {source}/model.gguf"
    )


def open_tokenizer(source: str | Path) -> Tokenizer:
    """From a checkpoint, whose weights are not needed, or from a tokenizer's own file."""
    path = _locate(source, hf_tokenizer.FILES)
    if (path / orbax_folder.MANIFEST).exists():
        tokenizer = orbax_folder.open_orbax(path, str(source)).tokenizer
    elif path.suffix == ".model" and path.is_file():
        tokenizer = meta.read_sentencepiece(path)
    elif path.is_dir() or path.name == "tokenizer.json":
        tokenizer = hf_tokenizer.read_tokenizer(path if path.is_dir() else path.parent)
    else:
        with reading(path):
            tokenizer = gguf_tokenizer(gguf_header.read_header(path)[0])
    if not tokenizer.backend:
        raise InputError(f"{source} has no tokenizer")
    return tokenizer


def _locate(source: str | Path, hub_files: list[str]) -> Path:
    path, parts = local_path(source), str(source).split("/")
    if path.exists() and source != "":
        return path
    if len(parts) < 2 or parts[0] in ("", ".", "..", "~") or (len(parts) == 2 and path.suffix == ".gguf"):
        raise InputError(f"{source}: no such file or folder, and it is not a hub id of the form owner/name")
    if path.suffix == ".gguf":  # owner/name/file.gguf
        return hub.fetch_file("/".join(parts[:2]), "/".join(parts[2:]))
    return hub.fetch(str(source), hub_files)
