"""Finds the parts of a graph that compute one tensor from another, each row alone, and evaluates them on samples.

There are too many ways to write a layer norm or a GELU to list them. So a rewrite recognises one by its values.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from hlo.ir.graph import Node, Value
from hlo.run.tune.editor import Editor
from hlo.run.tune.kernel import are_float32
from hlo.run.tune.operations import compute, is_elementwise, reducer
from hlo.run.tune.views import Step, View, repeats_a_row, scalar_of, size_of, view_of

Found = TypeVar("Found")

_MAX_NODES = 96  # An erf that is written out as polynomials takes about 70.
_REDUCERS = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum, "or": np.maximum, "and": np.minimum}


@dataclass(frozen=True)
class Formula:
    """A subgraph that computes `result` from `x`, from numbers, and from `vectors` that all rows share."""

    x: Value
    result: Value
    nodes: tuple[Node, ...]
    vectors: tuple[Value, ...]
    mask: Value | None = None  # One that is false where x is -inf, as jax.nn.softmax(where=mask) has it.

    @property
    def columns(self) -> int | None:
        """How many elements its reductions take together. None if it has none."""
        sizes = (node.operands[0].type.size // node.results[-1].type.size for node in self.nodes if _reduces(node))
        return next(sizes, None)

    @property
    def numbers(self) -> list[float]:
        numbers = [scalar_of(operand) for node in self.nodes for operand in node.operands]
        numbers += [node.attributes["epsilon"].value for node in self.nodes if "epsilon" in node.attributes]  # type: ignore[attr-defined]
        return sorted({each for each in numbers if each is not None and np.isfinite(each)})

    @property
    def form(self) -> Hashable:
        """A key that is equal for the formulas of two layers that are alike."""
        values = self.x, self.mask, *self.vectors, *(node.result for node in self.nodes)
        places = {value: index for index, value in enumerate(values, 1)}
        return tuple((node.form, *(places.get(x) or repr(scalar_of(x)) for x in node.operands)) for node in self.nodes)

    def __call__(self, x: np.ndarray, vectors: Sequence[np.ndarray] = ()) -> np.ndarray | None:
        """Evaluates it on any number of rows. None if it turns out to mix them."""
        arrays = {self.x: x, **dict(zip(self.vectors, vectors, strict=True))}
        if self.mask:
            arrays[self.mask] = x != -np.inf
        columns = self.columns or 1
        with np.errstate(all="ignore"):
            for node in self.nodes:
                operands = [arrays[each] if each in arrays else np.array(scalar_of(each)) for each in node.operands]
                if (array := _evaluate(node, operands, self.x.type.size // columns, columns)) is None:
                    return None
                arrays[node.result] = array
        return np.broadcast_to(arrays[self.result], x.shape)


def find_formulas(
    editor: Editor, identify: Callable[[Formula], Found | None], *, of_rows: bool
) -> Iterator[tuple[Formula, Found]]:
    """The largest formulas that `identify` knows: with a reduction if `of_rows`, and otherwise elementwise."""
    known: dict[Hashable, Found | None] = {}
    taken: set[Node] = set()
    for node in editor.nodes(backwards=True):
        if node in taken or node.name == "reshape" or not are_float32(node.result):
            continue
        for formula in reversed(list(_ending_at(editor, node.result, of_rows))):
            if (form := formula.form) not in known:
                known[form] = identify(formula)
            if (found := known[form]) is not None:
                taken.update(formula.nodes)
                yield formula, found
                break


def _ending_at(editor: Editor, result: Value, of_rows: bool) -> Iterator[Formula]:
    """The formulas with this result. Walking back, each value in which all paths meet may be a formula's x."""
    frontier, vectors = {result}, dict[Value, None]()
    masks: set[Value | None] = set()
    nodes: list[Node] = []
    while frontier and len(nodes) < _MAX_NODES:
        value = max(frontier, key=lambda each: each.node.order if each.node else -1)
        if not (node := value.node) or value.index or not _is_allowed(node, of_rows):
            return
        frontier.remove(value)
        nodes.append(node)
        for operand in (each for each in node.operands if scalar_of(each) is None):
            steps = view_of(operand).steps
            if of_rows and operand.type.dtype == bool and operand in map(_hiding_mask, editor.graph.users[operand]):
                masks.add(operand)
            elif operand in editor.resident or (steps and not steps[0].stride and steps[-1].stride):
                vectors[operand] = None
            else:
                frontier.add(operand)
        if len(vectors) > 2 * of_rows:
            return
        if len(frontier) == 1 and are_float32(x := next(iter(frontier))) and x.type.size == result.type.size:
            if masks - {mask := _hiding_mask(x.node) if x.node else None}:
                continue
            formula = Formula(x, result, tuple(reversed(nodes)), tuple(vectors), mask)
            columns = formula.columns
            if not of_rows or (
                columns and all(x.type.size == each.type.size and repeats_a_row(each, columns) for each in vectors)
            ):
                yield formula


def _hiding_mask(node: Node) -> Value | None:
    return node.operands[0] if node.name == "select" and scalar_of(node.operands[2]) == -np.inf else None


def _is_allowed(node: Node, of_rows: bool) -> bool:
    has_elements = all(each.type.size for each in node.operands)
    is_for_rows = of_rows and (node.name == "broadcast_in_dim" or _reduces(node))
    return has_elements and (is_elementwise(node) or node.name == "reshape" or is_for_rows)


def _reduces(node: Node) -> bool:
    return node.name in ("reduce", "batch_norm_training")


def _evaluate(node: Node, operands: list[np.ndarray], rows: int, columns: int) -> np.ndarray | None:
    """Runs a formula in NumPy. A value is [samples, columns], or [samples, 1] if it has one number a row."""
    x = node.operands[0]
    if node.result.type.size not in (rows, rows * columns):
        return None
    if node.name == "reshape":
        return operands[0]
    if node.name == "broadcast_in_dim":
        view = View.whole(x).after(node)
        is_along_rows = view and view.steps == tuple(
            each for each in (Step(rows, 1), Step(columns, 0)) if each.size > 1
        )
        return operands[0] if is_along_rows else None
    if not _reduces(node):
        return compute(node, operands)

    is_reduce = node.name == "reduce"
    axes = node.numbers("dimensions") if is_reduce else set(range(len(x.shape))) - {node.number("feature_index")}
    is_reduced = [axis in axes for axis, size in enumerate(x.shape) if size > 1]
    if is_reduced != sorted(is_reduced) or size_of(x, axes) != columns or x.type.size != rows * columns:
        return None
    whole = np.broadcast_to(operands[0], (*operands[0].shape[:-1], columns))
    if is_reduce:
        combine = _REDUCERS.get(reducer(node) or "")
        return combine(combine.reduce(whole, axis=-1, keepdims=True), operands[1]) if combine else None
    centred = whole - whole.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True) + node.attributes["epsilon"].value  # type: ignore[attr-defined]
    return centred / np.sqrt(variance) * operands[1] + operands[2]
