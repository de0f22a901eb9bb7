"""The entry point of `diff`, from two programs to a report. Any failure ends in a verdict, and never in "same"."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hlo.command import check_tolerances
from hlo.compare.pairing import DifferentResultsError, OpenSizes, Pairing, pair
from hlo.compare.place import Divergence, Place
from hlo.compare.sizes import Threshold, find_thresholds
from hlo.diff.comparison import Comparison, Settings
from hlo.diff.report import Difference, DiffReport
from hlo.formats.program import Function, Program
from hlo.formats.sources import open_program
from hlo.ir.graph import Origin
from hlo.ir.operations import line_of
from hlo.ir.passes.pipeline import flatten
from hloserve.model.errors import InputError

_EXAMPLE_SHOWS = 7  # A threshold below this is passed at the size of an example.
_LARGEST_SIZE = 8192  # At which modules of open size are compared.

logger = logging.getLogger("hloserve")


def diff(left: Path | Program, right: Path | Program, settings: Settings | None = None) -> DiffReport:
    settings, start = settings or Settings(), time.monotonic()
    files = [str(each.path if isinstance(each, Program) else each) for each in (left, right)]
    report = DiffReport(files[0], files[1])
    try:
        check_tolerances(settings.rtol, settings.atol)
        programs = [
            each if isinstance(each, Program) else open_program(each, skip_checksums=True) for each in (left, right)
        ]
        for functions in _function_pairs(programs[0], programs[1], settings.function):
            if not report.first_difference:
                _diff_functions(functions, settings, report)
    except InputError as error:
        report.error = str(error)
    except Exception as error:  # Python would exit with 1, which means a difference.
        logger.debug("The comparison failed", exc_info=True)
        report.error = f"the comparison failed on these modules ({type(error).__name__}: {str(error)[:300]})"
    report.seconds = time.monotonic() - start
    return report


def _function_pairs(left: Program, right: Program, name: str | None) -> list[list[Function]]:
    """The functions to compare: the named one, all if both programs have the same ones, or else the entry functions."""
    if not name and left.functions.keys() == right.functions.keys():
        return [[function, right.functions[key]] for key, function in left.functions.items()]
    if name and name not in left.functions and name not in right.functions:
        left.function(name)  # Raises an error that lists the functions.
    return [[each.function(name if name in each.functions else None) for each in (left, right)]]


def _diff_functions(functions: Sequence[Function], settings: Settings, report: DiffReport) -> None:
    files = report.left, report.right
    try:
        pairing = pair(functions, files, settings.inputs, OpenSizes())
    except DifferentResultsError as error:
        modules = [each.lower(each.example()).module for each in functions]
        left, right = (Place(Origin(line_of(module.entry().location)), "function") for module in modules)
        report.first_difference = Difference.of(Divergence(left, right, str(error)), *modules)
        return
    _compare(pairing, settings, report)
    if settings.inputs or not all(any(not slot.type.is_static for slot in each.inputs) for each in functions):
        return
    tried = {_shapes(pairing)}
    for threshold in find_thresholds(*(flatten(each.lower(each.example()).module) for each in functions)):
        if not report.first_difference and threshold.size >= _EXAMPLE_SHOWS:
            for pairing in _past(threshold, functions, files):
                if not report.first_difference and _shapes(pairing) not in tried:
                    tried.add(_shapes(pairing))
                    _compare(pairing, settings, report)


def _compare(pairing: Pairing, settings: Settings, report: DiffReport) -> None:
    report.assume(*pairing.assumed)
    report.differing_weights = list(dict.fromkeys(report.differing_weights + pairing.differing_weights))
    Comparison(pairing, settings, report).run()


def _shapes(pairing: Pairing) -> tuple[tuple[int, ...], ...]:
    return tuple(each.type.shape for each in pairing.left.sources)


def _past(threshold: Threshold, functions: Sequence[Function], files: Sequence[str]) -> list[Pairing]:
    """The functions with their lengths past the threshold, and with their batches past it, as far as they allow."""
    for size in (threshold.size + 2, threshold.size) if threshold.size <= _LARGEST_SIZE else ():
        pairings: list[Pairing] = []
        for sizes in (OpenSizes(1, size), OpenSizes(size, None), OpenSizes(size, size)):
            if not pairings or sizes.first != sizes.others:  # Both at once only if one symbol stands for both.
                with suppress(InputError):
                    pairings.append(pair(functions, files, {}, sizes))
        if pairings:
            return pairings
    place = f"the {threshold.node.name} on line {threshold.node.line} of the {'left' if threshold.is_left else 'right'}"
    raise InputError(f"{place} may matter from a size of {threshold.size:,}, at which they could not be compared")
