"""The operations that work on each element alone, with what each computes in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from hlo.ir.graph import Node
from hlo.run.tune.views import scalar_of

_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}

erf = np.vectorize(math.erf, otypes=[np.float64])

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")},
    **{name: getattr(np, name) for name in ("abs", "sign", "sqrt", "square", "log", "tanh", "floor", "ceil")},
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "negate": np.negative,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log_plus_one": np.log1p,
    "sine": np.sin,
    "cosine": np.cos,
    "is_finite": np.isfinite,
    "select": np.where,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}


def is_elementwise(node: Node) -> bool:
    return len(node.results) == 1 and _name(node) in (*_FUNCTIONS, "compare", "convert")


def compute(node: Node, operands: list[np.ndarray]) -> np.ndarray | None:
    """An elementwise operation in float64, or None if that would hide a rounding or integer arithmetic."""
    type, name = node.result.type, _name(node)
    if name == "compare":
        direction = str(node.attributes["comparison_direction"]).removesuffix(">")[-2:]
        return np.asarray(_COMPARISONS[direction](*operands), np.float64)
    if name == "convert" and type.dtype == bool:
        return np.asarray(operands[0] != 0, np.float64)
    is_exact = type.dtype == bool or (type.is_float and type.dtype.itemsize >= 4)
    if name == "convert":
        return operands[0] if is_exact or node.operands[0].type.dtype == bool else None
    return np.asarray(_FUNCTIONS[name](*operands), np.float64) if is_exact else None


def reducer(node: Node) -> str | None:
    """The one operation that a reduction of one tensor applies to its two arguments."""
    body = node.regions[0]
    last = body.results[0].node
    # PyTorch/XLA ends the body of `any` with select(x, true, false).
    if (
        last
        and last.name == "select"
        and list(map(scalar_of, last.operands[1:])) == [1, 0]
        and last.result.type.dtype == bool
    ):
        last = last.operands[0].node
    return last.name if last and len(node.results) == 1 and set(last.operands) == set(body.arguments) else None


def _name(node: Node) -> str:
    return node.target.removeprefix("mhlo.") if node.target and node.target.startswith("mhlo.") else node.name
