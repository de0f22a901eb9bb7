"""Makes a finding of a stage that differs: its layer, part and line, beside the lines of a layer that matches."""

from collections.abc import Mapping
from dataclasses import replace

from hlo.ir.graph import Node, Value, ancestors, walk
from hlo.verify.compare.reference import StagePair
from hlo.verify.compare.stages import Outcome, StageComparison
from hlo.verify.finding import Finding
from hlo.verify.recognise.blocks import Role
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.stages import Fingerprints, Stage

_GELU = frozenset({"tanh", "erf", "erfc", "custom_call"})


def blame(comparison: StageComparison, outcome: Outcome, sibling: Stage | None) -> Finding:
    """`sibling` is the same stage of a layer that agrees. The operations in which the two differ show what was edited.

    If there are several, or there is no sibling, the comparer's locator says where the stage first goes wrong.
    """
    pair, stage = comparison.pair, comparison.pair.stage
    changed, missing = _changes(pair, sibling) if sibling else ([], [])
    message = ""
    if len({node.origin.site for node in changed}) == 1 and not outcome.rounding:
        culprit = changed[0]
    else:
        located, message = comparison.culprit(outcome)
        there = [node for node in stage.nodes if located.origin in (inner.origin for inner in walk(node))]
        culprit = next((node for node in there if node.name == located.operation), (there or stage.nodes)[-1])
        upstream = set(ancestors(culprit.results, stage.stream))
        if changed and not message:
            culprit = next((node for node in reversed(changed) if node in upstream), changed[0])
        elif not message and (regrouped := _regrouped(pair, culprit)):
            culprit, message = regrouped

    places = pair.binding.places
    user = next(node for node in stage.nodes if node in places and culprit in ancestors(node.results, stage.stream))
    if culprit.name == "constant":  # Its line says nothing of where it is used.
        culprit = next(node for node in stage.nodes if culprit.result in node.operands)
    message = (message or "the values first differ from the Flax model's at this {}").format(culprit.name)
    if cause := _likely_cause(pair, places[user]):
        message += f"; {cause}"
    return replace(
        places[user].finding(message, culprit.line),
        error=outcome.error,
        tolerance=outcome.tolerance,
        differing_lines=_lines(stage, changed),
        sibling_lines=_lines(sibling, missing) if sibling else (),
        sibling=sibling.layer if sibling else None,
    )


def _regrouped(pair: StagePair, culprit: Node) -> tuple[Node, str] | None:
    """Attention that goes wrong on operands which hold the right values has them in the wrong order."""
    product, places = pair.binding.flow.products.get(culprit), pair.binding.places
    if not product or product.kind not in ("scores", "mix"):
        return None
    kind, role = ("keys", Role("wk")) if product.kind == "scores" else ("values", Role("wv"))
    earlier = (node for node in ancestors(culprit.operands, pair.stage.stream) if node in places)
    repeat = next((node for node in earlier if places[node][1:] == ("KV heads", role)), None)
    message = (
        f"the {kind} are right, but the heads meet other ones than they should, as by a wrong grouping of KV heads"
    )
    return (repeat, message) if repeat else None


def _likely_cause(pair: StagePair, place: Place) -> str | None:
    """Names a common fault, if the failing part has the signs of one."""
    (block, part, _), stage, places = place, pair.stage, pair.binding.places
    nodes = [node for node in stage.nodes if node in places and places[node].block is block]
    names = {node.name for node in nodes if places[node].part == part}
    activation = pair.binding.signature.config.layers[block.layer or 0].activation
    if part == "feed-forward" and names & _GELU and activation == "silu":
        return "the module uses tanh or erf, as GELU does, where the model has SiLU"
    if part == "norm" and "subtract" in names:
        return "it subtracts, as LayerNorm does, where the model has RMSNorm"
    has_gained_values = len(stage.output) > max(1, len(stage.stream))
    if has_gained_values and stage.output[0].type.size == pair.flax_graph.results[0].type.size:
        return "the devices end with different streams, so a sum over them is missing"
    return None


def _changes(pair: StagePair, sibling: Stage) -> tuple[list[Node], list[Node]]:
    """For each of the two stages, the operations that the other lacks although it has all their operands."""
    fingerprints = Fingerprints()
    ours, theirs = (fingerprints.of(each.nodes, pair.binding.meanings(each)) for each in (pair.stage, sibling))

    def lacking(stage: Stage, numbers: Mapping[Value, int], known: set[int]) -> list[Node]:
        inputs = {*stage.stream, *stage.arguments}
        new = (node for node in stage.nodes if numbers[node.result] not in known)
        return [node for node in new if all(numbers[each] in known or each in inputs for each in node.operands)]

    return lacking(pair.stage, ours, set(theirs.values())), lacking(sibling, theirs, set(ours.values()))


def _lines(stage: Stage, nodes: list[Node]) -> tuple[int, ...]:
    """The first few lines of these nodes, and of the operations that use the constants among them."""
    constants = {node.result for node in nodes if node.name == "constant"}
    users = [node for node in stage.nodes if constants.intersection(node.operands)]
    return tuple(sorted({inner.line for node in nodes + users for inner in walk(node)}))[:8]
