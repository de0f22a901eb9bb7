"""The verification itself: measures the model, compares each distinct stage, and checks the round trip."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from hlo.formats.read import parse_module
from hlo.verify import flax_model
from hlo.verify.compare.blame import blame
from hlo.verify.compare.guards import find_unaccounted, rounds_by_adding
from hlo.verify.compare.overflow import find_overflow
from hlo.verify.compare.reference import StagePair
from hlo.verify.compare.stages import NEAR, StageComparison
from hlo.verify.compare.structure import Unsupported, find_problems
from hlo.verify.compare.terms import check_terms
from hlo.verify.compare.witness import StageWitness
from hlo.verify.expectation import Expectation, known_differences
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding, bind, with_model
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.conventions import candidate_conventions
from hlo.verify.recognise.measure import measure_model
from hlo.verify.recognise.origins import Origins
from hlo.verify.recognise.plain import make_plain, straight_graph
from hlo.verify.recognise.stages import Fingerprints, Stage
from hlo.verify.report.record import Comparison, Report
from hlo.verify.report.text import a_family
from hloserve.model.errors import InputError

Compared = Mapping[Stage, StageComparison]  # By the first stage of each group.


def check(binding: Binding, expectation: Expectation, report: Report, start: int = 0) -> Binding:
    """Compares the module with the expected model, and returns its binding under the conventions that fit.

    Fills in the report as it goes. Raises MismatchError at a finding, and InputError if the module cannot be checked.
    """
    likeliest = replace(binding, signature=next(candidate_conventions(binding, start)))
    measured = report.measured = report.measured or measure_model(likeliest, thorough=not expectation.is_plain_llama)
    report.family, spec = expectation.target(likeliest, measured)
    binding = with_model(binding, spec)
    problems = find_problems(binding, "a Llama" if expectation.is_plain_llama else a_family(report.family))
    runnable = [stage for stage in binding.stages if problems.keys().isdisjoint(stage.blocks)]
    groups = binding.group(runnable, Fingerprints())
    binding, usual = _choose_conventions(binding, start, groups)
    report.binding = binding
    compared = {stage: usual.get(stage) or StageComparison(StagePair(binding, stage)) for stage, *_ in groups}
    for group in groups:
        layers, outcome = [stage.layer for stage in group if stage.layer is not None], compared[group[0]].outcome
        row = Comparison(group[0].name, layers, outcome.error, outcome.tolerance, outcome.is_proved, outcome.open_lines)
        report.comparisons.append(row)

    differences = [] if expectation.is_plain_llama else known_differences(binding, measured)
    for block in binding.blocks.all:
        finding = problems.get(block) or _numerical_finding(binding, block, groups, compared, report)
        if isinstance(finding, Finding):
            reasons = [expectation.explain(each) for each in differences if each.layer in (None, finding.layer)]
            raise MismatchError(replace(finding, message="; ".join([finding.message, *reasons[:2]])))
    # Two windows that are both wider than the module's slots give the same numbers.
    if window := next((each for each in differences if each.field == "window"), None):
        line = binding.blocks.of("attention")[window.layer or 0]["scores"].node.line
        raise MismatchError(Finding(message=expectation.explain(window), part="scores", layer=window.layer, line=line))
    for problem in problems.values():
        if isinstance(problem, Unsupported):
            raise InputError(problem.reason)
    _settle_unproved(binding, compared, report)
    return binding


def _choose_conventions(binding: Binding, start: int, groups: list[list[Stage]]) -> tuple[Binding, Compared]:
    """Finds the calling conventions under which the commonest stage of each kind agrees, or else comes closest."""
    by_kind = defaultdict(list)
    for group in groups:
        by_kind[group[0].name].append(group)
    # Half of the layers may be faulty, so a tie leaves several groups as the usual one.
    usual = [
        [group[0] for group in alike if len(group) == max(map(len, alike))][:3]
        for kind, alike in by_kind.items()
        if "attention" in kind or ("head" in kind and binding.signature.find("logit_position"))
    ]
    tried = []
    for signature in candidate_conventions(binding, start):
        candidate = replace(binding, signature=signature)
        compared = {stage: StageComparison(StagePair(candidate, stage)) for alike in usual for stage in alike}
        if all(any(compared[x].error <= NEAR and compared[x].outcome.agrees for x in alike) for alike in usual):
            return candidate, compared
        # Beyond 0.1 an error says only that the results are unrelated, and the likelier conventions are kept.
        distance = sum(min(0.1, *(compared[stage].error for stage in alike)) for alike in usual)
        tried.append((distance, candidate, compared))
    _, closest, compared = min(tried, key=lambda each: each[0])
    return closest, compared


def _numerical_finding(
    binding: Binding, block: Block, groups: list[list[Stage]], compared: Compared, report: Report
) -> Finding | None:
    """What is wrong with the stage that ends in this block, if that is one that was compared."""
    if not (stage := next((each for each in compared if each.blocks[-1] is block), None)):
        return None
    if not (trial := (outcome := compared[stage].outcome).trial):
        return find_overflow(binding, stage)
    specs = binding.signature.config.layers
    alike = [x for x in groups if x[0].name == stage.name and specs[x[0].layer or 0] == specs[stage.layer or 0]]
    matching = [group for group in alike if compared[group[0]].outcome.agrees]
    report.witness = StageWitness(compared[stage], trial)
    return blame(compared[stage], outcome, max(matching, key=len)[0] if matching else None)


def _settle_unproved(binding: Binding, compared: Compared, report: Report) -> None:
    """Requires that all that is unproved is smooth: tests reach neither every guard nor every position.

    A proof does not count where a sum may round on purpose, since it is one over the reals.
    """
    for index, (stage, comparison) in enumerate(compared.items()):
        origins = Origins(binding, binding.signature.reach, stage)
        if comparison.outcome.is_proved and not any(rounds_by_adding(origins, node) for node in origins.nodes):
            continue
        if comparison.outcome.inconclusive:
            raise InputError(comparison.outcome.inconclusive)
        try:
            check_terms(origins)
        except MismatchError as mismatch:
            finding, found = mismatch.finding, comparison.run_from(mismatch.start)
        else:
            if not (suspect := find_unaccounted(origins)):
                continue
            if not (found := comparison.search(suspect.node)):
                raise suspect.unsettled()
            finding = origins.mismatch(suspect.node, f"{suspect.reason}, and an input that shows it was found").finding
        if found and found.trial:
            report.witness = StageWitness(comparison, found.trial)
            report.comparisons[index] = Comparison(
                stage.name, report.comparisons[index].layers, found.error, found.tolerance
            )
            finding = replace(finding, error=found.error, tolerance=found.tolerance)
        raise MismatchError(finding)


def round_trip(original: Binding) -> float:
    """Checks the Flax model's own StableHLO, and returns its largest error.

    The whole model is lowered, printed, parsed, cut and compared like any other module.
    """
    signature = original.signature
    flat = straight_graph(parse_module(flax_model.lower(signature), original.flow.graph.context))
    binding = bind(make_plain(flat, can_split=False), signature)
    groups = binding.group(binding.stages, Fingerprints())
    outcomes = [StageComparison(StagePair(binding, stage)).outcome for stage, *_ in groups]
    if not all(each.agrees for each in outcomes):
        raise InputError("the round trip failed: the Flax model computes something else once printed and parsed")
    return max(each.error for each in outcomes)
