"""The Python interface: `hlo.load`, and what it returns."""

import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from hlo.command import Platform
from hlo.compare.witness import Witness
from hlo.compile.options import Tuning
from hlo.diff import differ
from hlo.diff.comparison import Settings
from hlo.formats.in_memory import InMemory, is_in_memory, open_in_memory
from hlo.formats.program import Program
from hlo.formats.sources import open_program
from hlo.formats.trees import flat_inputs
from hlo.inspect.summary import summarise
from hlo.run.model import Model, load_model
from hlo.verify.report.text import render
from hlo.verify.verifier import verify_file
from hloserve.model.devices import find_devices
from hloserve.model.errors import about

PathLike = str | os.PathLike[str]
Source = PathLike | InMemory


class Verdict:
    """The result of a check. It is true only if the check passed, and prints as the command's report."""

    def __init__(self, record: dict[str, Any], text: str, witness: Witness | None = None) -> None:
        self.verdict: str = record["verdict"]
        self.proved: bool = record.get("proved", False)
        self._record, self._text, self._witness = record, text, witness

    @property
    def witness(self) -> dict[str, np.ndarray] | None:
        """The inputs on which two modules differ, by name."""
        return self._witness.arrays() if self._witness else None

    def to_json(self) -> dict[str, Any]:
        """What the command prints with --json."""
        return self._record

    def __bool__(self) -> bool:
        has_passed = self.verdict in ("same", "match")
        # pytest squeezes a repr into one short line, but shows a failed test's output whole.
        if not has_passed and "PYTEST_CURRENT_TEST" in os.environ:
            print(self._text, file=sys.stderr)
        return has_passed

    def __repr__(self) -> str:
        return self._text


class Module:
    """A module in any form that hloserve reads. It is compiled when it is first called."""

    def __init__(
        self, path: Source, *, function: str | None = None, device: Platform | None = None, tune: bool = True
    ) -> None:
        self._program, self._device, self._tuning = _open(path), device, Tuning() if tune else None
        if function:
            self._program = self._program.only(function)

    def __call__(self, /, *arrays: Any, **named: Any) -> list[np.ndarray]:
        """Takes arrays or pytrees of them, in order or by name, and gives the outputs in order."""
        outputs = self._model(flat_inputs(self._model.executables[0].function, arrays, named)).outputs
        return [np.array(outputs[slot.name]) for slot in self._model.outputs]

    def inspect(self) -> dict[str, Any]:
        """What `hloserve inspect --json` prints."""
        return asdict(summarise(self._program, find_devices(self._device)[0]))

    def diff(
        self,
        other: "Module | Source",
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        full: bool = False,
    ) -> Verdict:
        """Whether both compute the same, as `hloserve diff` tells. This module is the left one."""
        arrays = {key: np.asarray(array) for key, array in (inputs or {}).items()}
        right: Program | Path
        if isinstance(other, Module):
            right = other._program
        else:  # A file that cannot be read gives a verdict too.
            right = _open(other) if is_in_memory(other) else Path(cast(PathLike, other))
        report = differ.diff(self._program, right, Settings(arrays, rtol, atol, full))
        return Verdict(report.to_json(), str(report), report.witness)

    def verify(
        self,
        *,
        family: str | None = None,
        config: PathLike | None = None,
        weights: PathLike | None = None,
        full: bool = False,
    ) -> Verdict:
        """Whether it computes the Flax model, as `hloserve verify` tells."""
        report = verify_file(
            self._program,
            family=family,
            config=Path(config) if config else None,
            weights=os.fspath(weights) if weights else None,
            full=full or bool(weights),
        )
        return Verdict(report.to_json(), render(report))

    @cached_property
    def _model(self) -> Model:
        with about(self._program.path):
            return load_model(self._program, find_devices(self._device)[0], tuning=self._tuning)


def _open(source: Source) -> Program:
    return (
        open_in_memory(cast(InMemory, source)) if is_in_memory(source) else open_program(Path(cast(PathLike, source)))
    )
