"""Reads a module's norms and activations off its raised graph, in which each is one node however it was written."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compile.kernel import Kernel
from hlo.compile.raising.activations import find_activations
from hlo.compile.raising.norms import raise_norms
from hlo.ir.algebra.ranges import Range
from hlo.ir.analyses.ranges import Ranges
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, Value, ancestors
from hlo.ir.passes.pipeline import canonicalise
from hlo.ir.views import scalar_of
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.stages import Stage, arguments_of
from hlo.verify.runner import extract
from hloserve.model.spec import GateActivation

_LARGEST_EPSILON = 0.1


class Norm(NamedTuple):
    epsilon: float | None
    offset: float = 0.0  # What is added to its weight.


def read_norm(binding: Binding, stage: Stage) -> Norm:
    """The norm before a stage's first product."""
    graph, scope = _canonical(binding, stage.stream, binding.flow.activation_operand(stage.blocks[0].first))
    graph = raise_norms(graph, scope)
    kernels = {node.result: kernel for node in graph.nodes if (kernel := Kernel.of(node))}
    if not kernels:
        # A norm with a fault in it is not raised. Its epsilon must still be right, or that would be blamed.
        added = (scalar_of(operand) for node in graph.nodes if node.name == "add" for operand in node.operands)
        return Norm(next((each for each in added if each and 0 < each < _LARGEST_EPSILON), None))
    result, kernel = next(iter(kernels.items()))
    # With a weight of 0, only a norm that adds 1 to it gives anything.
    ranges = Ranges({graph.arguments[index]: Range.at(0) for index in scope.resident}, are_reals=True)
    ranges[result] = ranges[kernel.gain] if kernel.gain else Range.at(1)
    return Norm(kernel.epsilon, float(bool(scope.resident) and ranges[graph.results[0]].low > 0.5))


def read_activation(binding: Binding, block: Block) -> GateActivation:
    """Of a dense feed-forward block. An exact GELU is compared with the approximate one, since no family has it."""
    inputs = [node.result for role in ("w_gate", "w_up") for node in block[role].nodes]
    editor = Editor(*_canonical(binding, inputs, binding.flow.activation_operand(block["w_down"].node)))
    return "gelu_tanh" if any(each.name in ("gelu", "gelu_tanh") for _, each in find_activations(editor)) else "silu"


def _canonical(binding: Binding, inputs: Sequence[Value], output: Value) -> tuple[Graph, Scope]:
    """The operations between these values, with each scalar argument as the constant that it holds."""
    arguments = [each for each in arguments_of(ancestors([output], inputs)) if each not in inputs]
    scalars, weights = {}, set()
    for index, argument in enumerate(arguments, len(inputs)):
        port, own = binding.port(argument), binding.weights.get(argument.index)
        if port.is_weight:
            weights.add(index)
        elif port.value is not None:
            scalars[index] = own.read() if own else np.full(argument.shape, port.value)
    graph = canonicalise(extract(binding.flow.graph, [*inputs, *arguments], [output]), scalars, widens=True)
    return graph, Scope(frozenset(weights), np.dtype(jnp.bfloat16) if binding.is_widened else None)
