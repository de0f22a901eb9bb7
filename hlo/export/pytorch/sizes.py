"""The open sizes of an `ExportedProgram`, and the values for which its trace holds.

Where a model's code branches on a size, the trace follows the example's branch, and records the condition as a guard.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter

from hlo.export.pytorch.interpreter import numpy_type
from hlo.export.traced import Input, Limits, OpenAxes
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError

_LEAST_TRACED = 2  # PyTorch traces as if no open size were 0 or 1. The check runs a size of 1.
_MOST_TRIED = 1 << 20  # Guards are tried at each size up to this, and taken to hold beyond.
_MOST_CHECKED = 4096  # The largest doubtful size that is cheap enough to run.


def open_sizes(
    placeholders: Sequence[fx.Node], ranges: Mapping[sympy.Symbol, Any], axes: OpenAxes
) -> tuple[dict[str, Input], dict[str, Limits]]:
    """The inputs' types and the limits of their open sizes. A size that `axes` does not name keeps PyTorch's name."""
    inputs, names, examples = {}, dict[sympy.Symbol, str](), {}
    guards: set[sympy.Expr] = set()
    for node in placeholders:
        shape: list[int | str] = []
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, int) or size.node.expr.is_number:
                shape.append(int(size))
            elif (symbol := size.node.expr).is_symbol:
                shape.append(names.setdefault(symbol, axes.get(node.name, {}).get(axis, symbol.name)))
                examples[symbol], environment = size.node.hint, size.node.shape_env
                guards.update(environment.replace(each.expr) for each in environment.guards)
            else:
                raise InputError(f"axis {axis} of {node.name} has the size {symbol}; give it a size of its own")
        inputs[node.name] = Input(tuple(shape), numpy_type(node.meta["val"].dtype))
    limits: dict[str, Limits] = {}
    for symbol, name in names.items():
        others = {each: value for each, value in examples.items() if names[each] != name}
        same = {each: symbol for each in names if names[each] == name}
        own = {each.subs(others).subs(same) for each in guards}
        conditions = [each for each in own if each.free_symbols == {symbol}]
        least, most = max(ranges[each].lower for each in same), min(ranges[each].upper for each in same)
        bounds = Limits(int(least) if least > _LEAST_TRACED else 1, int(most) if most.is_Integer else ANY)
        limits[name] = _within_guards(bounds, conditions, symbol, examples[symbol])
    _require_independent(guards, {symbol: limits[name] for symbol, name in names.items()})
    return inputs, limits


def _require_independent(guards: Iterable[sympy.Expr], limits: Mapping[sympy.Symbol, Limits]) -> None:
    """Each size was tried with the others as in the example, so a guard on several must also hold at their extremes."""
    for guard in guards:
        symbols = list(guard.free_symbols)
        if len(symbols) > 1 and limits.keys() >= guard.free_symbols and not isinstance(guard, sympy.Ne):
            ends = [[limits[each].nearest(size) for size in (_LEAST_TRACED, _MOST_TRIED)] for each in symbols]
            if not all(guard.subs(dict(zip(symbols, corner, strict=True))) for corner in product(*ends)):
                raise InputError(f"its code branches on several sizes together: a trace holds only if {guard}")


def _within_guards(bounds: Limits, guards: Sequence[sympy.Expr], symbol: sympy.Symbol, example: int) -> Limits:
    """The run of sizes around the example's for which the guards hold.

    A guard that rules out one small size does not end the run. Most come from PyTorch's own tests of strides, which do
    not change a result, so that size is checked instead.
    """
    sizes = range(max(bounds.least, _LEAST_TRACED), bounds.nearest(_MOST_TRIED) + 1)
    failing, doubtful = set[int](), set[int]()
    for guard in guards:
        holds = sympy.lambdify(symbol, guard, [{"math": math, "torch": torch}], PythonPrinter())
        failures = [size for size in sizes if not holds(size)]
        (doubtful if len(failures) == 1 and failures[0] <= _MOST_CHECKED else failing).update(failures)
    least = max((size + 1 for size in failing if size < example), default=bounds.least)
    most = min((size - 1 for size in failing if size > example), default=bounds.most)
    limits = Limits(least, most)
    return limits._replace(doubtful=tuple(size for size in sorted(doubtful) if limits.nearest(size) == size))
