"""Makes calls of the convolutions and poolings over one or two axes. The kernels want the channels last."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hlo.compile.kernel import FLOAT32, Kernel, why_not_float32
from hlo.ir.builder import Builder
from hlo.ir.dimensions import convolution_axes
from hlo.ir.editor import Editor, Scope
from hlo.ir.elementwise import reducer
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.views import scalar_of
from hloserve.model.kernels.calls import Window

_POOLINGS = {"maximum": -math.inf, "add": 0}  # With what each takes its padding for.


def raise_convolutions(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    builder = editor.builder
    for node in editor.nodes(["convolution"]):
        if why_no_convolution(node):
            continue
        x, weight = node.operands
        axes, weight_axes, result_axes = convolution_axes(node)
        groups, size = node.number("feature_group_count"), [weight.shape[axis] for axis in weight_axes[1:-1]]
        x, padding = _unpadded(x, axes, 0, node.numbers("padding")[::2] or [0] * len(size))
        window = _window(size, node.numbers("window_strides"), node.numbers("rhs_dilation"), padding)
        image, shape = _as_image(builder, x, axes), _image_shape(node.result, result_axes)
        matrix = _as_image(builder, weight, weight_axes)
        if groups > 1:
            weights = builder.reshape(builder.transpose(matrix, [1, 2, 0, 3]), [*window.size, groups])
            kernel = Kernel("slide", image, shape, weights=weights, window=window)
        else:
            kernel = Kernel("convolve", image, shape, matrix=matrix, window=window)
        _replace(editor, node, kernel, result_axes)
    return editor.finish()


def why_no_convolution(node: Node) -> str | None:
    (x, weight), (axes, weight_axes, _) = node.operands, convolution_axes(node)
    groups, reversal = node.number("feature_group_count"), str(node.attributes.get("window_reversal"))
    is_depthwise = groups == x.shape[axes[-1]] == weight.shape[weight_axes[0]]
    obstacles = {
        "it runs over more than two axes": len(axes) > 4,
        "it is transposed": set(node.numbers("lhs_dilation")) - {1} or "true" in reversal,
        "it is grouped, and not depthwise": node.number("batch_group_count") > 1 or (groups > 1 and not is_depthwise),
        "its padding is negative": min(node.numbers("padding")[::2], default=0) < 0,
    }
    return _first(obstacles) or why_not_float32(node)


def why_no_pooling(node: Node) -> str | None:
    x, still = node.operands[0], _still_axes(node)
    obstacles = {
        "it is no maximum or sum": (reducer(node), scalar_of(node.operands[1])) not in _POOLINGS.items(),
        "it is not over one or two axes of an image": len(x.shape) not in (3, 4) or len(still) < 2 or still[0],
        # That is a running sum or a whole reduction, which XLA has better ways for.
        "its window is as long as its axis": any(
            1 < size >= whole for size, whole in zip(node.numbers("window_dimensions"), x.shape, strict=True)
        ),
        "its padding is negative": min(node.numbers("padding"), default=0) < 0,
        "its input is dilated": set(node.numbers("base_dilations")) - {1},
    }
    return _first(obstacles) or why_not_float32(node)


def _first(obstacles: Mapping[str, object]) -> str | None:
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _pooling_numbers(node: Node) -> list[tuple[int, ...]]:
    """For each axis: the window's size, stride and dilation, and the padding before and after."""
    rank = len(node.result.shape)
    window = [node.numbers(f"window_{each}") or (1,) * rank for each in ("dimensions", "strides", "dilations")]
    padding = node.numbers("padding") or (0,) * 2 * rank
    return list(zip(*window, padding[::2], padding[1::2], strict=True))


def _still_axes(node: Node) -> list[int]:
    """The axes along which a pooling takes each place by itself."""
    numbers = enumerate(_pooling_numbers(node))
    return [axis for axis, (size, stride, _, low, high) in numbers if (size, stride, low, high) == (1, 1, 0, 0)]


def raise_poolings(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    builder = editor.builder
    for node in editor.nodes(["reduce_window"]):
        if why_no_pooling(node):
            continue
        x, name, rank = node.operands[0], str(reducer(node)), len(node.result.shape)
        channels = max(_still_axes(node)[1:], key=x.shape.__getitem__)
        axes = [*(axis for axis in range(rank) if axis != channels), channels]
        size, strides, dilations, padding, _ = zip(*(_pooling_numbers(node)[axis] for axis in axes[1:-1]), strict=True)
        x, padding = _unpadded(x, axes, _POOLINGS[name], padding)
        window = _window(size, strides, dilations, padding)
        ones = builder.constant(np.ones(1, FLOAT32), (*window.size, x.shape[channels])) if name == "add" else None
        kernel = Kernel(
            "slide", _as_image(builder, x, axes), _image_shape(node.result, axes), weights=ones, window=window
        )
        _replace(editor, node, kernel, axes)
    return editor.finish()


def _unpadded(x: Value, axes: Sequence[int], filler: float, padding: Sequence[int]) -> tuple[Value, tuple[int, ...]]:
    """Takes in a padding of the image that stands as an operation of its own."""
    node = x.node
    if node and node.name == "pad" and scalar_of(node.operands[1]) == filler and node.operands[0].type.size:
        low, high = node.numbers("edge_padding_low"), node.numbers("edge_padding_high")
        is_spatial = not any(low[axis] or high[axis] for axis in (axes[0], axes[-1]))
        if is_spatial and min(*low, *high) >= 0 and not any(node.numbers("interior_padding")):
            return node.operands[0], tuple(own + low[axis] for own, axis in zip(padding, axes[1:-1], strict=True))
    return x, tuple(padding)


def _window(size: Sequence[int], strides: Sequence[int], dilations: Sequence[int], padding: Sequence[int]) -> Window:
    """A window over two axes. One over fewer is one row high."""
    return Window((1, 1, *size)[-2:], (1, 1, *strides)[-2:], (1, 1, *dilations)[-2:], (0, 0, *padding)[-2:])


def _image_shape(value: Value, axes: Sequence[int]) -> tuple[int, ...]:
    first, *rest = (value.shape[axis] for axis in axes)
    return first, *(1, 1, *rest)[-3:]


def _as_image(builder: Builder, value: Value, axes: Sequence[int]) -> Value:
    return builder.reshape(builder.transpose(value, axes), _image_shape(value, axes))


def _replace(editor: Editor, node: Node, kernel: Kernel, axes: Sequence[int]) -> None:
    builder = editor.builder
    result = builder.reshape(kernel.add_to(builder)[0], [node.result.shape[axis] for axis in axes])
    editor.replace(node.result, builder.transpose(result, np.argsort(axes).tolist()))
