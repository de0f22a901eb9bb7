"""The entry point of `diff`, from two programs to a report. Any failure ends in a verdict, and never in "same"."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from hlo.command import check_tolerances
from hlo.diff.comparison import Comparison, Settings
from hlo.diff.pairing import DifferentResultsError, pair
from hlo.diff.place import Divergence, Place
from hlo.diff.report import DiffReport
from hlo.formats.program import Function, Program
from hlo.formats.sources import open_program
from hlo.ir.graph import Origin
from hlo.ir.operations import line_of
from model.errors import InputError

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
    try:
        pairing = pair(functions, (report.left, report.right), settings.inputs)
    except DifferentResultsError as error:
        modules = [each.lower(each.example()).module for each in functions]
        left, right = (Place(Origin(line_of(module.entry().location)), "function") for module in modules)
        report.first_difference = Divergence(left, right, str(error)).describe(*modules)
        return
    report.assumed = list(dict.fromkeys(report.assumed + pairing.assumed))
    report.differing_weights = list(dict.fromkeys(report.differing_weights + pairing.differing_weights))
    Comparison(pairing, settings, report).run()
