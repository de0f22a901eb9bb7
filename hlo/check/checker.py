"""Runs a function on every backend, and looks into each that disagrees with the reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from hlo.check.backends import TUNED, Job, find_backends, run_on
from hlo.check.case import TOLERANCE, Case, case_of
from hlo.check.reduce import first_faulty, reduce
from hlo.check.report import BackendResult, CheckReport, FirstOperation, Reduced
from hlo.check.reproducer import write_reproducer
from hlo.formats.program import Program
from hlo.ir.to_mlir import to_mlir
from hlo.run.support import why_unsupported
from hloserve.model.devices import find_devices
from hloserve.model.errors import InputError


@dataclass(frozen=True)
class Settings:
    """The options of the `check` command."""

    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    backends: Sequence[str] = ()
    rtol: float | None = None
    has_workarounds: bool = True
    timeout: float = 600.0
    reduce_to: Path | None = None


def check(program: Program, settings: Settings) -> CheckReport:
    function = program.function()
    if reason := why_unsupported(function.lower(function.example()), find_devices("cpu")[0]):
        raise InputError(reason)
    known = find_backends(settings.timeout)
    if unknown := [each for each in settings.backends if each not in known]:
        raise InputError(f"there is no backend named {unknown[0]} here, but {', '.join(known)}")
    case = case_of(function, settings.inputs)
    _ = case.expected  # First, since the reference stops a loop that never ends, and a backend would wait it out.
    results = [_try(name, case, settings) for name in settings.backends or known]
    report = CheckReport(str(program.path), _tolerance(case, settings, max(each.error or 0 for each in results)))
    report.backends = results
    if all(each.status == "refused" for each in report.backends):
        raise InputError(f"no backend runs it; {report.backends[0].name} says: {report.backends[0].reason}")
    # A fault of XLA shows in the tuned path too, and is better reported where it is.
    for result in sorted((each for each in report.backends if each.is_faulty), key=lambda each: each.name == TUNED):
        _look_into(result, case, settings, report)
    return report


def _tolerance(case: Case, settings: Settings, error: float = math.inf) -> float:
    """The tolerance to judge this error by. Only one above the least tolerance is worth a run in float64."""
    if settings.rtol is not None:
        return settings.rtol
    return TOLERANCE if error <= TOLERANCE else case.tolerance


def _try(backend: str, case: Case, settings: Settings) -> BackendResult:
    job = Job(str(to_mlir(case.graph)), case.arrays, case.weights, settings.has_workarounds)
    outputs, refusal, crash = run_on(backend, job, settings.timeout)
    if outputs is None:
        return BackendResult(backend, "crashed" if crash else "refused", reason=crash or refusal)
    if [each.shape for each in outputs] != [each.shape for each in case.expected]:
        return BackendResult(backend, "wrong", reason="its outputs have other shapes")
    error = case.error(outputs)
    return BackendResult(backend, "ok" if error <= _tolerance(case, settings, error) else "wrong", error)


def _shows(fault: BackendResult, settings: Settings, case: Case) -> bool:
    return _try(fault.name, case, settings).status == fault.status


def _look_into(fault: BackendResult, case: Case, settings: Settings, report: CheckReport) -> None:
    shows, start, module = partial(_shows, fault, settings), case, case.graph.module
    if found := first_faulty(case, shows):
        node, start = found
        line = node.line
        fault.first_operation = FirstOperation(line, node.name, module.excerpt(line), module.source_location(line))
    if settings.reduce_to and not report.reduced:
        smallest = reduce(start, shows)
        write_reproducer(settings.reduce_to, smallest, fault.name, _tolerance(smallest, settings))
        report.reduced = Reduced(fault.name, str(settings.reduce_to), len(smallest.graph.nodes), len(case.graph.nodes))
