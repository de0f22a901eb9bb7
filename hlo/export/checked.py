"""Writes a traced model as a bundle, which appears only if it gives the outputs of the model's own framework."""

import gc
import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlo.compile.prepare import prepare
from hlo.export.traced import Case, Traced
from hlo.formats import bundle
from hlo.formats.bundle_writer import write_function, write_manifest, write_weight
from hlo.formats.program import Function, Weight
from hlo.ir.error import relative_error
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import Slice, constant_array
from hlo.ir.tensors import TensorType
from hlo.run.expected import compare_outputs
from hloserve.checkpoints.formats.sentence_transformers import settings_files
from hloserve.checkpoints.progress import with_progress
from hloserve.checkpoints.writing import new_folder
from hloserve.model.errors import InputError

logger = logging.getLogger("hloserve")

_FUNCTION = "forward"
# Bytes. XLA widens all 16-bit weights before it uses the first, so a larger model runs one operation at a time.
_MOST_AT_ONCE = 1 << 28


class CheckFailedError(InputError):
    """A bundle does not compute what its model does."""


class Check(NamedTuple):
    """How far one output of a bundle is from the framework's, for inputs of some shapes."""

    inputs: str
    output: str
    error: float
    tolerance: float

    def __str__(self) -> str:
        return f"{self.inputs}: {self.output} has error {self.error:.1e}, tolerance {self.tolerance:.1e}"


def write_checked(trace: Callable[[], Traced], out: Path) -> list[Check]:
    """Traces, writes and checks. `trace` is called here, so that its model's memory is free again for the check."""
    with new_folder(out) as folder:
        traced = trace()
        _write(traced, folder)
        cases, precision = traced.cases, traced.precision
        del traced
        gc.collect()  # A traced model is held in cycles.
        logger.info("Checking the bundle")
        function = bundle.open_bundle(folder).function()
        return [check for case in cases for check in _check(function, case, precision)]


def _write(traced: Traced, folder: Path) -> None:
    write_function(folder, _FUNCTION, traced.lower(), list(traced.inputs), list(traced.weights), traced.outputs)
    for name in with_progress(traced.weights, "Writing weights"):
        write_weight(folder, name, traced.weights[name])
    if source := traced.text_settings:
        for file in settings_files(source):
            (copy := folder / bundle.TEXT_SETTINGS / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    write_manifest(
        folder,
        traced.tokenizer,
        format_version=bundle.FORMAT_VERSION,
        max_positions=traced.max_positions,
        functions=[_FUNCTION],
        ranges=traced.ranges(),
    )


def _check(function: Function, case: Case, precision: np.dtype) -> list[Check]:
    names = [slot.name for slot in function.outputs]
    arrays = {slot.name: array for slot, array in zip(function.inputs, case.inputs.values(), strict=True)}
    actual, expected = (dict(zip(names, each, strict=True)) for each in (_run(function, arrays), case.outputs))
    inputs = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    checks = []
    for name, comparison in compare_outputs(actual, expected, precision, None, None).items():
        checks.append(Check(inputs, name, comparison.error, comparison.tolerance))
        if not comparison.agrees and case.noise is not None and name == names[0]:
            checks[-1] = _allowing_noise(checks[-1], actual[name], expected[name], case.noise)
        if not (comparison.agrees or checks[-1].error <= checks[-1].tolerance):
            raise CheckFailedError(f"the bundle differs from the model, and is not written. For {checks[-1]}")
    return checks


def _allowing_noise(check: Check, actual: np.ndarray, expected: np.ndarray, noise: np.ndarray) -> Check:
    """The check with a wider tolerance, if each row is off only by its noise. Some tokens amplify rounding."""
    if not relative_error(actual - (actual - expected).clip(-noise, noise), expected) <= check.tolerance:
        return check
    return check._replace(tolerance=check.tolerance + relative_error(expected + noise, expected))


def _run(function: Function, arrays: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
    """Runs the function as it is written, on the CPU, with the weights mapped from their files."""
    types = {name: TensorType(array.shape, array.dtype) for name, array in arrays.items()}
    lowered = function.lower(types)
    graph, constants, _ = prepare(lowered.module, lowered.sizes(types, "cpu"))
    given = [each.read() if isinstance(each, Weight) else arrays[str(each)] for each in lowered.arguments]
    given += map(constant_array, constants)
    if sum(each.nbytes for each in given) <= _MOST_AT_ONCE:
        return Slice(graph.arguments, graph.results, quickly=True)(given)
    return Interpreter(max_loop_steps=sys.maxsize).run(graph.results, lambda argument: given[argument.index])
