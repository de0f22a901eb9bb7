"""Counts a function's operations and arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from jaxlib.mlir import ir

from hlo.ir.dimensions import terms_per_sum
from hlo.ir.from_mlir import MAX_DEPTH
from hlo.ir.module import Module
from hlo.ir.operations import call_target, callee, constant_value, walk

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
    """The cost of the module's entry function. A called function's operations count once for each call."""
    cost, constants = Cost(is_exact=not module.is_dynamic), set()
    if not (functions := _call_counts(module)):  # The summary gives the reason.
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
            elif name.endswith("constant") and len(op.results) == 1:
                value = constant_value(op) or op
                if value not in constants and not getattr(value, "is_splat", False):
                    cost.constant_bytes += _size(op.results[0]) * _bits(op.results[0].type) // 8
                constants.add(value)
    return cost


def _call_counts(module: Module) -> list[tuple[ir.Operation, int]]:
    """Each function that the entry reaches, and how many calls lead to it. Empty if one is recursive."""
    functions = module.functions()
    callees: dict[ir.Operation, Counter[ir.Operation]] = {}

    def visit(function: ir.Operation, stack: tuple[ir.Operation, ...]) -> bool:
        if function in stack or len(stack) > MAX_DEPTH:
            return False
        if function not in callees:
            called = Counter(functions[name] for op in walk(function) if (name := callee(op)) in functions)
            if not all(visit(each, (*stack, function)) for each in called):
                return False
            callees[function] = called
        return True

    if not visit(module.entry(), ()):
        return []
    counts = Counter({module.entry(): 1})
    for function, called in reversed(callees.items()):
        for each, times in called.items():
            counts[each] += counts[function] * times
    return list(counts.items())


def _flops(name: str, op: ir.Operation) -> int:
    """An operation's FLOPs. A multiplication and its addition count as two."""
    if not op.name.startswith(("stablehlo.", "mhlo.", "chlo.")):
        return 0
    if name in ("dot", "dot_general", "convolution", "dynamic_conv"):
        attributes = {key: op.attributes[key] for key in op.attributes}
        terms = terms_per_sum(name, attributes, _shape(op.operands[0]), _shape(op.operands[1]))
        return 2 * _size(op.results[0]) * terms
    if name == "einsum":
        letters = ir.StringAttr(op.attributes["einsum_config"]).value.partition("->")[0].split(",")
        sizes = (zip(own.strip(), _shape(each), strict=False) for own, each in zip(letters, op.operands, strict=False))
        return 2 * math.prod(dict(chain(*sizes)).values())
    if name in _ELEMENTWISE or name == "reduce":
        value = op.operands[0] if name == "reduce" else op.results[0]
        is_integer = isinstance(getattr(value.type, "element_type", None), ir.IntegerType)
        return _size(value) if _shape(value) and not is_integer else 0
    return 0


def _shape(value: ir.Value) -> list[int]:
    if not isinstance(value.type, ir.RankedTensorType):
        return []
    return [size if size >= 0 else 1 for size in value.type.shape]


def _size(value: ir.Value) -> int:
    return math.prod(_shape(value))


def _bits(type: ir.Type) -> int:
    element = getattr(type, "element_type", type)
    return 2 * _bits(element) if isinstance(element, ir.ComplexType) else getattr(element, "width", 64)
