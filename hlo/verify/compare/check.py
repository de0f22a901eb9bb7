"""The verification itself: bind, cut, group, compare, and then the same for the Flax model's own module."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from hlo.formats.read import parse_module
from hlo.ir.graph import Graph
from hlo.verify import flax_model
from hlo.verify.compare.locate import Numbered, locate
from hlo.verify.compare.stages import Comparer, Outcome, StageRun, relative
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding, bind
from hlo.verify.recognise.constants import measure_constants
from hlo.verify.recognise.conventions import candidate_conventions
from hlo.verify.recognise.flow import trace_flow
from hlo.verify.recognise.plain import plain_graph
from hlo.verify.recognise.sizes import infer_sizes
from hlo.verify.recognise.stages import Fingerprints, Stage
from hlo.verify.report.assumptions import list_assumptions
from hlo.verify.report.record import Comparison, Report
from hlo.verify.signature import Signature
from model.errors import InputError


@dataclass(eq=False)
class Group:
    """Stages with the same operations, attributes, constants and wiring. One is run for all."""

    stages: list[Stage]
    numbered: Numbered


def group_stages(binding: Binding) -> list[Group]:
    fingerprints = Fingerprints()
    groups: dict[Hashable, Group] = {}
    for stage in filter(binding.is_runnable, binding.stages):
        numbers = fingerprints.of(stage.nodes(), StageRun(binding, binding.signature, stage).meanings())
        results = tuple((numbers[each], relative(binding.result_port(each), stage.layer)) for each in stage.results)
        key = stage.name, stage.stream and stage.stream.type, numbers[stage.output], results
        groups.setdefault(key, Group([], Numbered(stage, numbers))).stages.append(stage)
    return list(groups.values())


def check(graph: Graph, report: Report, start: int = 0) -> Binding:
    """Fills in the report. Raises MismatchError at a finding, and InputError if the module cannot be checked."""
    flow = trace_flow(graph)
    sizes = infer_sizes(flow)
    report.precision = sizes.precision.name
    report.signature = Signature(
        config=sizes.config, batch=sizes.batch, length=sizes.length, slots=sizes.slots, arguments=(), results=()
    )
    if flow.finding:
        raise MismatchError(flow.finding)

    binding, comparer = bind(flow, sizes), Comparer(graph.module.parsed.context)
    if not binding.signature.find("positions", "start") and start <= sizes.slots - sizes.length:
        binding.signature = replace(binding.signature, start=start)
    groups = group_stages(binding)
    binding.signature = replace(binding.signature, config=measure_constants(binding, [each.stages for each in groups]))
    binding.signature, outcomes = _choose_conventions(binding, groups, comparer)
    report.signature, report.is_bound, report.assumed = binding.signature, True, list_assumptions(binding.signature)

    for group in sorted(groups, key=lambda group: group.stages[0].name):  # So that a kind's probes are made once.
        if group not in outcomes:
            outcomes[group] = comparer.compare(StageRun(binding, binding.signature, group.stages[0]))
    for group in groups:
        layers = [stage.layer for stage in group.stages if stage.layer is not None]
        report.comparisons.append(Comparison(group.stages[0].name, layers, *outcomes[group][:2]))
    if finding := _first_finding(binding, outcomes, comparer):
        raise MismatchError(finding)
    if binding.unknown:
        raise InputError(next(iter(binding.unknown.values())))

    report.lowered = flax_model.lower(binding.signature)
    report.round_trip = _round_trip(report.lowered, binding, comparer)
    return binding


def _choose_conventions(
    binding: Binding, groups: list[Group], comparer: Comparer
) -> tuple[Signature, dict[Group, Outcome]]:
    """The first under which the usual stage of each kind agrees, or else the one that comes closest."""
    candidates = list(candidate_conventions(binding))
    by_kind = defaultdict(list)
    for group in groups:
        by_kind[group.stages[0].name].append(group)
    # Half of the layers may be faulty, so a tie leaves several groups as the usual one.
    usual = [
        [group for group in alike if len(group.stages) == max(len(each.stages) for each in alike)][:3]
        for kind, alike in by_kind.items()
        if "attention" in kind or ("head" in kind and binding.signature.find("logit_position"))
    ]
    tried = []
    for signature in candidates:
        outcomes = {
            group: comparer.compare(StageRun(binding, signature, group.stages[0])) for alike in usual for group in alike
        }
        best = [min(outcomes[group].error / outcomes[group].tolerance for group in alike) for alike in usual]
        if all(excess <= 1 for excess in best):
            return signature, outcomes
        # Beyond this an error says only that the results are unrelated, and the likelier conventions are kept.
        tried.append(
            (
                sum(min(excess, 0.1 / outcomes[alike[0]].tolerance) for excess, alike in zip(best, usual, strict=True)),
                signature,
                outcomes,
            )
        )
    return min(tried, key=lambda each: each[0])[1:]


def _first_finding(binding: Binding, outcomes: dict[Group, Outcome], comparer: Comparer) -> Finding | None:
    failing = {group.stages[0]: group for group, outcome in outcomes.items() if not outcome.agrees}
    for stage in binding.stages:
        for block in stage.blocks:
            if block in binding.findings:
                return binding.findings[block]
        if group := failing.get(stage):
            siblings = [each for each in outcomes if outcomes[each].agrees and each.stages[0].name == stage.name]
            sibling = max(siblings, key=lambda each: len(each.stages)).numbered if siblings else None
            return locate(
                comparer, StageRun(binding, binding.signature, stage), outcomes[group], group.numbered, sibling
            )
    return None


def _round_trip(text: str, original: Binding, comparer: Comparer) -> float:
    """The printed module is parsed, cut and compared like any other, with the dump's roles for its arguments."""
    graph, signature = plain_graph(parse_module(text, original.flow.graph.module.parsed.context)), original.signature
    flow = trace_flow(graph)
    binding = bind(flow, replace(infer_sizes(flow), precision=original.sizes.precision))
    types = [[port.type for port in (*each.arguments, *each.results)] for each in (binding.signature, signature)]
    if types[0] != types[1] or binding.sizes != original.sizes or binding.findings or binding.unknown:
        raise InputError("the round trip failed: the lowered Flax model does not have the module's signature")
    binding.signature = signature
    runs = [StageRun(binding, signature, group.stages[0]) for group in group_stages(binding)]
    outcomes = [comparer.compare(run) for run in runs if not comparer.is_identical(run)]
    if not all(outcome.agrees for outcome in outcomes):
        raise InputError(
            "the round trip failed: the lowered Flax model computes something else once printed and parsed"
        )
    return max((outcome.error for outcome in outcomes), default=0.0)
