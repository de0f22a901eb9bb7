"""Lookups and writes of residues at indices that are residues too.

Each is read element by element, so that it does not matter whether a window or a list of indices names the places.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from hlo.compare.proof.linear import matrix_product
from hlo.compare.proof.piece import compact
from hlo.compare.proof.residue import Residue
from hlo.ir.analyses.moves import carried_axes
from hlo.ir.dimensions import (
    gather_numbers,
    index_limits,
    scatter_index_axes,
    scatter_numbers,
    scatter_update_axes,
    scatter_window,
)
from hlo.ir.graph import Node

_MOST_BLENDED = 1 << 24  # Elements of a lookup's result, times the places that each may come from.


class _Places(NamedTuple):
    """Where in a table each element of a lookup's result, or of a write's update, lies."""

    firsts: np.ndarray  # Flat, with 0 for the coordinates that are not known.
    unknown: dict[int, Residue]  # Those coordinates, by the table's axis.


def look_up(node: Node, operands: Sequence[Residue], is_inside: Sequence[bool], *, blends: bool) -> Residue:
    """Each element is an unknown function of its coordinates and of all that they could pick.

    With `blends` it is a sum over those, each times whether it is picked, as a product with a one-hot matrix is.
    """
    table, shape = operands[0], node.operands[0].shape
    places = _places(node, operands, is_inside, node.result.shape)
    firsts, which = np.unique(places.firsts, return_inverse=True)
    steps = [np.arange(shape[axis]) * math.prod(shape[axis + 1 :]) for axis in places.unknown]
    offsets = reduce(np.add.outer, steps, np.zeros((), np.int64)).ravel()
    choices = Residue(np.broadcast_to(table.array, shape).ravel()[firsts[:, None] + offsets], table.prime)
    which, coordinates = which.reshape(places.firsts.shape), list(places.unknown.values())
    if not coordinates:
        return Residue(choices.array[which, 0], table.prime)
    if blends and len(coordinates) == 1 and node.result.type.size * len(offsets) <= _MOST_BLENDED:
        terms = _one_hot(coordinates[0], len(offsets)) * Residue(choices.array[which], table.prime)
        return table.new(np.broadcast_to(terms.array, (*node.result.shape, len(offsets))).sum(-1))
    summary = table.new((choices * table.random("choices", offsets.shape)).array.sum(-1)[which])
    return summary.hashed([shape[axis] for axis in places.unknown], *coordinates)


def overwrite(node: Node, operands: Sequence[Residue], is_inside: Sequence[bool]) -> Residue | None:
    """The old elements, plus each change times whether it lands there.

    None unless one axis has unknown coordinates, and those of a line differ by known amounts, so that none can collide.
    """
    old, shape, update = operands[0], node.result.shape, 2 if node.name == "scatter" else 1
    is_inside = [each or node.name == "scatter" for each in is_inside]  # Or it would drop the update, not move it.
    places = _places(node, operands, is_inside, node.operands[update].shape)
    if len(places.unknown) != 1:
        return None
    ((axis, coordinates),) = places.unknown.items()
    size, stride = shape[axis], math.prod(shape[axis + 1 :])
    # A line is all the elements along the unknown axis. Each update goes into a table, by its line and its coordinate.
    lines = places.firsts // (size * stride) * stride + places.firsts % stride
    distinct, columns = np.unique(coordinates.array, return_inverse=True)
    at = tuple(
        np.broadcast_to(x, node.operands[update].shape) for x in (lines, columns.reshape(coordinates.array.shape))
    )
    is_written, new = np.zeros((2, math.prod(shape) // size, len(distinct)), np.int64)
    is_written[at], new[at] = 1, operands[update].array
    # Two coordinates that differ by a known amount have residues less than `size` apart, and others only by chance.
    apart = old.new(distinct - distinct[is_written.argmax(axis=1), None] + size).array
    if is_written.sum() < at[0].size or (is_written * apart >= 2 * size).any():
        return None
    lands = _one_hot(old.new(distinct), size)
    kept = Residue(np.moveaxis(np.broadcast_to(old.array, shape), axis, -1), old.prime)
    covered, written = (
        old.new(matrix_product(old.new(x), lands).array.reshape(kept.array.shape)) for x in (is_written, new)
    )
    return Residue(np.moveaxis((kept * (1 - covered) + written).array, -1, axis), old.prime)


def scattered(node: Node, operands: Sequence[Residue]) -> tuple[list[np.ndarray], object]:
    """A scatter's operands with one row for each window, and all else that says what it does with them."""
    numbers, count = scatter_numbers(node), len(node.results)
    arrays = [np.broadcast_to(x.array, each.shape) for x, each in zip(operands, node.operands, strict=True)]
    if numbers.index_vector_dim < arrays[count].ndim:
        arrays[count] = np.moveaxis(arrays[count], numbers.index_vector_dim, -1)
    window = numbers.update_window_dims
    arrays[count + 1 :] = [np.moveaxis(each, window, range(-len(window), 0)) for each in arrays[count + 1 :]]
    return arrays, (node.result.shape, numbers.scattered_dims_to_operand_dims, scatter_window(node))


