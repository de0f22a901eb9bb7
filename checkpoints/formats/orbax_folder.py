"""hloserve's own checkpoint: a manifest, a tokenizer, and the weights in Orbax.

Quantised weights are stored as GGML blocks, not as the kernels pack them, so the kernels are free to change.
"""

import zlib
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.files import format_version, read_json
from hloserve.checkpoints.tokenizers.huggingface import restore_tokenizer, store_tokenizer
from hloserve.checkpoints.tokenizers.stored import StoredTokenizer
from hloserve.checkpoints.writing import new_folder
from hloserve.model.errors import InputError, about
from hloserve.model.machine import out_of_memory
from hloserve.model.spec import ModelSpec, plain_decoder
from hloserve.model.weights.formats import FORMATS, Format, Tensor

MANIFEST = "hloserve.json"
FORMAT_VERSION = 2
_WEIGHTS = "weights"


class _Entry(BaseModel):
    format: Literal[tuple(FORMATS)]  # type: ignore[valid-type]
    crc32: int


class _Manifest(StoredTokenizer):
    format_version: int
    spec: ModelSpec
    tensors: dict[str, _Entry]


class _ConfigVersion1(BaseModel):
    """A model's description in format version 1, which knew only models whose layers are all alike."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    vocab_size: int
    norm_eps: float
    rope_theta: float
    rope_stretch: tuple[float, ...]
    max_positions: int
    tied_embeddings: bool
    qkv_bias: bool


class _ManifestVersion1(StoredTokenizer):
    config: _ConfigVersion1
    tensors: dict[str, _Entry]


def open_orbax(folder: Path, name: str) -> Checkpoint:
    manifest = _read_manifest(folder / MANIFEST)
    if manifest.spec.weights.keys() != manifest.tensors.keys():
        raise InputError(f"{folder / MANIFEST} does not list the tensors that its configuration needs")
    tensors = {
        key: StoredTensor(
            key, FORMATS[manifest.tensors[key].format], weight.shape, partial(_read, folder, key, manifest.tensors[key])
        )
        for key, weight in manifest.spec.weights.items()
    }
    return Checkpoint(name, manifest.spec, tensors, restore_tokenizer(folder, manifest))


def _read_manifest(path: Path) -> _Manifest:
    if format_version(path) != 1:
        return read_json(path, _Manifest, version=FORMAT_VERSION)
    old = dict(read_json(path, _ManifestVersion1))
    with about(path):
        return _Manifest(format_version=FORMAT_VERSION, spec=plain_decoder(**dict(old.pop("config"))), **old)


def _read(folder: Path, key: str, entry: _Entry) -> Tensor:
    from hloserve.checkpoints.formats.orbax_arrays import load_array

    try:
        data = load_array(folder / _WEIGHTS, key)
    except Exception as error:
        if shortage := out_of_memory(error):
            raise InputError(f"{folder / _WEIGHTS}: {shortage}") from error
        raise InputError(f"{folder / _WEIGHTS} is incomplete or damaged: {key} cannot be read") from error
    if _checksum(data) != entry.crc32:
        raise InputError(f"{folder / _WEIGHTS} is damaged: {key} does not have its checksum")
    return Tensor(FORMATS[entry.format], data)


def _checksum(data: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(data).view(np.uint8).data)


def write_orbax(checkpoint: Checkpoint, out: Path, format: Format | None) -> None:
    """Writes a checkpoint with its matrices in `format`. `out` appears whole or not at all, and must be new."""
    with new_folder(out) as folder:
        _write(checkpoint, folder, format)


def _write(checkpoint: Checkpoint, folder: Path, format: Format | None) -> None:
    from hloserve.checkpoints.formats.orbax_arrays import save_arrays

    tensors = {
        name: tensor.convert(format).trimmed(checkpoint.tensors[name].shape[-1])
        if format and not checkpoint.spec.weights[name].is_exact
        else tensor
        for name, tensor in checkpoint.read_tensors("Converting weights")
    }
    save_arrays(folder / _WEIGHTS, {name: np.asarray(tensor.data) for name, tensor in tensors.items()})
    manifest = _Manifest(
        format_version=FORMAT_VERSION,
        spec=checkpoint.spec,
        tensors={name: _Entry(format=each.format.name, crc32=_checksum(each.data)) for name, each in tensors.items()},
        **store_tokenizer(folder, checkpoint.tokenizer),
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
