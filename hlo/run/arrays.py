"""Arrays in .npz files, and made-up ones."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from checkpoints.files import reading
from checkpoints.writing import replacing
from hlo.formats.inputs import Arrays
from hlo.ir.tensors import TensorType
from model.errors import InputError


def read_inputs(path: Path) -> dict[str, np.ndarray]:
    """Outputs are skipped, so that one file can hold a test case whole."""
    with reading(path):
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise InputError("it is not an .npz file; write one with numpy.savez(file, input_0=...)")
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive if not re.fullmatch(r"output_\d+", name)}
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Not by numpy.savez, which would take some names for its own options."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, np.asarray(array, TensorType(array.shape, array.dtype).plain_dtype))


def random_inputs(types: Mapping[str, TensorType], seed: int = 0) -> dict[str, np.ndarray]:
    """Integers are 0 or 1, which suits indices and masks. Floats are below 1 and positive, which suits roots."""
    random, arrays = np.random.default_rng(seed), {}
    for name, type in types.items():
        if type.is_integer or type.dtype == bool:
            values = random.integers(0, 2, type.shape, np.uint8)
        else:
            values = random.random(type.shape, np.float32)
        arrays[name] = np.asarray(values).astype(type.dtype, copy=False)
    return arrays


def disagreement(first: Arrays, second: Arrays) -> float:
    """The largest difference between outputs of the same name, as a share of their largest value."""
    worst = 0.0
    for name, array in first.items():
        one, other = np.asarray(array, np.complex128), np.asarray(second[name], np.complex128)
        differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
        if differs.any():
            with np.errstate(all="ignore"):
                share = np.abs(one - other)[differs].max() / np.abs(one[np.isfinite(one)]).max(initial=0)
            worst = max(worst, np.inf if np.isnan(share) else float(share))
    return worst
