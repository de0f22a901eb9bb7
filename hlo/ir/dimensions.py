"""The dimension numbers of operations, in StableHLO's spelling or MHLO's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import mhlo, stablehlo

from hlo.ir.graph import Node


class DotAxes(NamedTuple):
    """The axes of one operand of a product. The result has the batch axes, the left's free ones, and the right's."""

    batch: list[int]
    contracted: list[int]
    free: list[int]


def dot_axes(node: Node) -> tuple[DotAxes, DotAxes]:
    ranks = [len(operand.shape) for operand in node.operands]
    pairs: list[tuple[list[int], list[int]]] = [([], [ranks[0] - 1]), ([], [0])]
    if node.name == "dot_general":
        numbers = _read("DotDimensionNumbers", node.attributes["dot_dimension_numbers"])
        pairs = [
            (numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
            (numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
        ]
    left, right = (
        DotAxes(batch, contracted, [axis for axis in range(rank) if axis not in (*batch, *contracted)])
        for (batch, contracted), rank in zip(pairs, ranks, strict=True)
    )
    return left, right


def convolution_axes(node: Node) -> tuple[list[int], list[int], list[int]]:
    """The axes of its input, its weights and its result, each in the order: batch or outputs, space, channels."""
    n = _read("ConvDimensionNumbers", node.attributes["dimension_numbers"])
    return (
        [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension],
        [n.kernel_output_feature_dimension, *n.kernel_spatial_dimensions, n.kernel_input_feature_dimension],
        [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension],
    )


def terms_per_sum(name: str, attributes: Mapping[str, ir.Attribute], left: Sequence[int], right: Sequence[int]) -> int:
    """How many multiplications make one element of a product or a convolution, given its operands' shapes."""
    if name == "dot":
        return left[-1]
    if name == "dot_general":
        axes = _read("DotDimensionNumbers", attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
        return math.prod(left[axis] for axis in axes)
    features = _read("ConvDimensionNumbers", attributes["dimension_numbers"]).kernel_output_feature_dimension
    return math.prod(right) // max(1, right[features])


def fan_in(node: Node) -> int:
    """How many terms are summed for one element of a product's result."""
    return terms_per_sum(node.name, node.attributes, node.operands[0].shape, node.operands[1].shape)


def index_limits(node: Node, operand: int) -> list[int]:
    """For each axis that this operand indexes, how many starts are in range. Empty if it is no index."""
    shape = node.operands[0].shape
    if node.name == "gather" and operand == 1:
        axes = gather_numbers(node).start_index_map
        return [shape[axis] - node.numbers("slice_sizes")[axis] + 1 for axis in axes]
    if node.name == "scatter" and operand == len(node.results):
        return [shape[axis] - scatter_window(node)[axis] + 1 for axis in scattered_axes(node)]
    if node.name == "torch_index_select" and operand == 1:
        return [shape[node.number("dim")]]
    if node.name == "dynamic_slice" and operand > 0:
        return [shape[operand - 1] - node.result.shape[operand - 1] + 1]
    if node.name == "dynamic_update_slice" and operand > 1:
        return [shape[operand - 2] - node.operands[1].shape[operand - 2] + 1]
    return []


def gather_numbers(node: Node) -> Any:
    return _read("GatherDimensionNumbers", node.attributes["dimension_numbers"])


def gathered_axes(node: Node) -> dict[int, int]:
    """For each axis of a lookup's result that is a whole axis of its table, that axis."""
    if node.name not in ("gather", "dynamic_slice"):
        return {}
    table, sizes = node.operands[0].shape, node.numbers("slice_sizes")
    pairs = [(axis, axis) for axis in range(len(table))]
    if node.name == "gather":
        numbers = gather_numbers(node)
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        pairs = list(zip(numbers.offset_dims, (x for x in range(len(table)) if x not in dropped), strict=True))
    return {own: axis for own, axis in pairs if sizes[axis] == table[axis] > 1}


def scattered_axes(node: Node) -> list[int]:
    """The axis that each component of a scatter's index vectors indexes."""
    return list(scatter_numbers(node).scattered_dims_to_operand_dims)


def scatter_window(node: Node) -> list[int]:
    """The size, along each of its result's axes, of one window that a scatter writes."""
    numbers, updates = scatter_numbers(node), node.operands[len(node.results) + 1]
    dropped, sizes = (*numbers.inserted_window_dims, *numbers.input_batching_dims), iter(numbers.update_window_dims)
    return [1 if axis in dropped else updates.shape[next(sizes)] for axis in range(len(node.result.shape))]


def scatter_index_axes(node: Node) -> dict[int, int]:
    """For each axis of a scatter's indices but that of the vectors, the axis of its updates."""
    numbers, (indices, updates) = scatter_numbers(node), node.operands[len(node.results) :][:2]
    own = [axis for axis in range(len(indices.shape)) if axis != numbers.index_vector_dim]
    return dict(zip(own, (x for x in range(len(updates.shape)) if x not in numbers.update_window_dims), strict=True))


def scatter_update_axes(node: Node) -> dict[int, int]:
    """For each axis of a scatter's result that a window or a batch runs along, the axis of its updates."""
    numbers, of_indices = scatter_numbers(node), scatter_index_axes(node)
    dropped = (*numbers.inserted_window_dims, *numbers.input_batching_dims)
    kept = [axis for axis in range(len(node.result.shape)) if axis not in dropped]
    batching = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    return dict(zip(kept, numbers.update_window_dims, strict=True)) | {axis: of_indices[at] for axis, at in batching}


def scatter_component(node: Node, axis: int) -> tuple[int, int] | None:
    """If a scatter writes single indices of this axis: the axis of its index vectors, and the place in them."""
    numbers, axes = scatter_numbers(node), scattered_axes(node)
    if axis not in axes or len(node.results) != 1:
        return None
    component = axes.index(axis)
    is_single = index_limits(node, 1)[component] == node.result.shape[axis]
    return (numbers.index_vector_dim, component) if is_single else None


def scatter_numbers(node: Node) -> Any:
    return _read("ScatterDimensionNumbers", node.attributes["scatter_dimension_numbers"])


def _read(name: str, attribute: ir.Attribute) -> Any:
    return getattr(mhlo if str(attribute).startswith("#mhlo") else stablehlo, name)(attribute)
