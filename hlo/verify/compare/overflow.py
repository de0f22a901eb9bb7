"""Finds norms and softmaxes that are right until their values grow, by running them in the module's own types."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hlo.compare.probes import uniform
from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.tensors import TensorType
from hlo.verify.finding import Finding
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.harness import Harness
from hlo.verify.recognise.stages import Stage

# Standard deviations. Trained models have outliers of thousands in their stream, and exp overflows float32 past 88.
_ACTIVATIONS, _SCORES = 1000.0, 150.0


class _Segment(NamedTuple):
    """A norm or a softmax: from where large values go in, to where they should have been normalised."""

    inputs: Sequence[Value]
    output: Value
    size: float  # The standard deviation of the values to inject.


def find_overflow(binding: Binding, stage: Stage) -> Finding | None:
    """Feeds large values to each softmax and each float16 norm of the stage, and reports the first that overflows."""
    harness = Harness(binding, stage, None)
    for sources, output, size in _segments(harness):
        nodes = [node for node in ancestors([output], [*sources, *stage.stream]) if node in binding.places]
        is_softmax = any(binding.places[node].part == "softmax" for node in nodes)
        if not is_softmax and not any(node.result.type.dtype == np.float16 for node in nodes):
            continue
        injected = dict.fromkeys(sources, partial(_drawn, size))
        if _has_overflowed(*harness.run([output], injected, one_row=True)):
            node = _first_infinite(harness, nodes, injected)
            cure = "subtract each row's maximum first" if is_softmax else "compute the norm in float32"
            reach = _SCORES if is_softmax else size
            message = f"this {node.name} overflows {node.result.type.dtype} on values of about {reach:g}; {cure}"
            return binding.places[node].finding(message, node.line)
    return None


def _drawn(size: float, shape: tuple[int, ...]) -> np.ndarray:
    return uniform("overflow", TensorType(shape, np.dtype(np.float32)), size)


def _segments(harness: Harness) -> Iterator[_Segment]:
    for block in harness.stage.blocks:
        yield from _segments_of(harness, block)


def _segments_of(harness: Harness, block: Block) -> Iterator[_Segment]:
    stage, layer = harness.stage, harness.signature.config.layers[block.layer or 0]

    def results(role: str) -> list[Value]:
        return [node.result for node in block[role].nodes]

    if stage.stream and block is stage.blocks[0] and (layer.norm_before or block.kind == "head"):
        yield _Segment(stage.stream, harness.binding.flow.activation_operand(block.first), _ACTIVATIONS)
    if block.kind == "attention":
        if layer.qk_norm:
            for role in ("wq", "wk"):
                yield _Segment(results(role), harness.input_of(block["scores"], block[role]), _ACTIVATIONS)
        weights = harness.input_of(block["mix"], block["scores"])
        yield _Segment(results("scores"), weights, _SCORES / layer.score_scale)
    if layer.norm_after and block.layer is not None and block is stage.blocks[-1]:
        yield _Segment(results("wo" if block.kind == "attention" else "w_down"), stage.output[0], _ACTIVATIONS)


def _has_overflowed(values: np.ndarray) -> bool:
    """Whether the values are not finite, or are all zero, as an infinite sum of squares leaves a norm's result."""
    return not (np.isfinite(values).all() and values.any())


def _first_infinite(harness: Harness, nodes: list[Node], injected: dict) -> Node:
    """The first node that gives NaN or positive infinity. Negative infinity is a mask's."""
    floats = [node for node in nodes if node.result.type.is_float]
    arrays = harness.run([node.result for node in floats], injected)
    return next((node for node, x in zip(floats, arrays, strict=True) if not (x < np.inf).all()), floats[-1])
