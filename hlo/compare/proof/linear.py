"""Sums, products and moves of residues. They are computed in float64, on whole numbers too small to round."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from hlo.compare.proof.piece import compact
from hlo.compare.proof.residue import Residue
from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes
from hlo.ir.graph import Graph, Node
from hlo.ir.module import Module
from hlo.ir.slice import Slice
from hlo.ir.tensors import TensorType

MOST_TERMS = 1 << 21  # Of a sum of 32-bit numbers that float64 holds exactly.
_HALF = 1 << 16
_FLOAT = np.dtype(np.float64)


def viewed(node: Node, x: Residue) -> Residue:
    """The result of a reshape, a transpose, a slice or a broadcast."""
    array, shape = np.broadcast_to(x.array, node.operands[0].shape), node.result.shape
    if node.name == "transpose":
        array = array.transpose(node.numbers("permutation"))
    elif node.name == "slice":
        steps = zip(node.numbers("start_indices"), node.numbers("limit_indices"), node.numbers("strides"), strict=True)
        array = np.asarray(array[tuple(slice(*each) for each in steps)])
    elif node.name == "broadcast_in_dim":
        axes = node.numbers("broadcast_dimensions")
        array = np.expand_dims(array.transpose(np.argsort(axes)), [x for x in range(len(shape)) if x not in axes])
    else:
        array = array.reshape(shape)
    return Residue(compact(array), x.prime)


def joined(node: Node, parts: Sequence[Residue]) -> Residue:
    arrays = [np.broadcast_to(x.array, each.shape) for x, each in zip(parts, node.operands, strict=True)]
    return Residue(np.concatenate(arrays, node.number("dimension")), parts[0].prime)


def run_linear(
    node: Node, operands: Mapping[int, Residue], indices: Mapping[int, np.ndarray], module: Module
) -> Residue:
    """The operation on residues, and on known indices. Both are by position. A region that combines adds instead."""
    field = next(iter(operands.values()))
    arrays = {at: each.array for at, each in operands.items()} | dict(indices)
    return field.new(_Floated(node, indices.keys(), module)([arrays[at] for at in sorted(arrays)]))


def run_product(node: Node, left: Residue, right: Residue, module: Module) -> Residue:
    """A product or a convolution."""
    if node.name == "convolution":
        return _by_halves(_Floated(node, (), module), left, right)
    matrices = []
    for x, operand, axes in zip((left, right), node.operands, dot_axes(node), strict=True):
        groups = axes.batch, axes.free, axes.contracted
        ordered = np.broadcast_to(x.array, operand.shape).transpose([axis for group in groups for axis in group])
        matrices.append(ordered.reshape([math.prod(operand.shape[axis] for axis in group) for group in groups]))
    product = matrix_product(Residue(matrices[0], left.prime), Residue(matrices[1].swapaxes(1, 2), left.prime))
    return Residue(product.array.reshape(node.result.shape), left.prime)


def matrix_product(left: Residue, right: Residue) -> Residue:
    return _by_halves(lambda both: np.matmul(*both), left, right)


def _by_halves(run: Callable[[Sequence[np.ndarray]], np.ndarray], left: Residue, right: Residue) -> Residue:
    """A bilinear function, from its results for the high and the low halves of its operands."""
    halves = [[x.astype(_FLOAT) for x in (each.array // _HALF, each.array & (_HALF - 1))] for each in (left, right)]
    high, first, second, low = (left.new(run([a, b])) for a in halves[0] for b in halves[1])
    return (high * _HALF + first + second) * _HALF + low


class _Floated:
    """One operation, compiled with float64 in place of the type of everything but its indices."""

    def __init__(self, node: Node, indices: Collection[int], module: Module) -> None:
        builder = Builder(module)
        self._types = [
            each.type if at in indices else each.type._replace(dtype=_FLOAT) for at, each in enumerate(node.operands)
        ]
        operands = list(map(builder.argument, self._types))
        regions = [_combining(module, adds=bool(each.nodes)) for each in node.regions]
        self._slice = Slice(operands, builder.copy(node, operands, [node.result.type._replace(dtype=_FLOAT)], regions))

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        whole = [np.broadcast_to(x, type.shape).astype(type.dtype) for x, type in zip(arrays, self._types, strict=True)]
        return self._slice(whole)[0]


def _combining(module: Module, *, adds: bool) -> Graph:
    """The region of a sum, or that of a scatter which overwrites."""
    builder = Builder(module)
    old, new = (builder.argument(TensorType((), _FLOAT)) for _ in range(2))
    return builder.finish([builder.op("add", [old, new], old) if adds else new])
