"""What each Core ML operation computes, by the definitions in coremltools.

`xp` is NumPy for values that are known while converting, such as sizes, and jax.numpy for the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.errors import InputError

Value = Any

# These only move values, so they may stay as narrow as they are stored.
MOVING = frozenset({"shape", "gather", "slice_by_index", "slice_update"})
_MAX_RANGE = 1 << 20


@dataclass(frozen=True)
class Layers:
    """A state kept apart along its first axis, so that the verifier sees each layer's cache by itself."""

    parts: tuple[jax.Array, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.parts), *self.parts[0].shape


def _known(value: Value) -> Any:
    """A value that must be known while converting, as Python numbers."""
    if isinstance(value, jax.Array):
        raise InputError("a size or an index depends on the values of an input, which is not supported")
    return np.asarray(value).tolist()


def _slices(shape: Sequence[int], begin: Value, end: Value, **options: Value) -> tuple[list[slice], list[bool]]:
    """The part along each axis, and whether the axis is then dropped."""
    defaults = {"stride": 1, "begin_mask": False, "end_mask": False, "squeeze_mask": False}
    columns = [_known(options.pop(key, [default] * len(shape))) for key, default in defaults.items()]
    if options:
        raise InputError(f"it has no argument {next(iter(options))}")
    slices = []
    for size, first, last, step, from_start, to_end, squeezed in zip(
        shape, _known(begin), _known(end), *columns, strict=True
    ):
        if squeezed:
            index = range(size)[0 if from_start else first]
            slices.append(slice(index, index + 1, 1))
        else:
            slices.append(slice(None if from_start else first, None if to_end else last, step))
    return slices, columns[-1]


def _slice_by_index(xp: Any, x: Value, **bounds: Value) -> Value:
    slices, squeezed = _slices(x.shape, **bounds)
    if isinstance(x, Layers):
        part = jnp.stack([each[tuple(slices[1:])] for each in x.parts[slices[0]]])
    else:
        part = x[tuple(slices)]
    return part.reshape([size for size, is_dropped in zip(part.shape, squeezed, strict=True) if not is_dropped])


def _slice_update(xp: Any, x: Value, update: Value, **bounds: Value) -> Value:
    slices, _ = _slices(x.shape, **bounds)
    ranges = [range(size)[each] for size, each in zip(x.shape, slices, strict=True)]
    if [len(each) for each in ranges if len(each) != 1] != [size for size in update.shape if size != 1]:
        raise InputError(f"the update is {list(update.shape)}, and its place is {list(map(len, ranges))}")
    update = update.reshape([len(each) for each in ranges])

    def written(whole: Value, new: Value, first_axis: int) -> jax.Array:
        if any(each.step != 1 for each in ranges):
            return jnp.asarray(whole).at[tuple(slices[first_axis:])].set(new.astype(whole.dtype))
        return jax.lax.dynamic_update_slice(
            whole, new.astype(whole.dtype), [each.start for each in ranges[first_axis:]]
        )

    if not isinstance(x, Layers):
        return written(x, update, 0)
    changed = {layer: written(x.parts[layer], update[index], 1) for index, layer in enumerate(ranges[0])}
    return Layers(tuple(changed.get(layer, part) for layer, part in enumerate(x.parts)))


def _gather(
    xp: Any, x: Value, indices: Value, axis: Value = 0, batch_dims: Value = 0, validate_indices: Value = 0
) -> Value:
    axis, batch_dims, indices = range(x.ndim)[_known(axis)], _known(batch_dims), indices.astype(np.int32)
    if batch_dims:
        return jax.vmap(partial(_gather, jnp, axis=axis - 1, batch_dims=batch_dims - 1))(x, indices)
    if xp is np:
        return np.take(x, indices, axis)
    return jnp.take(x, jnp.where(indices < 0, indices + x.shape[axis], indices), axis, mode="clip")


def _reshape(xp: Any, x: Value, shape: Value) -> Value:
    """A reshape, in which a size of 0 keeps the old size that is as far from the last axis."""
    sizes = _known(shape)
    kept = ((1,) * len(sizes) + x.shape)[x.ndim :]
    return x.reshape([size or own for size, own in zip(sizes, kept, strict=True)])


