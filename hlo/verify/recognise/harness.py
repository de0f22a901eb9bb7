"""Runs a few operations of a stage on chosen values, to measure what they do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hlo.ir.graph import Value, ancestors
from hlo.verify import probes
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.flow import Product
from hlo.verify.recognise.stages import Stage, arguments_of
from hlo.verify.runner import Runner, extract
from hlo.verify.signature import CACHE_ROLES

Injected = Mapping[Value, ArrayLike]


class Harness:
    """Runs any part of one stage, with chosen values injected into it.

    Unless they are injected, norms have neutral weights, while biases, caches and the residual stream are zero. Every
    sequence has the last positions that the module allows.
    """

    def __init__(self, binding: Binding, stage: Stage, dtype: DTypeLike | None = np.float64) -> None:
        self.binding, self.stage, self._dtype = binding, stage, dtype
        self.signature = replace(binding.signature, starts=binding.signature.starts[-1:])
        self.positions = probes.positions(self.signature, probes.Trial(0))[0]

    def run(self, outputs: Sequence[Value], injected: Injected | None = None) -> list[np.ndarray]:
        """Computes `outputs`. Each injected value replaces one of the graph's, and is broadcast to its shape."""
        given = dict.fromkeys(self.stage.stream, 0) | dict(injected or {})
        nodes = ancestors(outputs, given)
        used = {*outputs, *(operand for node in nodes for operand in node.operands)}
        given = {each: self._argument(each) for each in arguments_of(nodes) if each not in given} | given
        inputs = [each for each in given if each in used]
        runner = Runner(extract(self.binding.flow.graph, inputs, outputs), self._dtype)
        return runner([np.broadcast_to(given[each], each.shape) for each in inputs])

    def peak(self, output: Value, injected: Injected) -> float:
        """The largest element of one output."""
        return float(self.run([output], injected)[0].max())

    def input_of(self, product: Product, by: Product | None = None) -> Value:
        """The activations that a product takes. Where it takes two, `by` picks those that come from that product."""
        return self.binding.flow.activation_operand(product.node, by)

    def _argument(self, argument: Value) -> ArrayLike:
        """The value of an argument that is not injected."""
        port, own = self.binding.port(argument), self.binding.weights.get(argument.index)
        if str(port.role).endswith("norm"):
            return 1 - self.signature.config.norm_offset
        if port.is_weight or port.role in (*CACHE_ROLES, None):
            return 1 if port.part == "scales" else 0
        return own.read() if own else probes.argument(self.signature, port, probes.Trial(0))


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
