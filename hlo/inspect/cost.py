"""Counts a function's operations and arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import mhlo, stablehlo

from hlo.formats.read import Module
from hlo.ir.operations import call_target, constant_value, walk
from hlo.run.support import call_counts
from model.errors import InputError

_ELEMENTWISE = frozenset(
    "abs add atan2 cbrt ceil clamp cosine divide erf exponential exponential_minus_one floor log log_plus_one logistic "  # noqa: SIM905
    "maximum minimum multiply negate power remainder rsqrt sign sine sqrt subtract tan tanh".split()
)
_UNCOUNTED = frozenset({"func.func", "func.return", "func.call", "stablehlo.return", "mhlo.return"})


@dataclass
class Cost:
    operations: Counter[str] = field(default_factory=Counter)
    custom_calls: Counter[str] = field(default_factory=Counter)
    flops: int = 0
    constant_bytes: int = 0
    is_exact: bool = True  # Otherwise a loop's body is counted once, and a dynamic size as 1.


def count(module: Module) -> Cost:
    """A function's operations count once for each call of it."""
    cost, constants = Cost(is_exact=not module.is_dynamic), set()
    try:
        functions = call_counts(module)
    except InputError:  # Which the summary gives as the obstacle.
        functions, cost.is_exact = [(each, 1) for each in module.functions().values()], False
    for function, calls in functions:
        for op in walk(function):
            if op.name in _UNCOUNTED:
                continue
            name = op.name.removeprefix("stablehlo.")
            cost.operations[name] += calls
            cost.flops += calls * _flops(name.rpartition(".")[2], op)
            cost.is_exact &= not name.endswith("while")
            if (target := call_target(op)) is not None:
                cost.custom_calls[target] += calls
            elif (
                name.endswith("constant")
                and len(op.results) == 1
                and (value := constant_value(op) or op) not in constants
            ):
                constants.add(value)
                if not getattr(value, "is_splat", False):
                    cost.constant_bytes += _size(op.results[0]) * _bits(op.results[0].type) // 8
    return cost


def _flops(name: str, op: ir.Operation) -> int:
    """A multiplication and its addition are two."""
    dialect = mhlo if op.name.startswith("mhlo") else stablehlo
    if not op.name.startswith(("stablehlo.", "mhlo.", "chlo.")):
        return 0
    if name in ("dot", "dot_general"):
        summed = [-1]
        if name == "dot_general":
            summed = dialect.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
        return 2 * _size(op.results[0]) * math.prod(_shape(op.operands[0])[axis] for axis in summed)
    if name == "einsum":
        letters = ir.StringAttr(op.attributes["einsum_config"]).value.partition("->")[0].split(",")
        sizes = (zip(own.strip(), _shape(each), strict=False) for own, each in zip(letters, op.operands, strict=False))
        return 2 * math.prod(dict(chain(*sizes)).values())
    if name in ("convolution", "dynamic_conv"):
        features = dialect.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_output_feature_dimension
        return 2 * _size(op.results[0]) * _size(op.operands[1]) // max(1, _shape(op.operands[1])[features])
    if name in _ELEMENTWISE or name == "reduce":
        value = op.operands[0] if name == "reduce" else op.results[0]
        is_integer = isinstance(getattr(value.type, "element_type", None), ir.IntegerType)
        return _size(value) if _shape(value) and not is_integer else 0
    return 0


def _shape(value: ir.Value) -> list[int]:
    return (
        [size if size >= 0 else 1 for size in value.type.shape] if isinstance(value.type, ir.RankedTensorType) else []
    )


def _size(value: ir.Value) -> int:
    return math.prod(_shape(value))


def _bits(type: ir.Type) -> int:
    element = getattr(type, "element_type", type)
    return 2 * _bits(element) if isinstance(element, ir.ComplexType) else getattr(element, "width", 64)
