"""Finds norms and softmaxes that are right until their values grow, by running them in the module's own types."""

from collections.abc import Iterator, Sequence

import numpy as np

from hlo.diff.probes import uniform
from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.tensors import TensorType
from hlo.verify.finding import Finding
from hlo.verify.recognise.bench import Bench
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.stages import Stage

# Standard deviations. Trained models have outliers of thousands in their stream, and exp overflows float32 past 88.
_ACTIVATIONS, _SCORES = 1000.0, 150.0


def find_overflow(binding: Binding, stage: Stage) -> Finding | None:
    bench = Bench(binding, stage, None)
    for block, sources, output, size in _segments(bench):
        nodes = [node for node in ancestors([output], [*sources, *stage.stream]) if node in binding.places]
        is_softmax = any(binding.places[node].part == "softmax" for node in nodes)
        if not is_softmax and not any(node.result.type.dtype == np.float16 for node in nodes):
            continue
        injected = {each: uniform("overflow", TensorType(each.shape, np.dtype(np.float32)), size) for each in sources}
        if _is_lost(*bench.run([output], injected)):
            node = _first_infinite(bench, nodes, injected)
            cure = "subtract each row's maximum first" if is_softmax else "compute the norm in float32"
            reach = _SCORES if is_softmax else size
            message = f"this {node.name} overflows {node.result.type.dtype} on values of about {reach:g}; {cure}"
            return Finding(message=message, part=binding.places[node].part, layer=block.layer, line=node.line)
    return None


def _segments(bench: Bench) -> Iterator[tuple[Block, Sequence[Value], Value, float]]:
    """Each from where large values go in to where they should have been normalised, with their size."""
    stage, config = bench.stage, bench.signature.config
    for block in stage.blocks:
        layer = config.layers[block.layer or 0]

        def results(role: str, block: Block = block) -> list[Value]:
            return [node.result for node in block[role].nodes]

        if stage.stream and block is stage.blocks[0] and (layer.norm_before or block.kind == "head"):
            yield block, stage.stream, bench.binding.flow.fed_operand(block.first), _ACTIVATIONS
        if block.kind == "attention":
            for role in ("wq", "wk") if layer.qk_norm else ():
                yield block, results(role), bench.input_of(block["scores"], block[role]), _ACTIVATIONS
            yield block, results("scores"), bench.input_of(block["mix"], block["scores"]), _SCORES / layer.score_scale
        if layer.norm_after and block.layer is not None and block is stage.blocks[-1]:
            yield block, results("wo" if block.kind == "attention" else "w_down"), stage.output[0], _ACTIVATIONS


def _is_lost(values: np.ndarray) -> bool:
    """An infinite sum of squares makes a norm's result zero."""
    return not (np.isfinite(values).all() and values.any())


def _first_infinite(bench: Bench, nodes: list[Node], injected: dict) -> Node:
    """A mask's infinity is negative."""
    floats = [node for node in nodes if node.result.type.is_float]
    arrays = bench.run([node.result for node in floats], injected)
    return next((node for node, x in zip(floats, arrays, strict=True) if not (x < np.inf).all()), floats[-1])
