"""Finds the inputs of a function that are weights, for an exporter that passes them like any other."""

from collections.abc import Iterator, Mapping

from hlo.formats.program import Function
from hlo.ir.dimensions import dot_axes
from hlo.ir.graph import PRODUCTS, Value
from hlo.ir.patterns import behind
from hlo.ir.tensors import TensorType
from hlo.run.prepare import prepare
from hlo.run.tune.draft import resident_arguments
from hlo.run.tune.editor import Editor, Scope
from hlo.run.tune.footprint import LARGE
from hlo.run.tune.products import weight_side
from hlo.run.tune.views import VIEWING, varying_axes


def weight_inputs(function: Function, types: Mapping[str, TensorType], platform: str) -> set[str]:
    """The large inputs that are a product's weight or an embedding table."""
    lowered = function.lower(types)
    graph = prepare(lowered.module, lowered.sizes(types, platform)).graph
    arguments = resident_arguments(function, lowered.arguments, frozenset())
    inputs = {graph.arguments[index]: each for index, each in enumerate(arguments) if isinstance(each, str)}
    scope = Scope(frozenset(each.index for each in graph.arguments if each not in inputs))
    weights = (behind(each, VIEWING | {"convert"}) for each in _weights(Editor(graph, scope)))
    return {inputs[each] for each in weights if each in inputs and each.type.is_float and each.type.size >= LARGE}


def _weights(editor: Editor) -> Iterator[Value]:
    for node in editor.nodes(PRODUCTS | {"gather"}):
        if node.name in ("gather", "convolution"):
            yield node.operands[node.name == "convolution"]
        elif (side := weight_side(editor, node)) is not None:
            weight = node.operands[side]
            if varying_axes(weight, weight.shape).isdisjoint(dot_axes(node)[side].batch):
                yield weight
