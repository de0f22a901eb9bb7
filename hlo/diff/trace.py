"""Finds the first operation that makes a NaN or an infinity which reaches an output."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from hlo.ir.graph import Graph, Node, Value
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import Array

_MAX_RUNS = 20


class Nonfinite(NamedTuple):
    node: Node | None  # None for an argument that is NaN already.
    value: Value
    kind: str  # "NaN" or "infinity".
    count: int  # type: ignore[assignment]


class Trace(NamedTuple):
    first_nonfinite: Nonfinite | None
    saved: dict[int, list[np.ndarray]]  # By line: each of its results, each time that it ran.


def trace(graph: Graph, load: Callable[[Value], Array], lines: Collection[int] = ()) -> Trace:
    """An infinity that a constant or an input holds is a mask's, and only what is made of it can be at fault.

    A NaN may be made and then selected away. So where there are several makers, each is tried with the others mended.
    """
    run = _Run(graph, load, lambda _: False, lines)
    makers, given = list(run.makers.values()), _Run(graph, load, lambda _: True).reached if run.makers else 0
    if run.reached <= given or not makers:
        return Trace(None, run.saved)
    for maker in makers[:_MAX_RUNS] if len(makers) > 1 else ():
        if _Run(graph, load, lambda value, kept=maker.value: value is not kept).reached > given:  # type: ignore[misc]
            return Trace(maker, run.saved)
    return Trace(makers[min(_MAX_RUNS, len(makers) - 1)], run.saved)


class _Run:
    """One run, in which the chosen makers give 1 in place of what is not finite."""

    def __init__(
        self,
        graph: Graph,
        load: Callable[[Value], Array],
        is_mended: Callable[[Value], bool],
        lines: Collection[int] = (),
    ) -> None:
        self._load, self._is_mended, self._lines = load, is_mended, lines
        self.makers: dict[Value, Nonfinite] = {}
        self.saved: dict[int, list[np.ndarray]] = {}
        wanted = [
            each for node in graph.nodes if node.line in lines for each in node.results if each.type.dtype != object
        ]
        outputs = Interpreter(self._observe).run([*graph.results, *wanted], self._argument)[: len(graph.results)]
        self.reached = sum(2 * _count(np.isnan, each) + _count(np.isinf, each) for each in outputs)

    def _argument(self, argument: Value) -> Array:
        return self._note(None, argument, np.asarray(self._load(argument)), [])

    def _observe(self, node: Node, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> list[Array]:
        if node.line in self._lines:
            self.saved.setdefault(node.line, []).extend(map(np.asarray, results))
        if node.name in ("while", "case", "if"):  # The operations inside have been seen.
            return list(results)
        return [self._note(node, value, array, operands) for value, array in zip(node.results, results, strict=True)]

    def _note(self, node: Node | None, value: Value, array: Array, operands: Sequence[Array]) -> Array:
        if not value.type.is_inexact or np.isfinite(array).all():
            return array
        makes_nan = _is_new(np.isnan, array, operands)
        # Nothing is made where there are no operands: an infinity there is meant.
        makes_infinity = _is_new(_is_nonfinite, array, operands) & np.isinf(array) & bool(operands)
        if not (made := makes_nan | makes_infinity).any():
            return array
        kind = "NaN" if makes_nan.any() else "infinity"
        self.makers.setdefault(value, Nonfinite(node, value, kind, int(made.sum())))
        return np.where(made, np.ones((), array.dtype), array) if self._is_mended(value) else array


def _is_new(test: Callable[[Array], np.ndarray], array: Array, operands: Sequence[Array]) -> np.ndarray:
    """Where the result has what no operand has: in that place if they have its shape, or else anywhere."""
    new = np.asarray(test(np.asarray(array)))
    for operand in map(np.asarray, operands):
        found = test(operand)
        # An operation that moves elements keeps their number.
        is_aligned = operand.shape == array.shape and not (found & ~new).any()
        new = new & ~(found if is_aligned else found.any())
    return new


def _is_nonfinite(array: Array) -> np.ndarray:
    return ~np.isfinite(array)


def _count(test: Callable[[Array], np.ndarray], array: np.ndarray) -> int:
    return int(test(array).sum())
