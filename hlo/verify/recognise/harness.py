"""Runs a few operations of a stage on chosen values, to measure what they do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hlo.compare.shrink import shrink
from hlo.ir.graph import Value, ancestors
from hlo.verify.assumed import assumed_value
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.flow import Product
from hlo.verify.recognise.stages import Stage, arguments_of
from hlo.verify.runner import Runner, extract
from hlo.verify.signature import CACHE_ROLES

Injected = Mapping[Value, Any]  # An array or a number, or a function that draws an array of a given shape.


class Harness:
    """Runs any part of one stage, with chosen values injected into it.

    Unless they are injected, norms have neutral weights, while biases, caches and the residual stream are zero. Every
    sequence has the last positions that the module allows.
    """

    def __init__(self, binding: Binding, stage: Stage, dtype: DTypeLike | None = np.float64) -> None:
        self.binding, self.stage, self._dtype = binding, stage, dtype
        self.signature = replace(binding.signature, starts=binding.signature.starts[-1:])
        self.positions = self.signature.starts[0] + np.arange(self.signature.length)

    def run(
        self, outputs: Sequence[Value], injected: Injected | None = None, *, one_row: bool = False
    ) -> list[np.ndarray]:
        """Computes `outputs`. Each injected value replaces one of the graph's, and is broadcast to its shape.

        With `one_row`, a single output may lack rows that would repeat.
        """
        given = dict.fromkeys(self.stage.stream, 0) | dict(injected or {})
        nodes = ancestors(outputs, given)
        used = {*outputs, *(operand for node in nodes for operand in node.operands)}
        given = {each: self._argument(each) for each in arguments_of(nodes) if each not in given} | given
        inputs = [each for each in given if each in used]
        graph = extract(self.binding.flow.graph, inputs, outputs)
        if one_row:  # Any axis can go that no given array has.
            fixed = [
                own
                for own, each in zip(graph.arguments, inputs, strict=True)
                if not callable(given[each]) and np.ndim(given[each])
            ]
            graph = shrink(replace(graph, results=graph.results * 2), lambda graph: False, fixed).graph
        pairs = zip(graph.arguments, map(given.__getitem__, inputs), strict=True)
        arrays = [value(own.shape) if callable(value) else np.broadcast_to(value, own.shape) for own, value in pairs]
        return Runner(graph, self._dtype)(arrays)[: len(outputs)]

    def peak(self, output: Value, injected: Injected) -> float:
        """The largest element of one output."""
        return float(self.run([output], injected, one_row=True)[0].max())

    def input_of(self, product: Product, by: Product | None = None) -> Value:
        """The activations that a product takes. Where it takes two, `by` picks those that come from that product."""
        return self.binding.flow.activation_operand(product.node, by)

    def _argument(self, argument: Value) -> ArrayLike:
        """The value of an argument that is not injected."""
        port, own = self.binding.port(argument), self.binding.weights.get(argument.index)
        if str(port.role).endswith("norm"):
            return 1 - self.signature.config.norm_offset
        if port.is_weight or port.role in (*CACHE_ROLES, "tokens", None):
            return 1 if port.part == "scales" else 0
        return own.read() if own else assumed_value(self.signature, port, self.signature.starts[0])


def results_of(product: Product, value: ArrayLike) -> dict[Value, ArrayLike]:
    """An injection that sets the product's result, on every device, to `value`."""
    return {node.result: value for node in product.nodes}


def softmax_input(block: Block) -> Value:
    """The scores as the softmax gets them: scaled, capped and masked."""
    path = block["scores"].path
    first = next((node for node in path if node.name in ("reduce", "exponential") and node.result.type.is_float), None)
    return first.operands[0] if first else path[0].result


def shortest_decimal(value: float, tolerance: float) -> float:
    """The decimal with the fewest digits within a relative tolerance."""
    rounded = (float(f"{value:.{digits}e}") for digits in range(17))
    return next((each for each in rounded if abs(each - value) <= tolerance * abs(value)), value)
