"""Evaluates the values that depend on positions alone, by themselves, at each position."""

from collections.abc import Sequence

import numpy as np

from hlo.ir.builder import Builder
from hlo.ir.graph import LOOKUPS, Graph, Node, Value, ancestors
from hlo.ir.passes.roundings import holds_whole_numbers
from hlo.ir.passes.widen import widen
from hlo.ir.slice import on_cpu
from hlo.ir.tensors import TensorType
from hlo.verify.assumed import assumed_value
from hlo.verify.compare.constants import as_meant
from hlo.verify.compare.guards import AFFINE
from hlo.verify.recognise.flow import PRODUCTS
from hlo.verify.recognise.origins import Origins
from hlo.verify.runner import Runner, extract
from hlo.verify.signature import ROPE_ROLES, Port

POSITION_ROLES = ("positions", "start")
_SAMPLES = 12  # Starts that settle a smooth function of the position.
_BUDGET = 1 << 25  # Elements that may be spent on starts whose positions others cover too.
_CALL = 1 << 13  # Elements that take as long as one more evaluation.


class Sweep:
    """Compiled terms, to be called with the first token's position.

    With `rows`, the one term is computed a block at a time: `rows` is the axis to divide, and the size of a block.
    """

    def __init__(self, origins: Origins, values: Sequence[Value], rows: tuple[int, int] | None = None) -> None:
        binding, self._signature, self._rows = origins.binding, origins.binding.signature, rows
        made_of = {each for value in values for each in binding.flow.side_inputs[value]}
        arguments = sorted(made_of, key=lambda each: each.index)
        graph = extract(binding.flow.graph, arguments, values)
        graph = widen(as_meant(graph, self._signature, is_widened=True)) if binding.is_widened else graph
        self._runner = Runner(_in_blocks(graph, *rows) if rows else graph)
        self._ports = [binding.port(each) for each in arguments]
        self._fixed = {
            port: on_cpu(assumed_value(self._signature, port)) for port in self._ports if not self._moves(port)
        }

    def __call__(self, start: int, index: int = 0) -> list[np.ndarray]:
        """`index` counts the tokens: it is the one whose logits are asked for, or else the first row of the block."""
        arrays = [
            self._fixed[x] if x in self._fixed else assumed_value(self._signature, x, start, index) for x in self._ports
        ]
        return self._runner([*arrays, *([np.array(index, np.int32)] if self._rows else [])])

    def _moves(self, port: Port) -> bool:
        is_rows = port.role in ("mask", *ROPE_ROLES) and self._signature.is_gathered(self._signature.rows(port))
        return is_rows or port.role in (*POSITION_ROLES, "logit_position")


def _in_blocks(graph: Graph, axis: int, size: int) -> Graph:
    """The graph with a last argument that picks a block of its result. XLA then computes only that block."""
    builder = Builder(graph.module)
    (whole,) = builder.splice(graph, [builder.argument(each) for each in graph.arguments])
    first, zero = builder.argument(TensorType((), np.dtype(np.int32))), builder.constant(np.zeros((), np.int32))
    starts, type = (
        [first if each == axis else zero for each in range(len(whole.shape))],
        whole.type.with_size(axis, size),
    )
    return builder.finish([builder.op("dynamic_slice", [whole, *starts], type, slice_sizes=type.shape)], graph.line)


def sample_starts(starts: range) -> list[int]:
    """A few of the starts, from the first to the last, spread over all orders of magnitude."""
    return [starts[index] for index in np.unique(np.geomspace(1, len(starts), _SAMPLES).round().astype(int) - 1)]


def starts_to_check(origins: Origins, values: Sequence[Value], starts: range) -> Sequence[int]:
    """The starts at which to evaluate these terms.

    A smooth function has nowhere to hide an exception, so samples settle it. Any other is evaluated at every position,
    and from every start if that is cheap, or if the start itself is tested.
    """
    moving = [node for node in ancestors(values) if origins.depends_on(node.result, *POSITION_ROLES)]
    if not (guards := [node for node in moving if not _is_smooth(origins, node)]):
        return sample_starts(starts) if moving else starts[-1:]
    signature, cost = origins.binding.signature, len(starts) * (_CALL + sum(each.type.size for each in values))
    if cost <= _BUDGET or any(node.result.type.size < signature.length for node in guards):
        return starts
    return [*starts[: -1 : signature.length], starts[-1]]


def _is_smooth(origins: Origins, node: Node) -> bool:
    type = node.result.type
    if node.name in LOOKUPS:  # The tables that are arguments hold what they are assumed to, or are checked whole.
        return origins.depends_on(node.operands[0], "mask", *ROPE_ROLES)
    if node.name == "convert" and node.operands[0].type.is_inexact:
        return type.is_inexact and type.dtype.itemsize > (2 if holds_whole_numbers(node.operands[0]) else 1)
    if node.name == "convert":  # Whole numbers are exact in 16 bits only up to some size.
        return (type.is_inexact and type.dtype.itemsize > 2) or origins.ranges.is_dead(node)
    if node.name == "select":
        return origins.ranges[node.operands[0]].is_point
    if node.name == "divide":
        return type.is_inexact and not origins.depends_on(node.operands[1], *POSITION_ROLES)
    is_rotation = node.name in ("cosine", "sine", "complex", "real", "imag") or type.dtype.kind == "c"
    return is_rotation or node.name in AFFINE | PRODUCTS or origins.ranges.is_dead(node)
