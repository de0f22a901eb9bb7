"""Compares a module's outputs with those that a framework gave."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.formats.inputs import Arrays, listing
from hlo.formats.program import Slot, by_key
from hlo.ir.error import relative_error
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError

_FLOAT32_RTOL = 1e-3  # Frameworks sum in other orders, through many layers.
_NARROW_ROUNDINGS = 32  # The tolerance of a narrower type, in units of its epsilon.


class Comparison(NamedTuple):
    error: float
    tolerance: float
    problem: str | None = None  # If it cannot be compared element by element.

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def match_expected(outputs: Sequence[Slot], inputs: Sequence[Slot], given: Arrays) -> dict[str, np.ndarray]:
    """The expected arrays under the outputs' names. Inputs are skipped, so that one file can hold a whole case."""
    known, skipped = by_key(outputs), by_key(inputs)
    if unknown := [key for key in given if key not in known and key not in skipped and not key.startswith("input_")]:
        raise InputError(f"there is no output named {unknown[0][:80]}; the module returns {listing(outputs)}")
    if not (expected := {known[key].name: np.asarray(array) for key, array in given.items() if key in known}):
        raise InputError(f"it holds no output; the module returns {listing(outputs)}")
    return expected


def compare_outputs(
    outputs: Arrays,
    expected: Mapping[str, np.ndarray],
    coarsest_float: np.dtype,
    rtol: float | None,
    atol: float | None,
) -> dict[str, Comparison]:
    """The error of each expected output. The default tolerance follows the coarsest type that the module uses."""
    comparisons = {}
    for name, wanted in expected.items():
        actual = np.asarray(outputs[name])
        if wanted.dtype == f"V{actual.dtype.itemsize}":
            wanted = wanted.view(actual.dtype)  # NumPy saves the types that it does not know as bare bytes.
        ours, theirs = TensorType(actual.shape, actual.dtype), TensorType(wanted.shape, wanted.dtype)
        tolerance = 0.0
        if rtol is not None or atol is not None:
            tolerance = rtol or 0.0
        elif ours.is_inexact:
            coarsest = max(float(jnp.finfo(each).eps) for each in (coarsest_float, actual.dtype))
            tolerance = min(0.5, max(_FLOAT32_RTOL, _NARROW_ROUNDINGS * coarsest))
        if ours.shape != theirs.shape or theirs.plain_dtype.kind not in "biufc":
            comparisons[name] = Comparison(np.inf, tolerance, f"{theirs} was expected")
        else:
            comparisons[name] = Comparison(relative_error(actual, wanted, atol=atol or 0.0), tolerance)
    return comparisons