def _one_hot(coordinates: Residue, size: int) -> Residue:
    """Along a new last axis, whether the coordinate is each of the possible ones."""
    return Residue(coordinates.array[..., None], coordinates.prime).compare("EQ", coordinates.new(np.arange(size)))


def _places(node: Node, operands: Sequence[Residue], is_inside: Sequence[bool], shape: Sequence[int]) -> _Places:
    """A start counts as known if its residues are all in range, which those of an unknown are only by rare chance."""
    table, grid = node.operands[0].shape, np.indices(shape, sparse=True)
    coordinates = [np.zeros([1] * len(shape), np.int64) for _ in table]
    for axis, own in _followed_axes(node).items():
        coordinates[axis] = grid[own]
    unknown = {}
    for at, operand in enumerate(operands):
        for component, limit in enumerate(index_limits(node, at)):
            axis, array = _starts(node, at, component, operand.array, len(shape))
            start = Residue(array, operand.prime)
            if (array < limit).all() or limit == 1:
                coordinates[axis] = coordinates[axis] + array * (limit > 1)
            else:
                unknown[axis] = (start if is_inside[at] else start.clamp(0, limit - 1)) + start.new(coordinates[axis])
    known = (each * math.prod(table[axis + 1 :]) for axis, each in enumerate(coordinates) if axis not in unknown)
    return _Places(sum(known, np.zeros([1] * len(shape), np.int64)), dict(sorted(unknown.items())))


def _followed_axes(node: Node) -> dict[int, int]:
    """For each axis of the table that a window or a batch runs along, that axis of the result or of the update."""
    rank = len(node.operands[0].shape)
    if node.name == "torch_index_select":
        dim, gained = node.number("dim"), len(node.result.shape) - rank
        return {axis: axis + gained * (axis > dim) for axis in range(rank) if axis != dim}
    return scatter_update_axes(node) if node.name == "scatter" else carried_axes(node, 0, 0)


def _starts(node: Node, at: int, component: int, array: np.ndarray, rank: int) -> tuple[int, np.ndarray]:
    """The axis of the table that one component of an index is for, and its values, laid out as the result is."""
    if node.name.startswith("dynamic"):
        return at - (1 if node.name == "dynamic_slice" else 2), array
    array = np.broadcast_to(array, node.operands[at].shape)
    if node.name == "torch_index_select":
        axis = node.number("dim")
    else:
        numbers = gather_numbers(node) if node.name == "gather" else scatter_numbers(node)
        axis = (numbers.start_index_map if node.name == "gather" else numbers.scattered_dims_to_operand_dims)[component]
        array = array.take(component, numbers.index_vector_dim) if numbers.index_vector_dim < array.ndim else array
    moved = scatter_index_axes(node) if node.name == "scatter" else carried_axes(node, 1, 0)
    return axis, compact(np.expand_dims(array, [x for x in range(rank) if x not in moved.values()]))