def _concat(xp: Any, values: list[Value], axis: Value, interleave: Value = False) -> Value:
    values = [xp.atleast_1d(each) for each in (values if isinstance(values, list) else [values])]
    axis = range(values[0].ndim)[_known(axis)]
    if not _known(interleave):
        return xp.concatenate(values, axis)
    shape = values[0].shape
    return xp.stack(values, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def _range(xp: Any, start: Value, end: Value, step: Value) -> Value:
    start, end, step = map(_known, (start, end, step))
    if not (end - start) / step <= _MAX_RANGE:
        raise InputError(f"it is longer than the limit of {_MAX_RANGE:,}")
    return np.arange(start, end, step)


def _matmul(xp: Any, x: Value, y: Value, transpose_x: Value = False, transpose_y: Value = False) -> Value:
    x, y = (each.mT if _known(flag) and each.ndim > 1 else each for each, flag in ((x, transpose_x), (y, transpose_y)))
    return xp.matmul(x, y)


def _linear(xp: Any, x: Value, weight: Value, bias: Value = None) -> Value:
    product = xp.tensordot(x, weight, (-1, 1))
    return product if bias is None else product + bias


def _attention(xp: Any, query: Value, key: Value, value: Value, attn_mask: Value = None) -> Value:
    scores = jnp.matmul(query, key.mT) / math.sqrt(query.shape[-1])
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == bool else scores + attn_mask
    return jnp.matmul(jax.nn.softmax(scores), value)


def _reduce_mean(xp: Any, x: Value, axes: Value = None, keep_dims: Value = False) -> Value:
    return xp.mean(x, None if axes is None else tuple(_known(axes)), keepdims=_known(keep_dims))


def _in_blocks(values: Value, counts: Sequence[int]) -> Value:
    """The values with each axis split in two: which block, and where in it."""
    return values.reshape(
        [each for size, count in zip(values.shape, counts, strict=True) for each in (count, size // count)]
    )


def _shift_scale(xp: Any, data: Value, scale: Value, offset: Value = None) -> Value:
    blocks = _in_blocks(data, scale.shape).astype(np.float32)
    if offset is not None:
        blocks = blocks - _in_blocks(offset, scale.shape)
    return (blocks * _in_blocks(scale, scale.shape)).reshape(data.shape)


def _lut_to_dense(xp: Any, indices: Value, lut: Value, vector_axis: Value = None) -> Value:
    *groups, entries, width = lut.shape
    firsts = _in_blocks(xp.arange(math.prod(groups), dtype=np.int32).reshape(groups) * entries, groups)
    rows = (firsts + _in_blocks(indices, groups)).reshape(indices.shape)
    vectors = xp.take(lut.reshape(-1, width), rows, axis=0, mode="clip")
    axis = range(indices.ndim)[_known(vector_axis) if width > 1 else -1]
    return xp.moveaxis(vectors, -1, axis + 1).reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda xp, x, y: x + y,
    "cast": lambda xp, x, dtype: x,  # Every result is converted to the type that its statement declares.
    "concat": _concat,
    "constexpr_blockwise_shift_scale": _shift_scale,
    "constexpr_lut_to_dense": _lut_to_dense,
    "cos": lambda xp, x: xp.cos(x),
    "expand_dims": lambda xp, x, axes: xp.expand_dims(x, tuple(_known(axes))),
    "gather": _gather,
    "linear": _linear,
    "matmul": _matmul,
    "mul": lambda xp, x, y: x * y,
    "pow": lambda xp, x, y: x**y,
    "range_1d": _range,
    "reduce_mean": _reduce_mean,
    "reshape": _reshape,
    "rsqrt": lambda xp, x, epsilon=1e-12: jax.lax.rsqrt(x + epsilon),
    "scaled_dot_product_attention": _attention,
    "shape": lambda xp, x: np.array(x.shape),
    "silu": lambda xp, x: x * jax.lax.logistic(x),
    "sin": lambda xp, x: xp.sin(x),
    "slice_by_index": _slice_by_index,
    "slice_update": _slice_update,
    "softmax": lambda xp, x, axis=-1: jax.nn.softmax(x, _known(axis)),
    "sub": lambda xp, x, y: x - y,
    "tanh": lambda xp, x: xp.tanh(x),
    "tile": lambda xp, x, reps: jnp.tile(x, _known(reps)),
    "transpose": lambda xp, x, perm: x.transpose(_known(perm)),
}
