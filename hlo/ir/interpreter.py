"""Runs a graph one operation at a time, so that every value can be seen and few are held at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from hlo.ir.graph import Graph, Node, Value, ancestors
from hlo.ir.passes.unroll import chosen_branch
from hlo.ir.slice import Array, Slice, check_memory, on_cpu
from hlo.ir.tensors import OPAQUE
from hloserve.model.errors import InputError

MAX_LOOP_STEPS = 200_000  # Operations that the loops of one run may take in all.

# Sees a node with its operands and its results, and may give other results.
Observer = Callable[[Node, Sequence[jax.Array], Sequence[jax.Array]], Sequence[Array] | None]


class Interpreter:
    """Runs each node as a compiled slice of its own, and shows it to `observe`.

    Loops and branches are followed here, not in XLA, so that one that never ends can be stopped.
    """

    def __init__(self, observe: Observer | None = None, max_loop_steps: int | None = None) -> None:
        self._observe, self._max_loop_steps = observe, max_loop_steps or MAX_LOOP_STEPS
        self.loop_steps = 0  # Of the latest run.
        self._slices: dict[Hashable, Slice] = {}

    def observing(self, observe: Observer | None) -> "Interpreter":
        """One with another observer, which shares what this one compiles."""
        other = Interpreter(observe, self._max_loop_steps)
        other._slices = self._slices
        return other

    def run(self, outputs: Sequence[Value], load: Callable[[Value], Array]) -> list[np.ndarray]:
        """Computes `outputs`. An argument is loaded when it is first needed, and dropped after its last use."""
        self.loop_steps = 0
        return list(map(np.asarray, self._run(schedule(outputs), outputs, load)))

    def _run(self, nodes: list[Node], outputs: Sequence[Value], load: Callable[[Value], Array]) -> list[jax.Array]:
        steps = [(node, _inputs(node)) for node in nodes if not _is_deferred(node)]
        uses = Counter([*outputs, *(value for _, inputs in steps for value in inputs)])
        arrays: dict[Value, jax.Array] = {}

        def take(value: Value) -> jax.Array:
            if value not in arrays:
                check_memory(value.type.nbytes)
                arrays[value] = on_cpu(load(value))
            uses[value] -= 1
            return arrays[value] if uses[value] else arrays.pop(value)

        for node, inputs in steps:
            results = self._step(node, inputs, list(map(take, inputs)))
            arrays.update((value, array) for value, array in zip(node.results, results, strict=True) if uses[value])
            del results
        return list(map(take, outputs))

    def _step(self, node: Node, inputs: list[Value], operands: list[jax.Array]) -> Sequence[jax.Array]:
        is_direct = inputs == node.operands
        if node.name == "while" and is_direct:
            results = self._loop(node, operands)
        elif node.name in ("case", "if") and is_direct:
            results = self._region(chosen_branch(node, np.asarray(operands[0])), operands[1:])
        else:
            distinct = dict(zip(inputs, operands, strict=True))
            key = (node.form, tuple((each.ir_type, inputs.index(each)) for each in inputs)) if is_direct else node
            if key not in self._slices:
                self._slices[key] = Slice(list(distinct), node.results)
            results = self._slices[key].on_device(list(distinct.values()))
            results[0].block_until_ready()  # Or queued operations would hold all their operands.
        replaced = self._observe(node, operands, results) if self._observe else None
        return results if replaced is None else list(map(on_cpu, replaced))

    def _loop(self, node: Node, operands: list[jax.Array]) -> list[jax.Array]:
        condition, body = node.regions
        carried, captured = operands[: len(node.results)], operands[len(node.results) :]
        while np.asarray(self._region(condition, carried + captured)[0]):
            self.loop_steps += len(body.nodes) + len(condition.nodes) + 1
            if self.loop_steps > self._max_loop_steps:
                raise InputError(f"line {node.line}: the loop had not ended after {self._max_loop_steps:,} operations")
            carried = self._region(body, carried + captured)
        return carried

    def _region(self, region: Graph, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return self._run(region.nodes, region.results, lambda argument: operands[argument.index])


def depths(nodes: Sequence[Node]) -> dict[Node, int]:
    """The length of the longest path to each node."""
    found: dict[Node, int] = {}
    for node in nodes:
        found[node] = 1 + max((found.get(each.node, 0) for each in node.operands if each.node), default=0)
    return found


def schedule(outputs: Sequence[Value]) -> list[Node]:
    """The nodes that compute `outputs`, each as late as it can be. A weight is then prepared just before its use."""
    nodes = ancestors(outputs)
    depth = depths(nodes)
    time = {each.node: depth[each.node] for each in outputs if each.node}
    for node in reversed(nodes):
        for before in (each.node for each in node.operands if each.node):
            time[before] = min(time.get(before, time[node]), time[node] - 1)
    return sorted(nodes, key=time.__getitem__)


def _is_deferred(node: Node) -> bool:
    """Whether the node makes a tuple or a token. That is no array, so the node runs together with its user."""
    return not node.results or any(result.type is OPAQUE for result in node.results)


def _inputs(node: Node) -> list[Value]:
    """The arrays that a node's slice takes: its operands, or for a deferred operand that one's inputs."""
    inputs = []
    for operand in node.operands:
        is_shape = node.name == "rng" and operand.node and operand.node.name == "constant"  # XLA needs it compiled in.
        inputs += _inputs(operand.node) if operand.node and (_is_deferred(operand.node) or is_shape) else [operand]
    return inputs
