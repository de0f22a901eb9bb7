"""The verifier's entry point, from files to a report. Any failure ends in a verdict, and never in a match."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hlo.diff.differ import diff
from hlo.formats.program import Dump, Function, Program
from hlo.formats.sources import open_program
from hlo.ir.tensors import TensorType
from hlo.verify.compare.against import check_same_model
from hlo.verify.compare.check import check, round_trip
from hlo.verify.compare.end_to_end import run_end_to_end
from hlo.verify.compare.labels import check_carried, check_labels
from hlo.verify.compare.miswiring import with_miswiring
from hlo.verify.compare.reach import check_reach
from hlo.verify.compare.values import check_tables, check_weights, check_zero_biases, checkpoint_value
from hlo.verify.expectation import AUTO, Expectation
from hlo.verify.finding import Finding, MismatchError, NoFamilyError
from hlo.verify.recognise.bind import Binding, bind_module
from hlo.verify.recognise.measure import measure_model
from hlo.verify.report.assumptions import Assumption, list_assumptions, premises_of_proofs
from hlo.verify.report.record import Report
from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.checkpoints.formats.huggingface import CONFIG, read_family
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.families import families
from hloserve.model.families.nearest import differences

# Batch and cache sizes to try for a module that leaves them open. Sizes that coincide could hide a fault.
_EXAMPLES = ((3, 24), (8, 24), (3, 8), (8, 8))

logger = logging.getLogger("hloserve")


class _Bound(NamedTuple):
    """A function that was recognised as a decoder, at these types of its inputs."""

    function: Function
    types: Mapping[str, TensorType]
    dump: Dump
    binding: Binding


def verify_file(
    source: Path | Program,
    *,
    family: str | None = None,
    config: Path | Checkpoint | None = None,
    weights: str | Checkpoint | None = None,
    full: bool = False,
    against: Path | None = None,
    context: int | None = None,
) -> Report:
    """Checks a module against the Flax model. The options are those of the `verify` command.

    With `full`, the module is also run end to end: on `weights` if there are any, or else on random ones. `context`
    is the length up to which positions are checked, in place of the config's. Of a checkpoint as `config`, only the
    spec counts.
    """
    report, start = Report(str(source.path if isinstance(source, Program) else source)), time.monotonic()
    program = checkpoint = None
    with _recording_into(report):
        checkpoint = open_checkpoint(weights) if isinstance(weights, str) else weights
        expectation = _expectation(family, config, checkpoint)
        context = context or (expectation.config.max_positions if expectation.config else None)
        expectation = replace(expectation, context=context)
        program = source if isinstance(source, Program) else open_program(source, skip_checksums=bool(against))
        _verify(program.function(), report, expectation, checkpoint, full)
        for companion in program.companions:
            with _recording_into(other := Report(f"its function {companion}")):
                _verify(program.function(companion), other, expectation, checkpoint, full)
            _compare_with(other, report)
    if against and program:
        with _recording_into(report):
            other_program = open_program(against, skip_checksums=True)
            other = verify_file(other_program, family=family, config=config, weights=checkpoint)
            _check_against(program, report, other_program, other, may_diff=not (checkpoint or config or family))
    report.seconds = time.monotonic() - start
    return report


def _expectation(family: str | None, config: Path | Checkpoint | None, checkpoint: Checkpoint | None) -> Expectation:
    """Combines --family, --config and --weights, which must not contradict each other."""
    expectation = Expectation(family)
    if checkpoint:
        expectation = Expectation(family, checkpoint.spec, checkpoint.name)
    if isinstance(config, Checkpoint):
        expectation = Expectation(family, config.spec, config.name)
    elif config:
        found, spec = read_family(config / CONFIG if config.is_dir() else config)
        if families().get(family or AUTO, type(found)) is not type(found):
            raise InputError(f"--family is {family}, but the model_type of {config} is {found.model_type}")
        if checkpoint and (unlike := differences(spec, checkpoint.spec)):
            raise InputError(f"{config} and {checkpoint.name} differ in {unlike[0].field}")
        expectation = Expectation(found.model_type, spec, str(config))
    return expectation


@contextmanager
def _recording_into(report: Report) -> Iterator[None]:
    """Catches a mismatch or a failure, and records it in the report."""
    try:
        yield
    except MismatchError as mismatch:
        finding = mismatch.finding
        if finding.line and not finding.differing_lines and report.module:
            finding = with_miswiring(finding, report.module)
        report.first_mismatch = finding
    except InputError as error:
        report.error = str(error)
    except Exception as error:  # Python would exit with 1, which means a mismatch.
        logger.debug("The verifier failed", exc_info=True)
        report.error = f"the verifier failed on this module ({type(error).__name__}: {str(error)[:300]})"


def _check_against(program: Program, report: Report, other_program: Program, other: Report, *, may_diff: bool) -> None:
    """Carries out --against. Two decoders must be the same model, and any other two modules go to `diff`."""
    against = other.file
    if report.verdict == "match":
        _compare_with(other, report)
    elif may_diff and (other.verdict != "match" or report.verdict == "error"):
        compared = diff(program, other_program)
        reason = report.error or (report.first_mismatch and report.first_mismatch.message)
        if found := compared.first_difference:
            message = f"it differs from line {found.right_line} of {against}: {found.message}"
            report.first_mismatch = Finding(message=message, part=found.left_operation, line=found.left_line)
            report.error = None
        elif compared.verdict == "same":
            report.first_mismatch = report.error = None
            report.comparisons, report.nearest, report.same_as = [], None, against
            report.is_proved_the_same = compared.is_proved
            report.assumed = [Assumption("diff", [], each) for each in compared.assumed]
            report.settled = [f"by `hloserve diff`, {compared.method}", f"it is not known to be a Llama: {reason}"]
        else:
            report.first_mismatch = None
            raise InputError(f"it is not known to be a Llama ({reason}), and against {against} {compared.error}")


def _verify(
    function: Function, report: Report, expectation: Expectation, checkpoint: Checkpoint | None, full: bool
) -> None:
    try:
        bound = _bind(function, report)
    except NoFamilyError as error:
        if expectation.family == AUTO and not expectation.config:
            raise InputError(f"it is of no known family: line {error.finding.line}: {error.finding.message}") from error
        raise
    report.binding, report.has_config = bound.binding, bool(expectation.config)
    if not function.own_dump:
        report.input_names = [x if isinstance(x, str) else None for x in function.lower(bound.types).arguments]
    try:
        binding = _check(bound, expectation, report)
    except (MismatchError, InputError):
        if expectation.is_plain_llama:
            report.nearest = _as_nearest_family(bound, report)
        raise
    signature = binding.signature
    if checkpoint:
        check_weights(binding, checkpoint)
    if expectation.config:
        report.settled.append(f"the sizes and constants are those of {expectation.source}")
    if full:
        is_quantised = any(each.part for each in signature.arguments)
        weight_of = partial(checkpoint_value, signature, checkpoint) if checkpoint and not is_quantised else None
        run_end_to_end(binding, weight_of, report)


def _bind(function: Function, report: Report) -> _Bound:
    """Lowers and binds the function, at the first of the example sizes that works."""
    examples = list({repr(types): types for types in (function.example(*each) for each in _EXAMPLES)}.values())
    for types in examples[:-1]:
        with suppress(InputError):
            report.module = (dump := function.dump(types)).module
            return _Bound(function, types, dump, bind_module(dump))
    report.module = (dump := function.dump(examples[-1])).module
    return _Bound(function, examples[-1], dump, bind_module(dump))


def _check(bound: _Bound, expectation: Expectation, report: Report) -> Binding:
    """Runs every check on a bound module, and lists in the report what they assumed."""
    dump = bound.dump
    binding = check(bound.binding, expectation, report, dump.start)
    report.reach = check_reach(bound.function, bound.types, binding, expectation.context)
    assumed, report.settled = list_assumptions(binding, expectation.source, report.reach)
    report.assumed = [each for each in assumed if not (dump.carried and each.role == "results")]
    if any(each.proved for each in report.comparisons):
        report.assumed += premises_of_proofs(binding)
    report.assumed += [Assumption("conversion", [], remark) for remark in dump.remarks]
    check_labels(binding)
    check_carried(dump.carried, binding)
    check_zero_biases(dump.zeros, binding, report)
    check_tables(binding)
    report.round_trip = round_trip(binding)
    return binding


def _as_nearest_family(bound: _Bound, report: Report) -> Report | None:
    """The check against another family, if the module has traits of one that the Llama it was compared with lacks."""
    if not report.binding or not report.measured:
        return None
    expectation, other = Expectation(AUTO), Report(report.file, report.module)
    with _recording_into(other):
        measured = measure_model(report.binding, thorough=True)
        if not differences(expectation.target(report.binding, measured).spec, report.binding.signature.config):
            return None
        other.measured = measured
        _check(bound, expectation, other)
    return other if other.measured else None


def _compare_with(other: Report, report: Report) -> None:
    """Requires that `other` is a match too, and for the same model as `report`."""
    if finding := other.first_mismatch:
        report.module = other.module  # The finding's lines are that module's.
        report.witness, report.input_names = other.witness, other.input_names
        raise MismatchError(replace(finding, message=f"{report.file} matches, but in {other.file} {finding.message}"))
    if other.error:
        raise InputError(f"{other.file} cannot be checked: {other.error}")
    check_same_model(report, other)
