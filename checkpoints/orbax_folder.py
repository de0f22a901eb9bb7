"""hloserve's own checkpoint: a manifest, a tokenizer, and the weights in Orbax.

Quantised weights are stored as GGML blocks, not as the kernels pack them, so the kernels are free to change.
"""

import zlib
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from checkpoints.checkpoint import Checkpoint, StoredTensor
from checkpoints.files import read_json
from checkpoints.hf_tokenizer import restore_tokenizer, store_tokenizer
from checkpoints.stored_tokenizer import StoredTokenizer
from checkpoints.writing import new_folder
from model.config import LlamaConfig
from model.errors import InputError
from model.formats import FORMATS, Format, Tensor

MANIFEST = "hloserve.json"
FORMAT_VERSION = 1
_WEIGHTS = "weights"


class _Entry(BaseModel):
    format: Literal[tuple(FORMATS)]  # type: ignore[valid-type]
    crc32: int


class _Manifest(StoredTokenizer):
    format_version: int
    config: LlamaConfig
    tensors: dict[str, _Entry]


def open_orbax(folder: Path, name: str) -> Checkpoint:
    manifest = read_json(folder / MANIFEST, _Manifest, version=FORMAT_VERSION)
    if (
        manifest.config.layers > len(manifest.tensors)
        or manifest.config.weight_shapes().keys() != manifest.tensors.keys()
    ):
        raise InputError(f"{folder / MANIFEST} does not list the tensors that its configuration needs")
    tensors = {
        key: StoredTensor(
            key, FORMATS[manifest.tensors[key].format], shape, partial(_read, folder, key, manifest.tensors[key])
        )
        for key, shape in manifest.config.weight_shapes().items()
    }
    return Checkpoint(name, manifest.config, tensors, restore_tokenizer(folder, manifest))


def _read(folder: Path, key: str, entry: _Entry) -> Tensor:
    from checkpoints.orbax_arrays import load_array

    try:
        data = load_array(folder / _WEIGHTS, key)
    except Exception as error:
        raise InputError(f"{folder / _WEIGHTS} is incomplete or damaged: {key} cannot be read") from error
    if _checksum(data) != entry.crc32:
        raise InputError(f"{folder / _WEIGHTS} is damaged: {key} does not have its checksum")
    return Tensor(FORMATS[entry.format], data)


def _checksum(data: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(data).view(np.uint8).data)


def write_orbax(checkpoint: Checkpoint, out: Path, format: Format | None) -> None:
    """Matrices are converted to `format`. `out` appears whole or not at all, and is never overwritten."""
    with new_folder(out) as folder:
        _write(checkpoint, folder, format)


def _write(checkpoint: Checkpoint, folder: Path, format: Format | None) -> None:
    from checkpoints.orbax_arrays import save_arrays

    tensors = {
        name: tensor.convert(format).trimmed(checkpoint.tensors[name].shape[1])
        if format and tensor.data.ndim == 2
        else tensor
        for name, tensor in checkpoint.read_tensors("Converting weights")
    }
    save_arrays(folder / _WEIGHTS, {name: np.asarray(tensor.data) for name, tensor in tensors.items()})
    manifest = _Manifest(
        format_version=FORMAT_VERSION,
        config=asdict(checkpoint.config),  # type: ignore[arg-type]
        tensors={name: _Entry(format=each.format.name, crc32=_checksum(each.data)) for name, each in tensors.items()},
        **store_tokenizer(folder, checkpoint.tokenizer),
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
