"""A Hugging Face folder: config.json and safetensors, in one file or in shards."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, RootModel
from safetensors import safe_open

from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.files import read_json, reading
from hloserve.checkpoints.formats.array_file import ArrayFile
from hloserve.checkpoints.matching import match_tensors, name_in_file, rotate_pairs
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.huggingface import read_tokenizer
from hloserve.model.errors import InputError
from hloserve.model.families import read_config
from hloserve.model.families.family import Family
from hloserve.model.spec import ModelSpec, Shape, WeightSpec
from hloserve.model.weights.formats import FORMATS, Format, Tensor

logger = logging.getLogger("hloserve")

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = [SINGLE_FILE, INDEX, "model-*.safetensors"]

Renaming = Callable[[str], str | None]  # A family's `weight_name`.

_FORMATS = {"F32": FORMATS["float32"], "BF16": FORMATS["bfloat16"], "F16": FORMATS["float16"]}


class _Index(BaseModel):
    weight_map: dict[str, str]


def read_settings(file: Path) -> dict[str, Any]:
    return read_json(file, RootModel[dict[str, Any]]).root


def read_family(file: Path) -> tuple[Family, ModelSpec]:
    """Refuses a model that cannot be run, by its config.json alone."""
    config = read_settings(file)
    with reading(file):
        family = read_config(config)
        return family, family.spec()


def open_config(folder: Path, name: str) -> Checkpoint:
    """A checkpoint whose weights are not there, which is enough to plan for it."""
    family, spec = read_family(folder / CONFIG)
    format = FORMATS.get(family.dtype or "", FORMATS["float32"])
    return Checkpoint(name, spec, absent_tensors(folder, spec.weights, format), Tokenizer())


def absent_tensors(folder: Path, weights: Mapping[str, WeightSpec], format: Format) -> dict[str, StoredTensor]:
    def refuse() -> Tensor:
        raise InputError(f"{folder} was opened without its weights")

    return {key: StoredTensor(key, format, weight.shape, refuse) for key, weight in weights.items()}


def open_huggingface(folder: Path, name: str) -> Checkpoint:
    family, spec = read_family(folder / CONFIG)
    found = stored_tensors(folder, family.weight_name)
    if spec.tied_embeddings and not _drop_tied_head(found, family):
        logger.warning("%s ties its embeddings, but holds a head that differs from them. That head is used.", name)
        spec = replace(spec, tied_embeddings=False)
    tensors = rotate_pairs(spec, match_tensors(spec, found, family.weight_names))
    return Checkpoint(name, spec, tensors, read_tokenizer(folder, family.eos_token_id))


def stored_tensors(folder: Path, rename: Renaming) -> dict[str, StoredTensor]:
    files = [SINGLE_FILE] if (folder / SINGLE_FILE).exists() else shards_in_use(folder, rename)
    return {key: tensor for file in files for key, tensor in _list_tensors(folder / file, rename).items()}


def shards_in_use(folder: Path, rename: Renaming) -> list[str]:
    """The shards that the index names for the model's weights. One with only a vision tower, say, is left out."""
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}; pickled .bin weights are not read")
    shards = read_json(folder / INDEX, _Index).weight_map
    names = sorted({file for tensor, file in shards.items() if rename(tensor)})
    if outside := [name for name in names if Path(name).name != name]:
        raise InputError(f"{folder / INDEX} names a file outside its folder: {outside[0]}")
    return names


def _drop_tied_head(found: dict[str, StoredTensor], family: Family) -> bool:
    """A tied table may be saved under either name, or under both. False if the two differ, and then both stay."""
    if head := found.get(name := name_in_file("head", family.weight_names)):
        embedding = found.setdefault(name_in_file("embedding", family.weight_names), head)
        if embedding is not head and embedding.read().data.tobytes() != head.read().data.tobytes():
            return False
        del found[name]
    return True


def _list_tensors(file: Path, rename: Renaming) -> dict[str, StoredTensor]:
    """The library checks the file. NumPy reads the tensors, which it does faster and without holding the GIL."""
    tensors = {}
    with reading(file), safe_open(file, "numpy") as contents, file.open("rb") as stream:
        arrays = ArrayFile(file)
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        for key in contents.keys():  # noqa: SIM118 (not a mapping)
            if not (name := rename(key)):
                continue
            entry = header[key]
            if entry["dtype"] not in _FORMATS:
                raise InputError(f"the tensor {key} has type {entry['dtype']}; F32, BF16 and F16 are read")
            format, shape, offset = _FORMATS[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"][0]
            read = partial(_read_tensor, arrays, format, shape, stream.tell() + offset)
            tensors[name] = StoredTensor(key, format, shape, read)
    return tensors


def _read_tensor(file: ArrayFile, format: Format, shape: Shape, offset: int) -> Tensor:
    return Tensor(format, file.read(format.dtype, shape, offset))
