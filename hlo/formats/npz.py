"""Arrays in .npz files."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hlo.formats.inputs import Arrays
from hlo.formats.program import Slot
from hlo.ir.tensors import TensorType
from hloserve.checkpoints.files import reading
from hloserve.checkpoints.writing import replacing
from hloserve.model.errors import InputError


def read_inputs(path: Path, outputs: Sequence[Slot] = (), inputs: Sequence[Slot] = ()) -> dict[str, np.ndarray]:
    """The arrays in a file, less any outputs, so that one file can hold a whole test case."""
    names = {slot.name for slot in outputs} - {slot.name for slot in inputs}
    arrays = read_arrays(path).items()
    return {name: array for name, array in arrays if name not in names and not re.fullmatch(r"output_\d+", name)}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path):
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise InputError("it is not an .npz file; write one with numpy.savez(file, input_0=...)")
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive}
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Writes an .npz file. numpy.savez is not used, since it would take some names for its own options."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, np.asarray(array, TensorType(array.shape, array.dtype).plain_dtype))
