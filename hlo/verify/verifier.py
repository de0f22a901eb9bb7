"""From files to a report. Whatever goes wrong ends in a verdict, and never in a match."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from checkpoints.checkpoint import Checkpoint
from checkpoints.sources import open_checkpoint
from hlo.diff.differ import diff
from hlo.formats.program import Function, Program
from hlo.formats.sources import open_program
from hlo.verify import probes
from hlo.verify.compare.against import check_same_model
from hlo.verify.compare.check import check
from hlo.verify.compare.end_to_end import TRIAL, run_end_to_end
from hlo.verify.compare.labels import check_carried, check_labels
from hlo.verify.compare.values import check_values, check_zero_biases, checkpoint_value
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.flax_model import weight_shape
from hlo.verify.recognise.plain import plain_graph
from hlo.verify.report.assumptions import Assumption
from hlo.verify.report.record import Report
from hlo.verify.signature import Port
from model.errors import InputError

logger = logging.getLogger("hloserve")


def verify_file(
    source: Path | Program, *, weights: str | Checkpoint | None = None, full: bool = False, against: Path | None = None
) -> Report:
    """With `full`, the module is also run end to end: on `weights` if there are any, or else on random ones."""
    report, start = Report(str(source.path if isinstance(source, Program) else source)), time.monotonic()
    program = checkpoint = None
    with _into(report):
        checkpoint = open_checkpoint(weights) if isinstance(weights, str) else weights
        program = source if isinstance(source, Program) else open_program(source, as_it_is=bool(against))
        _verify(program.function(), report, checkpoint, full)
        for companion in program.companions:
            with _into(other := Report(f"its function {companion}")):
                _verify(program.function(companion), other, checkpoint, full)
            _compare_with(other, report)
    if against and program:
        with _into(report):
            _check_against(program, against, report, checkpoint)
    report.seconds = time.monotonic() - start
    return report


@contextmanager
def _into(report: Report) -> Iterator[None]:
    """Records a finding or a failure."""
    try:
        yield
    except MismatchError as mismatch:
        report.first_mismatch = mismatch.finding
    except InputError as error:
        report.error = str(error)
    except Exception as error:  # Python would exit with 1, which means a mismatch.
        logger.debug("The verifier failed", exc_info=True)
        report.error = f"the verifier failed on this module ({type(error).__name__}: {str(error)[:300]})"


def _check_against(program: Program, against: Path, report: Report, checkpoint: Checkpoint | None) -> None:
    """Two Llamas may differ in their signatures. Any other two modules are compared as they are."""
    other = verify_file(other_program := open_program(against, as_it_is=True), weights=checkpoint)
    if report.verdict == "match":
        _compare_with(other, report)
    elif not checkpoint and (other.verdict != "match" or report.verdict == "error"):
        compared = diff(program, other_program)
        reason = report.error or (report.first_mismatch and report.first_mismatch.message)
        if found := compared.first_difference:
            message = f"it differs from line {found.right_line} of {against}: {found.message}"
            report.first_mismatch = Finding(message=message, part=found.left_operation, line=found.left_line)
            report.error = None
        elif compared.verdict == "same":
            report.first_mismatch = report.error = None
            report.comparisons, report.same_as = [], str(against)
            report.assumed = [Assumption("diff", [], each) for each in compared.assumed]
            report.settled = [f"by `hloserve diff`, {compared.method}", f"it is not known to be a Llama: {reason}"]
        else:
            report.first_mismatch = None
            raise InputError(f"it is not known to be a Llama ({reason}), and against {against} {compared.error}")


def _verify(function: Function, report: Report, checkpoint: Checkpoint | None, full: bool) -> None:
    dump = function.dump()
    report.module, report.weights = (
        dump.module,
        {index: each for index, each in dump.weights.items() if not each.missing},
    )
    binding = check(plain_graph(dump.module), report, dump.start)
    report.assumed += [Assumption("conversion", [], remark) for remark in dump.remarks]
    check_labels(dump.weights, binding)
    check_carried(dump.carried, binding)
    report.assumed = [each for each in report.assumed if not (dump.carried and each.role == "results")]
    check_zero_biases(dump.zeros, binding, report)
    signature = report.signature = binding.signature = check_values(binding.signature, checkpoint, report)

    def value_of(port: Port) -> np.ndarray:
        if checkpoint and weight_shape(signature, port):
            return checkpoint_value(signature, checkpoint, port)
        return probes.argument(signature, port, TRIAL, port.layer)

    if full:
        run_end_to_end(binding, value_of, report)


def _compare_with(other: Report, report: Report) -> None:
    if finding := other.first_mismatch:
        report.module = other.module  # The finding's lines are that module's.
        raise MismatchError(replace(finding, message=f"{report.file} matches, but in {other.file} {finding.message}"))
    if other.error:
        raise InputError(f"{other.file} cannot be checked: {other.error}")
    check_same_model(report, other)
