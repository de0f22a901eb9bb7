"""Checks a block's mask exactly, for every token and every slot, without running the attention around it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlo.ir.graph import Value
from hlo.ir.magnitudes import MASKED
from hlo.verify.compare.sweep import Sweep, starts_to_check
from hlo.verify.recognise.origins import Origins, Term

_BLOCK = 1 << 22  # Elements of a mask that are held at once.
_MOST_LAYOUTS = 24


class MaskFault(NamedTuple):
    term: Term
    message: str
    start: int = 0


class _Layout(NamedTuple):
    """A term's axes for the tokens and for the slots. It has None for one that it does not vary along."""

    tokens: int | None
    slots: int | None


def find_mask_fault(origins: Origins, terms: Sequence[Term], window: int | None, starts: range) -> MaskFault | None:
    """Where the terms that meet a block's scores are not the model's mask.

    Each must have one value for all the slots that a token sees, and one of them must hide each other slot. Sizes may
    coincide, so each reading of their axes is tried.
    """
    readings = filter(_have_one_order, itertools.product(*(_layouts(origins, each.value) for each in terms)))
    first = None
    for layouts in itertools.islice(readings, _MOST_LAYOUTS):
        if not (fault := next(_faults(origins, terms, layouts, window, starts), None)):
            return None
        first = first or fault
    return first or MaskFault(terms[0], "the parts of its mask have their tokens and slots in different orders")


def _have_one_order(layouts: Sequence[_Layout]) -> bool:
    """Whether all have the tokens on the same side. Read the other way, a term on the past would seem to do nothing."""
    return len({row < column for row, column in layouts if row is not None and column is not None}) < 2


def _layouts(origins: Origins, value: Value) -> list[_Layout]:
    """The readings that explain the most axes, with the usual one first."""
    sizes = origins.binding.sizes
    tokens, slots = (
        [*(axis for axis in reversed(range(len(value.shape))) if value.shape[axis] == size > 1), None]
        for size in (sizes.length, sizes.slots)
    )
    layouts = [_Layout(row, column) for column in slots for row in tokens if row is None or row != column]
    return [each for each in layouts if each.count(None) == min(other.count(None) for other in layouts)]


def _faults(
    origins: Origins, terms: Sequence[Term], layouts: Sequence[_Layout], window: int | None, starts: range
) -> Iterator[MaskFault]:
    signature = origins.binding.signature
    length, widest = (
        signature.length,
        max(origins.binding.sizes.slots, *(x.value.type.size // signature.length for x in terms)),
    )
    rows = min(length, max(1, _BLOCK // widest))
    sweeps = [
        Sweep(origins, [term.value], None if rows == length or layout.tokens is None else (layout.tokens, rows))
        for term, layout in zip(terms, layouts, strict=True)
    ]
    # The first token sees itself, so that pair gives the value for a slot that is seen.
    own_slot = int(np.argmax(_key_positions(origins, starts[0]) == starts[0]))
    opens = [_arranged(sweep(starts[0])[0], layout)[0, 0] for sweep, layout in zip(sweeps, layouts, strict=True)]
    opens = [each[min(own_slot, len(each) - 1)] for each in opens]
    firsts = [*range(0, length - rows, rows), length - rows]
    for start, first in itertools.product(starts_to_check(origins, [x.value for x in terms], starts), firsts):
        # Past the module's own range there is no cache, and the slots are the tokens that are passed.
        origin = start if start in signature.starts else 0
        queries, keys = (
            np.arange(origin + first, origin + first + rows, dtype=np.int32),
            _key_positions(origins, origin),
        )
        is_seen = keys <= queries[:, None]
        if window:
            is_seen &= keys > queries[:, None] - window
        is_settled = is_seen
        for term, sweep, layout, open in zip(terms, sweeps, layouts, opens, strict=True):
            values = _arranged(sweep(start, first)[0], layout)
            is_changed = values != open
            if (wrong := is_changed & is_seen).any():
                yield MaskFault(term, _describe(wrong, queries + start - origin, "hides or weighs", "sees"), start)
            is_settled = is_settled | _hides(origins, term, values, is_changed, open).all(axis=0)
        if start in signature.starts and not is_settled.all():
            yield MaskFault(terms[0], _describe(~is_settled[None], queries, "opens", "does not see"), start)


def _key_positions(origins: Origins, start: int) -> np.ndarray:
    """The position of the token in each slot. New tokens may be joined to a cache whose later slots are stale."""
    cached, joined = origins.binding.signature.slots, origins.binding.sizes.slots - origins.binding.signature.slots
    keys = np.arange(cached + joined, dtype=np.int32)
    if joined:
        keys[start:cached], keys[cached:] = np.iinfo(np.int32).max, start + np.arange(joined)
    return keys


def _arranged(values: np.ndarray, layout: _Layout) -> np.ndarray:
    """A term's values as [copies, tokens, slots]."""
    axes = [values.ndim + index if axis is None else axis for index, axis in enumerate(layout)]
    values = np.moveaxis(values[..., None, None], axes, (-2, -1))
    return values.reshape(-1, *values.shape[-2:])


def _hides(origins: Origins, term: Term, values: np.ndarray, is_changed: np.ndarray, open: float) -> np.ndarray:
    """Where the term leaves a slot no weight: by a score far below the others, or by a zero after the exponential."""
    is_weight = term.place.part == "softmax"
    if term.node.name == "select" and term.operand == 0:
        fill = origins.ranges[term.node.operands[2 if open else 1]]
        return is_changed & (fill.high <= MASKED or (is_weight and fill.number == 0))
    if term.node.name == "multiply":
        return is_changed & (values == 0) & is_weight
    return is_changed & (values >= -MASKED if term.node.name == "subtract" else values <= MASKED)


def _describe(is_wrong: np.ndarray, queries: np.ndarray, does: str, should: str) -> str:
    row, slot = np.argwhere(is_wrong.any(axis=0))[0]
    return f"the mask {does} slot {slot} for the token at position {queries[row]}, which in the model {should} it"
