"""Rules for products, convolutions, pools and norms, and for the recurrence that `substitutes` defines."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlo.export.pytorch.aten.table import RULES, rule
from hloserve.model.errors import InputError

RULES.update(dict.fromkeys(("mm", "bmm", "matmul"), jnp.matmul))


@rule("einsum")
def _einsum(equation: str, operands: Sequence[Array], path: Sequence[int] | None = None) -> Array:
    return jnp.einsum(equation, *operands)


@rule("linear")
def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return product if bias is None else product + bias


@rule("addmm", "baddbmm")
def _add_product(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = x @ y if alpha == 1 else (x @ y) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("dropout")
def _dropout(x: Array, probability: float, train: bool) -> Array:
    if train and probability:
        raise InputError("the model is in training mode; call its eval() first")
    return x


def _for_each_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


@rule("conv1d.default", "conv2d.default", "conv3d.default")
def _convolve(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Array:
    if x.ndim < weight.ndim:  # It has no batch axis.
        return _convolve(x[None], weight, bias, stride, padding, dilation, groups)[0]
    return _convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)


@rule("convolution")
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    axes, window = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation, extra = (
        _for_each_axis(each, axes) for each in (stride, padding, dilation, output_padding)
    )
    pads, spread = [(each, each) for each in padding], [1] * axes
    if transposed:  # It is a convolution of the spread input with the mirrored kernel.
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(lax.collapse(grouped, 0, 2), range(2, x.ndim))
        lows = [step * (size - 1) - pad for step, size, pad in zip(dilation, window, padding, strict=True)]
        pads, stride, spread = [(low, low + more) for low, more in zip(lows, extra, strict=True)], spread, stride
    result = lax.conv_general_dilated(x, weight, stride, pads, spread, dilation, feature_group_count=groups)
    return result if bias is None else result + jnp.expand_dims(bias, range(1, axes + 1))


@rule("max_pool2d")
def _max_pool(
    x: Array,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Array:
    return _pool(x, -np.inf, lax.max, window, stride, padding, dilation, ceil_mode)


@rule("avg_pool2d")
def _average_pool(
    x: Array,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    def sums(values: Array) -> Array:
        return _pool(values, 0, lax.add, window, stride, padding, (1,), ceil_mode)

    count = np.prod(_for_each_axis(window, 2)).item() if count_include_pad else sums(jnp.ones_like(x))
    return sums(x) / (divisor_override or count)


def _pool(
    x: Array,
    identity: float,
    combine: Callable[[Array, Array], Array],
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Array:
    if ceil_mode:
        raise InputError("a pool with ceil_mode is not supported")

    def whole(values: Sequence[int], leading: int) -> list[int]:
        return [leading] * (x.ndim - 2) + _for_each_axis(values, 2)

    sizes, strides, pads = whole(window, 1), whole(stride or window, 1), [(each, each) for each in whole(padding, 0)]
    return lax.reduce_window(x, np.array(identity, x.dtype), combine, sizes, strides, pads, None, whole(dilation, 1))


@rule("rms_norm")
def _rms_norm(x: Array, shape: Sequence[int], weight: Array | None = None, eps: float | None = None) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    mean_square = jnp.mean(x * x, range(-len(shape), 0), keepdims=True)
    normed = x * lax.rsqrt(mean_square + (float(jnp.finfo(x.dtype).eps) if eps is None else eps))
    return normed if weight is None else normed * weight


@rule("layer_norm")
def _layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    normed = _rms_norm(x - jnp.mean(x, range(-len(shape), 0), keepdims=True), shape, weight, eps)
    return normed if bias is None else normed + bias


@rule("group_norm")
def _group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Array:
    grouped = x.reshape(x.shape[0], groups, -1)
    normed, trailing = _layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape), range(1, x.ndim - 1)
    normed = normed if weight is None else normed * jnp.expand_dims(weight, trailing)
    return normed if bias is None else normed + jnp.expand_dims(bias, trailing)


@rule("hloserve.recurrence")
def _recurrence(query: Array, key: Array, value: Array, log_decay: Array, rate: Array | None) -> Array:
    """A scan with one token in each trip. `substitutes.recurrence` describes it."""

    def step(state: Array, token: tuple[Any, ...]) -> tuple[Array, Array]:
        query, key, value, log_decay, rate = token
        state = state * jnp.exp(log_decay)[..., None]
        if rate is not None:
            value = (value - (state * key[..., None]).sum(-2)) * rate[..., None]
        state = state + key[..., None] * value[..., None, :]
        return state, (state * query[..., None]).sum(-2)

    batch, _, heads, width = value.shape
    tokens = tuple(each if each is None else each.swapaxes(0, 1) for each in (query, key, value, log_decay, rate))
    return lax.scan(step, jnp.zeros((batch, heads, key.shape[-1], width), value.dtype), tokens)[1].swapaxes(0, 1)
