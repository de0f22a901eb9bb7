"""Makes a finding of a stage that differs: its layer, part and line, beside the lines of a layer that matches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from hlo.ir.graph import Node, Origin, Value, ancestors, walk
from hlo.verify.compare.reference import StagePair
from hlo.verify.compare.stages import Outcome, StageComparison
from hlo.verify.finding import Finding
from hlo.verify.recognise.blocks import Role
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.stages import Fingerprints, Stage

_GELU = frozenset({"tanh", "erf", "erfc", "custom_call"})
_MOST_LINES = 8  # That a finding lists for one stage.


class _Culprit(NamedTuple):
    """The operation to blame."""

    node: Node
    message: str = "the values first differ from the Flax model's at this {}"  # With a gap for the operation's name.


def blame(comparison: StageComparison, outcome: Outcome, sibling: Stage | None) -> Finding:
    """`sibling` is the same stage of a layer that agrees. The operations in which the two differ show what was edited.

    If there are several, or there is no sibling, the comparer's locator says where the stage first goes wrong.
    """
    pair, stage = comparison.pair, comparison.pair.stage
    changed, missing = _changes(pair, sibling) if sibling else ([], [])
    is_one_edit = len({node.origin.site for node in changed}) == 1
    if is_one_edit and not outcome.rounding:
        culprit, message = _Culprit(changed[0])
    else:
        culprit, message = _locate(comparison, outcome, changed)

    place = _place_of(pair, culprit)
    if culprit.name == "constant":  # Its line says nothing of where it is used.
        culprit = next(node for node in stage.nodes if culprit.result in node.operands)
    message = message.format(culprit.name)
    if cause := _likely_cause(pair, place):
        message += f"; {cause}"
    return replace(
        place.finding(message, culprit.line),
        error=outcome.error,
        tolerance=outcome.tolerance,
        differing_lines=_lines(stage, changed),
        sibling_lines=_lines(sibling, missing) if sibling else (),
        sibling=sibling.layer if sibling else None,
    )


def _locate(comparison: StageComparison, outcome: Outcome, changed: list[Node]) -> _Culprit:
    """What the comparer blames, or the nearest of the `changed` operations before that."""
    stage = comparison.pair.stage
    located, message = comparison.culprit(outcome)
    node = _node_at(stage, located.origin, located.operation)
    if message:
        return _Culprit(node, message)
    if changed:
        upstream = set(ancestors(node.results, stage.stream))
        return _Culprit(next((each for each in reversed(changed) if each in upstream), changed[0]))
    return _wrong_grouping(comparison.pair, node) or _Culprit(node)


def _node_at(stage: Stage, origin: Origin, operation: str) -> Node:
    """The stage's node for an operation of the comparer's own graph. One inside a region stands for its holder."""
    at_origin = [node for node in stage.nodes if any(inner.origin == origin for inner in walk(node))]
    fallback = at_origin[-1] if at_origin else stage.nodes[-1]
    return next((node for node in at_origin if node.name == operation), fallback)


def _place_of(pair: StagePair, culprit: Node) -> Place:
    """The culprit's own place. One that computes no activations has that of the first node that depends on it."""
    stage, places = pair.stage, pair.binding.places
    placed = (node for node in stage.nodes if node in places)
    return places[next(node for node in placed if culprit in ancestors(node.results, stage.stream))]


def _wrong_grouping(pair: StagePair, node: Node) -> _Culprit | None:
    """The repetition of KV heads before a product of attention, if that is where the values first differ.

    Its operands then hold the right values, so they must have them in the wrong order.
    """
    product = pair.binding.flow.products.get(node)
    if not product or product.kind not in ("scores", "mix"):
        return None
    kind, role = ("keys", Role("wk")) if product.kind == "scores" else ("values", Role("wv"))
    message = (
        f"the {kind} are right, but the heads meet other ones than they should, as by a wrong grouping of KV heads"
    )
    for earlier in ancestors(node.operands, pair.stage.stream):
        place = pair.binding.places.get(earlier)
        if place and place.part == "KV heads" and place.after == role:
            return _Culprit(earlier, message)
    return None


def _likely_cause(pair: StagePair, place: Place) -> str | None:
    """Names a common fault, if the failing part has the signs of one."""
    stage, places = pair.stage, pair.binding.places
    in_block = [node for node in stage.nodes if node in places and places[node].block is place.block]
    operations = {node.name for node in in_block if places[node].part == place.part}
    activation = pair.binding.signature.config.layers[place.block.layer or 0].activation
    if place.part == "feed-forward" and operations & _GELU and activation == "silu":
        return "the module uses tanh or erf, as GELU does, where the model has SiLU"
    if place.part == "norm" and "subtract" in operations:
        return "it subtracts, as LayerNorm does, where the model has RMSNorm"
    has_gained_streams = len(stage.output) > max(1, len(stage.stream))
    if has_gained_streams and stage.output[0].type.size == pair.flax_graph.results[0].type.size:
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
    return tuple(sorted({inner.line for node in nodes + users for inner in walk(node)}))[:_MOST_LINES]
