"""Finds the operation at which a failing stage first goes wrong."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.ir.graph import LAYOUT, Node, Value, ancestors, walk
from hlo.ir.slice import Slice
from hlo.verify.compare.stages import Comparer, Outcome, StageRun
from hlo.verify.finding import Finding
from hlo.verify.recognise.stages import Stage

_EXTREMES = 48
_MASKED = 6e4  # Masks write a number at least this large, of their own choosing.
_TELLING = {
    "tanh": "tanh",
    "erf": "erf",
    "erfc": "erf",
    "custom_call": "erf",
    "clamp": "a clamp",
    "reduce_precision": "a rounding",
}


class Numbered(NamedTuple):
    stage: Stage
    numbers: Mapping[Value, int]


def locate(comparer: Comparer, run: StageRun, outcome: Outcome, own: Numbered, sibling: Numbered | None) -> Finding:
    """A sibling that matches shows what was edited. The intermediate values show which edit matters, or stand in."""
    changed = _changes(own, sibling) if sibling else []
    suspects = changed if len(changed) == 1 else _suspects(comparer, run, outcome)
    culprit = suspects[0]
    if before := [node for node in changed if node in set(ancestors(culprit.results))]:
        culprit = before[-1]

    places = run.binding.places
    nodes = run.stage.nodes()
    user = next(node for node in nodes if node in places and culprit in ancestors(node.results, run.inputs))
    block, part, _ = places[user]
    if culprit.name == "constant":  # Its line says nothing of where it is used.
        culprit = next(node for node in nodes if culprit.results[0] in node.operands)

    related = [node for node in nodes if node in places and places[node][:2] == (block, part)]
    message = f"the values leave the Flax model's at this {culprit.name}"
    if hints := sorted({_TELLING[node.name] for node in related if node.name in _TELLING}):
        gelu = part == "feed-forward" and {"tanh", "erf"} & set(hints)
        message += f"; the module uses {' and '.join(hints)}" + (
            ", as GELU does, where a Llama has SiLU" if gelu else ""
        )
    elif part == "embedding" and culprit.name == "multiply":
        message += "; a Llama uses the rows of its embedding as they are, where Gemma scales them"
    elif part == "norm" and _adds_to_a_weight(run, culprit):
        message += "; it adds to the norm's weight, as Gemma does, where a Llama uses the weight as it is"
    elif part == "norm" and any(
        node.name == "subtract" and places[node].part == "norm" for node in suspects if node in places
    ):
        message += "; it subtracts, as LayerNorm does, where a Llama has RMSNorm"
    elif part == "scores" and culprit.name in ("add", "select"):
        message += "; the mask is not the causal one, as with a sliding window"
    return Finding(
        message=message,
        part=part,
        layer=block.layer,
        line=culprit.line,
        error=outcome.error,
        tolerance=outcome.tolerance,
        differing_lines=_with_users(own.stage, changed),
        sibling_lines=_with_users(sibling.stage, _changes(sibling, own)) if sibling else (),
        sibling=sibling.stage.layer if sibling else None,
    )


def _adds_to_a_weight(run: StageRun, node: Node) -> bool:
    leaves = run.binding.flow.leaves
    sums = [each.results[0] for each in ancestors(node.results, run.inputs) if each.name == "add"]
    return any(str(run.binding.port(leaf).role).endswith("norm") for each in sums for leaf in leaves.get(each, ()))


def _changes(own: Numbered, other: Numbered) -> list[Node]:
    """The operations that the other stage lacks although it has all their operands."""
    known = set(other.numbers.values())
    return [
        node
        for node in own.stage.nodes()
        if own.numbers[node.results[0]] not in known
        and all(own.numbers[each] in known or not each.node or each is own.stage.stream for each in node.operands)
    ]


def _with_users(stage: Stage, nodes: list[Node]) -> tuple[int, ...]:
    constants = {node.results[0] for node in nodes if node.name == "constant"}
    users = [node for node in stage.nodes() if constants.intersection(node.operands)]
    return tuple(sorted({inner.line for node in nodes + users for inner in walk(node)}))[:8]


def _suspects(comparer: Comparer, run: StageRun, outcome: Outcome) -> list[Node]:
    """The operations whose values, and all that follow from them, appear nowhere in the Flax model's run."""
    graph = comparer.graph(run.reference)
    nodes = [node for node in ancestors([run.outputs[outcome.output]], run.inputs) if node in run.binding.places]
    inputs = comparer.inputs(run.reference)
    flax = _summaries(graph.arguments, graph.nodes, run.flax_arrays(inputs, outcome.trial))
    own = _summaries(run.inputs, nodes, run.own_arrays(inputs, outcome.trial))
    closeness = min(outcome.tolerance / 3, outcome.error / 8)
    found = [
        value
        for value, summary in own.items()
        # The stream's largest rows hide what a block adds, so a likeness there clears nothing before it.
        if value.node
        and run.binding.places[value.node].part != "residual"
        and any(np.abs(summary - each).max() <= closeness for each in flax.values())
    ]
    cleared = set(ancestors(found, run.inputs))
    suspects = [node for node in nodes if node not in cleared]
    return [node for node in suspects if node.results[0] in own] or suspects or nodes[-1:]


def _summaries(inputs: Sequence[Value], nodes: Sequence[Node], arrays: list) -> dict[Value, np.ndarray]:
    computing = [node.results[0] for node in nodes if node.name not in LAYOUT | {"constant", "convert"}]
    values = [value for value in computing if jnp.issubdtype(value.type.dtype, jnp.inexact)]
    outputs = Slice(inputs, values)(arrays) if values else []
    return {value: _summary(output) for value, output in zip(values, outputs, strict=True)}


def _summary(array: np.ndarray) -> np.ndarray:
    """The same for any order of the elements: the typical magnitude, and the values at either end, as logarithms."""
    flat = np.ravel(array)
    flat = flat.astype(np.complex64).view(np.float32) if flat.dtype.kind == "c" else flat.astype(np.float32)
    flat = flat[(flat != 0) & (np.abs(flat) < _MASKED)]
    if not len(flat):
        return np.full(2 * _EXTREMES + 1, np.nan)
    flat.sort()
    picks = np.r_[:_EXTREMES, len(flat) - _EXTREMES : len(flat)].clip(0, len(flat) - 1)
    peak = max(-float(flat[0]), float(flat[-1]))
    return np.r_[flat[picks] / peak + np.log(peak), np.log(np.abs(flat) + 1e-9 * peak).mean(dtype=np.float64) / 8]
