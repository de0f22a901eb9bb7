"""Recognises activation functions, and makes a call of each GELU that no product has taken in."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from hlo.compile.kernel import Kernel
from hlo.ir.algebra.forms import unequal_points
from hlo.ir.algebra.ranges import Range
from hlo.ir.editor import Editor, Scope
from hlo.ir.expressions import Expression, find_expressions
from hlo.ir.graph import Graph
from hloserve.model.kernels.activations import Activation

_LARGEST = float(np.finfo(np.float32).max)
_ROUGHLY = 0.02  # How near a curve must come at a few points for a proof to be worth trying.

# What the kernels compute, given x and the two numbers of an Activation.
_CURVES: dict[str | None, Callable[[Any, float, float], Any]] = {
    "clamp": lambda x, low, high: x.clamp(low, high),
    "leaky_relu": lambda x, slope, _: x.compare("LT", x.constant(0)).select(slope * x, x),
    "gelu": lambda x, *_: x * (1 + (x / math.sqrt(2)).apply("erf")) / 2,
    "gelu_tanh": lambda x, *_: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).apply("tanh")) / 2,
    "swish": lambda x, slope, _: x * (slope * x).apply("logistic"),
    "hard_swish": lambda x, *_: x * (x / 6 + 0.5).clamp(0, 1),
    "sigmoid": lambda x, *_: x.apply("logistic"),
    "tanh": lambda x, *_: x.apply("tanh"),
}


def find_activations(editor: Editor) -> Iterator[tuple[Expression, Activation]]:
    return find_expressions(editor, _identify, of_rows=False)


def raise_gelus(graph: Graph, scope: Scope) -> Graph:
    """Makes a call of each GELU that stands alone. XLA is as fast at the simpler activations."""
    editor = Editor(graph, scope)
    for expression, activation in find_activations(editor):
        if activation.name in ("gelu", "gelu_tanh") and expression.x.shape:
            kernel = Kernel("map_rows", expression.x, expression.x.shape, activation=activation)
            editor.replace(expression.result, kernel.add_to(editor.builder)[0])
    return editor.finish()


def _identify(expression: Expression) -> Activation | None:
    """A few values propose a curve and its numbers. Only the algebra accepts one."""
    points = Range.at([-_LARGEST, -1, 1, _LARGEST])
    values = expression(points).low
    for activation in _proposals(*np.broadcast_to(values, 4).tolist()):
        curve = partial(_curve, activation)
        if np.allclose(values[1:3], curve(points).low[1:3], _ROUGHLY) and _are_equal(expression, curve):
            return activation
    return None


def _proposals(lowest: float, at_minus_one: float, at_one: float, highest: float) -> Iterator[Activation]:
    low, high = (each if abs(each) < _LARGEST else each * math.inf for each in (lowest, highest))
    if low < high and (low, high) != (-math.inf, math.inf):
        yield Activation("clamp", low, high)
    if at_minus_one != -1:
        yield Activation("leaky_relu", -at_minus_one)
    if 0.5 < at_one < 1:
        yield Activation("swish", math.log(at_one / (1 - at_one)))
    yield from map(Activation, ("gelu", "gelu_tanh", "hard_swish", "sigmoid", "tanh"))


def _curve(activation: Activation, x: Any) -> Any:
    return _CURVES[activation.name](x, activation.a, activation.b)


def _are_equal(expression: Expression, curve: Callable[[Any], Any]) -> bool:
    """Whether they are equal for every float, NaN and the infinities too."""
    tolerance = expression.tolerance
    if (remaining := unequal_points(expression, curve, tolerance)) is None:
        return False
    x = np.array([*remaining, np.nan, -np.inf, np.inf])
    written, ours = (each(Range.at(x)).low for each in (expression, curve))
    # A corner such as that of x / 6 + 0.5 is only as exact as x.
    return np.allclose(written, ours, tolerance, tolerance * np.where(np.isfinite(x), abs(x), 0), equal_nan=True)
