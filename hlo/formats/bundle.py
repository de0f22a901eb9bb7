"""Reads a bundle: a folder as PyTorch/XLA's `save_as_stablehlo` writes it, with functions and their weights.

The bundles that hloserve exports have the same layout, and a manifest.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from hlo.formats.checksums import check_checksums
from hlo.formats.names import make_slots, output_slots, tensor_types
from hlo.formats.program import Function, Lowered, Program, Weight, unless_changed
from hlo.formats.read import read_module
from hlo.ir.tensors import TensorType
from hloserve.checkpoints.files import read_json, reading
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.huggingface import read_tokenizer, restore_tokenizer
from hloserve.checkpoints.tokenizers.stored import StoredTokenizer
from hloserve.model.errors import InputError

MANIFEST = "bundle.json"
TEXT_SETTINGS = "text"  # The folder with the files of transformers and sentence-transformers that describe an encoder.
FORMAT_VERSION = 2

_FunctionName = Annotated[str, Field(pattern=r"^\w+$")]


class Manifest(StoredTokenizer):
    """The bundle.json of a bundle that hloserve exported."""

    format_version: int
    max_positions: PositiveInt | None  # Of a language model.
    # Version 1 lacks the rest, and always has these two functions. The first is the entry.
    functions: list[_FunctionName] = Field(default=["prefill", "decode"], min_length=1)
    # For each axis of each input: its least size, and its most or ANY.
    ranges: dict[str, list[tuple[int, int]]] = Field(default_factory=dict)


class Location(BaseModel):
    """Where one of a function's arguments comes from, in PyTorch/XLA's terms."""

    type_: Literal["parameter", "constant", "input_arg"]
    position: int
    name: str


class Meta(BaseModel):
    """What is read of a function's .meta file."""

    input_locations: list[Location]
    unused_inputs: list[tuple[Location, object]] = []


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() or any(path.glob("functions/*.meta"))


def read_manifest(folder: Path) -> Manifest | None:
    return read_json(folder / MANIFEST, Manifest, version=FORMAT_VERSION) if (folder / MANIFEST).is_file() else None


def check_bundle(folder: Path) -> None:
    """Raises InputError if the bundle has checksums, and a file does not match its own."""
    files = [
        *folder.glob(MANIFEST),
        *folder.glob("tokenizer.json"),
        *folder.glob("functions/*"),
        *folder.glob("data/*"),
    ]
    check_checksums(folder, [file.relative_to(folder).as_posix() for file in files if not file.name.startswith(".")])


def open_bundle(folder: Path) -> Program:
    if manifest := read_manifest(folder):
        entry, *others = manifest.functions
        functions = {name: replace(_function(folder, name), ranges=manifest.ranges) for name in manifest.functions}
        return Program(folder, "hloserve bundle", functions, entry, tuple(others))
    if not (names := sorted(meta.stem for meta in folder.glob("functions/*.meta"))):
        raise InputError("it is a folder, but neither a bundle (functions/*.meta) nor a Core ML model (model.mil)")
    functions = {name: _function(folder, name) for name in names}
    return Program(folder, "PyTorch/XLA bundle", functions, "forward" if "forward" in functions else None)


def _function(folder: Path, name: str) -> Function:
    meta = read_json(folder / f"functions/{name}.meta", Meta)
    code = folder / f"functions/{name}.bytecode"  # What PyTorch/XLA itself runs.
    with reading(code):
        module = read_module(code).module
        types = tensor_types(module.entry(), "input")
    locations = meta.input_locations
    if len(locations) != len(types):
        raise InputError(f"{name}.meta lists {len(locations)} arguments, but its module takes {len(types)}")
    pairs = list(zip(locations, types, strict=True))
    described = {each.position: (each.position, each.name, type) for each, type in pairs if each.type_ == "input_arg"}
    inputs = make_slots("input", list(described.values()))
    names = {slot.place: slot.name for slot in inputs}
    arguments = [
        names[f"input_{each.position}"] if each.type_ == "input_arg" else _weight(folder, each, type)
        for each, type in pairs
    ]
    unused = frozenset(f"input_{each.position}" for each, _ in meta.unused_inputs if each.type_ == "input_arg")
    weights = tuple(each for each in arguments if isinstance(each, Weight))
    return Function(
        name, inputs, output_slots(module.entry()), lambda _: Lowered(module, arguments), unused, weights=weights
    )


def _weight(folder: Path, location: Location, type: TensorType) -> Weight:
    if Path(location.name).name != location.name or location.name == "..":
        raise InputError(f"it names a file outside its folder: {location.name}")
    file = folder / (f"data/{location.name}" if location.type_ == "parameter" else f"constants/{location.position}")
    if not file.parent.exists():
        return Weight(
            file, type, partial(_read_array, file, type), f"{file.parent} is missing; export with the weights"
        )
    _read_array(file, type)  # Only its header, so that a damaged bundle is refused at once.
    return Weight(file, type, unless_changed(file, partial(_read_array, file, type)), label=location.name, is_file=True)


def _read_array(file: Path, type: TensorType) -> np.ndarray:
    with reading(file):
        array = np.asarray(np.load(file, mmap_mode="r", allow_pickle=False))
        if array.dtype == f"V{type.dtype.itemsize}":  # How NumPy saves bfloat16.
            array = array.view(type.dtype)
        if (array.shape, array.dtype) != type:
            raise InputError(f"it is {TensorType(array.shape, array.dtype)}, but the module takes {type}")
        return array


def own_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer that is stored in a module's folder, or an empty one."""
    if not path.is_dir():
        return Tokenizer()
    return restore_tokenizer(path, manifest) if (manifest := read_manifest(path)) else read_tokenizer(path)
