"""Recognises activation functions by their values, and makes a call of each GELU that no product has taken in."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hlo.ir.graph import Graph
from hlo.run.tune.editor import Editor, Scope
from hlo.run.tune.formulas import Formula, find_formulas
from hlo.run.tune.kernel import Kernel
from hlo.run.tune.operations import erf
from model.kernels.calls import Activation

_TOLERANCE, _COARSE_TOLERANCE = 2e-6, 4e-3
_FAR = 1e30  # Beyond any clamp that is meant to take effect.
_CURVES: dict[str | None, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "leaky_relu": lambda x, slope, _: np.where(x < 0, slope * x, x),
    "gelu": lambda x, *_: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x, *_: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "swish": lambda x, slope, _: x / (1 + np.exp(-slope * x)),
    "hard_swish": lambda x, *_: x * np.clip(x / 6 + 0.5, 0, 1),
    "sigmoid": lambda x, *_: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, *_: np.tanh(x),
}


def find_activations(editor: Editor) -> Iterator[tuple[Formula, Activation]]:
    identify = partial(_identify, tolerance=_COARSE_TOLERANCE if editor.scope.is_coarse else _TOLERANCE)
    return find_formulas(editor, identify, of_rows=False)


def fuse_gelus(graph: Graph, scope: Scope) -> Graph:
    """Makes a call of each GELU that stands alone. XLA is as fast at the simpler activations."""
    editor = Editor(graph, scope)
    for formula, activation in find_activations(editor):
        if activation.name in ("gelu", "gelu_tanh") and formula.x.shape:
            kernel = Kernel("map_rows", formula.x, formula.x.shape, activation=activation)
            editor.replace(formula.result, kernel.add_to(editor.builder)[0])
    return editor.finish()


def _identify(formula: Formula, tolerance: float) -> Activation | None:
    # Its own numbers are where it may have a corner or a special case.
    sizes = np.concatenate([np.linspace(0, 12, 385), np.logspace(-6, 30, 73), np.abs(formula.numbers)])
    x = np.concatenate([[-_FAR, _FAR], sizes, -sizes])
    if (actual := formula(x)) is None or np.array_equal(actual, x):
        return None
    low, high = (float(each) if abs(each) < _FAR else each * np.inf for each in actual[:2])
    candidates = [
        Activation("clamp", low, high),
        Activation("leaky_relu", float(actual[0] / -_FAR)),
        *(Activation("swish", slope) for slope in (1.0, *formula.numbers) if slope > 0),
        *map(Activation, ("gelu", "gelu_tanh", "hard_swish", "sigmoid", "tanh")),
    ]

    def error(activation: Activation) -> float:
        with np.errstate(all="ignore"):
            expected = _CURVES[activation.name](x, activation.a, activation.b)
            # Near 0 the error is measured against x, or a function that is merely small there would pass.
            size = np.maximum(np.abs(expected), np.clip(np.abs(x), 1e-30, 1))
            return float(np.nan_to_num(np.abs(actual - expected) / size, nan=np.inf).max())

    best = min(candidates, key=error)
    return best if error(best) <= tolerance else None
