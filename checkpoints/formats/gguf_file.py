"""A GGUF file, whole or split, with its own tokenizer and chat template. Quantised tensors stay as they are."""

import logging
import math
import re
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.files import reading
from hloserve.checkpoints.formats.array_file import ArrayFile
from hloserve.checkpoints.formats.gguf_config import WEIGHT_NAMES, read_spec
from hloserve.checkpoints.formats.gguf_header import Entry, read_header
from hloserve.checkpoints.matching import match_tensors, rotate_pairs
from hloserve.checkpoints.tokenizers.gguf_metadata import gguf_tokenizer
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import FORMATS, Tensor

logger = logging.getLogger("hloserve")

Type = gguf.GGMLQuantizationType

_FORMATS = {format.ggml_type.value: format for format in FORMATS.values()}
# For the types that have no kernels. They have 4 bits or fewer, so rounding them to 8 loses next to nothing.
_STAND_IN = FORMATS["q8_0"]
_CHUNK_ELEMENTS = 1 << 22  # Converted at a time, so that a large tensor is never whole in float32.
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


def part_names(name: str) -> list[str]:
    """The names of all the files of a model, from that of any one."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, max(1, int(part[2])) + 1)]


def read_metadata(path: Path) -> dict[str, Any]:
    """A GGUF file's metadata. Of a split model, only the first part has it."""
    with reading(first := path.with_name(part_names(path.name)[0])):
        return read_header(first)[0]


def open_gguf(path: Path, name: str) -> Checkpoint:
    parts = [path.with_name(each) for each in part_names(path.name)]
    headers = []
    found: dict[str, StoredTensor] = {}
    for part in parts:
        with reading(part):
            file = ArrayFile(part)
            headers.append(read_header(part))
            found |= {entry.name: _stored(file, entry) for entry in headers[-1][1]}
    metadata = headers[0][0]
    with reading(parts[0]):
        if (count := metadata.get("split.count") or 1) != len(parts):
            raise InputError(
                f"it is of a model split in {count}, whose parts must be named NAME-00001-of-{count:05}.gguf"
            )
        family, spec = read_spec(metadata, found)
        tensors = match_tensors(spec, found, WEIGHT_NAMES)
        tokenizer = gguf_tokenizer(metadata)
    if converted := {
        Type(entry.type).name for _, entries in headers for entry in entries if entry.type not in _FORMATS
    }:
        logger.warning(
            "%s has tensors in %s, for which there are no kernels. They are converted to %s, which keeps their "
            "values to within 1%% but takes more memory.",
            *(name, ", ".join(sorted(converted)), _STAND_IN.name),
        )
    return Checkpoint(name, spec, tensors if family.gguf_rotates_pairs else rotate_pairs(spec, tensors), tokenizer)


@cache
def _can_dequantise(code: int) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[Type(code)][1], np.uint8), Type(code))
    except (NotImplementedError, ValueError):
        return False
    return True


def _stored(file: ArrayFile, entry: Entry) -> StoredTensor:
    if not _can_dequantise(entry.type):
        name = next((type.name for type in Type if type == entry.type), entry.type)
        raise InputError(f"the tensor {entry.name} has type {name}, which the gguf package cannot dequantise")
    shape = gguf.quant_shape_to_byte_shape(entry.shape, Type(entry.type))
    if entry.offset + math.prod(shape) > file.size:
        raise InputError(f"the file is truncated: it ends before the tensor {entry.name} does")
    return StoredTensor(
        entry.name, _FORMATS.get(entry.type, _STAND_IN), entry.shape, partial(_read, file, entry, shape)
    )


def _read(file: ArrayFile, entry: Entry, shape: tuple[int, ...]) -> Tensor:
    data = file.read(np.uint8, shape, entry.offset)
    if format := _FORMATS.get(entry.type):
        return Tensor(format, data if format.is_quantised else data.view(format.dtype))
    rows, step = data.reshape(-1, shape[-1]), max(1, _CHUNK_ELEMENTS // entry.shape[-1])
    chunks = (gguf.dequantize(rows[first : first + step], Type(entry.type)) for first in range(0, len(rows), step))
    converted = np.concatenate([Tensor.of_floats(chunk).convert(_STAND_IN).data for chunk in chunks])
    return Tensor(_STAND_IN, converted.reshape(*shape[:-1], -1))
