"""The host memory that running a function takes, and that tuning it does."""

from collections import Counter
from collections.abc import Iterable, Sequence

import jax
from jaxlib import xla_client

from hlo.ir.graph import Graph, Value
from hlo.ir.tensors import TensorType

# XLA computes these inside the operation that reads them.
_FUSED = frozenset({"broadcast_in_dim", "broadcast", "constant", "iota"})
_TRIALS = 4  # The comparison keeps the inputs and outputs of so many.
_PASSING_COPIES = 6  # It draws, spoils and masks one array at a time, in several wider copies.
_WEIGHT_COPIES = 2  # One for the original, and a packed one.
_FLOAT64_BYTES = 8  # Where rounding leaves a doubt, the comparison runs the original in float64.


def run_bytes(executable: xla_client.LoadedExecutable, inputs: Sequence[TensorType], device: jax.Device) -> int:
    """What one run adds. XLA copies an input that is not aligned. An accelerator sends back only the outputs."""
    sizes = executable.get_compiled_memory_stats()
    inside = sizes.temp_size_in_bytes + sum(each.nbytes for each in inputs)
    return sizes.output_size_in_bytes + (inside if device.platform == "cpu" else 0)


def tuning_bytes(graph: Graph, inputs: Sequence[TensorType], device: jax.Device) -> int:
    """An estimate, from above, of what tuning the graph adds. Its arguments are the `inputs` and its weights."""
    passed = [each.nbytes for each in inputs]
    weights = max(0, sum(_sizes(graph.arguments)) - sum(passed))
    compared = [*passed, *_sizes(graph.results)]
    copies = _TRIALS * sum(compared) + _PASSING_COPIES * max(compared, default=0) + _WEIGHT_COPIES * weights
    return copies + (_most_alive(graph) if device.platform == "cpu" else 0)


def _most_alive(graph: Graph) -> int:
    """The most bytes that the graph's values take at once, if its operations run in order and in float64."""
    uses = Counter([*graph.results, *(operand for node in graph.nodes for operand in node.operands)])
    alive = most = 0
    for node in graph.nodes:
        alive += sum(map(_widened_bytes, node.results))
        most = max(most, alive + max(map(_most_alive, node.regions), default=0))
        uses.subtract(node.operands)
        alive -= sum(_widened_bytes(each) for each in {*node.operands, *node.results} if not uses[each])
    return most


def _widened_bytes(value: Value) -> int:
    if not value.node or value.node.name in _FUSED or not value.type.is_static:
        return 0
    return value.type.size * _FLOAT64_BYTES if value.type.is_float else value.type.nbytes


def _sizes(values: Iterable[Value]) -> list[int]:
    return [each.type.nbytes for each in values if each.type.is_static]
