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


class Bench:
    """Norms have neutral weights here, biases, caches and the stream are zero, and all rows have the last positions."""

    def __init__(self, binding: Binding, stage: Stage, dtype: DTypeLike | None = np.float64) -> None:
        self.binding, self.stage, self._dtype = binding, stage, dtype
        self.signature = replace(binding.signature, starts=binding.signature.starts[-1:])
        self.positions = probes.positions(self.signature, probes.Trial(0))[0]

    def run(self, outputs: Sequence[Value], injected: Injected | None = None) -> list[np.ndarray]:
        """`injected` replaces values of the graph, and is broadcast to their shapes."""
        given = dict.fromkeys(self.stage.stream, 0) | dict(injected or {})
        nodes = ancestors(outputs, given)
        used = {*outputs, *(operand for node in nodes for operand in node.operands)}
        given = {each: self._argument(each) for each in arguments_of(nodes) if each not in given} | given
        inputs = [each for each in given if each in used]
        runner = Runner(extract(self.binding.flow.graph, inputs, outputs), self._dtype)
        return runner([np.broadcast_to(given[each], each.shape) for each in inputs])

    def peak(self, output: Value, injected: Injected) -> float:
        return float(self.run([output], injected)[0].max())

    def input_of(self, product: Product, by: Product | None = None) -> Value:
        return self.binding.flow.fed_operand(product.node, by)

    def _argument(self, argument: Value) -> ArrayLike:
        port, own = self.binding.port(argument), self.binding.weights.get(argument.index)
        if str(port.role).endswith("norm"):
            return 1 - self.signature.config.norm_offset
        if port.is_weight or port.role in (*CACHE_ROLES, None):
            return int(port.part == "scales")
        return own.read() if own else probes.argument(self.signature, port, probes.Trial(0))


def results_of(product: Product, value: ArrayLike) -> dict[Value, ArrayLike]:
    return {node.result: value for node in product.nodes}


def softmax_input(block: Block) -> Value:
    """The scores as the softmax gets them: scaled, capped and masked."""
    path = block["scores"].path
    first = next((node for node in path if node.name in ("reduce", "exponential") and node.result.type.is_float), None)
    return first.operands[0] if first else path[0].result


def shortest(value: float, tolerance: float) -> float:
    """The decimal with the fewest digits within a relative tolerance."""
    rounded = (float(f"{value:.{digits}e}") for digits in range(17))
    return next((each for each in rounded if abs(each - value) <= tolerance * abs(value)), value)
