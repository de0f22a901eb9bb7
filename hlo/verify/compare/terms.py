"""Checks the masks, RoPE's factors and every other term at all positions. The trials run only a few of those."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hlo.ir.dimensions import index_limits
from hlo.ir.graph import LAYOUT, LOOKUPS, ancestors
from hlo.verify.compare.laws import is_index, is_rotation, laws_between, rotation_laws
from hlo.verify.compare.masks import find_mask_fault
from hlo.verify.compare.sweep import POSITION_ROLES, Sweep, sample_starts, starts_to_check
from hlo.verify.finding import MismatchError
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.origins import Origins, Term


def check_terms(origins: Origins) -> None:
    """Raises MismatchError if a term is not the model's at some position in the module's own range."""
    signature, terms = origins.binding.signature, _varying(origins)
    others = _check_masks(origins, terms, signature.starts)
    _check_over_starts(origins, others, signature.starts)
    if choosing := _distinct(origins, (x for x in others if origins.depends_on(x.value, "logit_position"))):
        sweep, indices = Sweep(origins, [each.value for each in choosing]), range(signature.length)
        _check_laws(origins, choosing, lambda index: sweep(signature.starts[-1], index), indices, indices)


def check_past_range(origins: Origins) -> None:
    """For a module that takes positions: checks them past its cache or its length, up to the context.

    Slots and tables end, so the terms that need those cannot be checked further.
    """
    signature, terms = origins.binding.signature, _varying(origins)
    switch = signature.config.long_after or np.inf  # Past it, LongRoPE goes by a text's length, not by the position.
    end = min(origins.context, table_rows(origins), switch if switch >= signature.slots else np.inf)
    if len(starts := range(signature.starts[0], int(end) - signature.length + 1)) <= len(signature.starts):
        return
    if signature.slots == signature.length and not signature.find("keys"):
        moving = {each.place.block for each in terms if _is_mask(each) and _moves(origins, each)}
        others = _check_masks(origins, [x for x in terms if not _is_mask(x) or x.place.block in moving], starts)
    else:
        rotations = {each.value for each in terms if each.after == "wq"}
        others = [each for each in terms if each.after not in ("wk", "wv", "scores") or each.value in rotations]
    _check_over_starts(origins, others, starts)


def check_longer(short: Origins, long: Origins) -> None:
    """For a symbolic length: checks that the long text has the short one's operations, and terms that extend its."""
    length, pairs = long.binding.signature.length, _paired_terms(short, long)
    others = {each.value for each in _check_masks(long, _varying(long), long.binding.signature.starts)}
    _check_over_starts(long, [each for each in _varying(long) if each.value in others], long.binding.signature.starts)
    starts = [each.binding.signature.starts[0] for each in (short, long)]
    for before, term in pairs:
        if (number := short.ranges[before.value].number) is not None and number == long.ranges[term.value].number:
            continue
        (old,) = Sweep(short, [before.value])(starts[0])
        if _is_mask(term) and term.value not in others and not long.ranges[term.value].is_point:
            rows = (int(np.argmax(term.value.shape)), 1) if term.value.shape else None
            extends = Sweep(long, [term.value], rows)(starts[1])[0].flat[0] in old
        else:
            (new,) = Sweep(long, [term.value])(starts[1])
            laws = rotation_laws(long, term, {starts[1]: new}) if is_rotation(term) and old.std() else ()
            extends = _extends(old, new, is_index(term)) or any(law(starts[1], new) for law in laws)
        if not extends:
            raise _unlike(long, term, f"in a text of {starts[1] + length} tokens")


def table_rows(origins: Origins) -> float:
    """The fewest rows of a table that RoPE's factors or a mask are looked up in by position. Infinite if none is."""
    signature, rows = origins.binding.signature, [np.inf]
    for node in ancestors(each.value for each in _varying(origins) if is_rotation(each) or _is_mask(each)):
        for operand, index in enumerate(node.operands if node.name in LOOKUPS else ()):
            if not (limits := index_limits(node, operand)):
                continue
            if origins.depends_on(index, *POSITION_ROLES):
                rows.append(max(limits) + (signature.length - 1) * (index.type.size < signature.length))
            elif signature.length in index.shape and origins.ranges[index].high >= signature.length - 1:
                rows.append(max(limits))
    return min(rows)


def _varying(origins: Origins) -> list[Term]:
    return [each for each in origins.terms if not origins.ranges[each.value].is_point]


def _is_mask(term: Term) -> bool:
    return term.after == "scores"


def _moves(origins: Origins, term: Term) -> bool:
    return origins.depends_on(term.value, *POSITION_ROLES)


def _distinct(origins: Origins, terms: Iterable[Term]) -> list[Term]:
    """The first of the terms that must obey the same laws. Layers share most of theirs."""
    layers, found = origins.binding.signature.config.layers, dict[tuple, Term]()
    for term in terms:
        key = term.value, term.node.name, term.operand, term.after, layers[term.place.block.layer or 0]
        found.setdefault(key, term)
    return list(found.values())


def _check_masks(origins: Origins, terms: Sequence[Term], starts: range) -> list[Term]:
    """Checks each block's mask, and returns the terms that are left."""
    binding, by_block = origins.binding, defaultdict[Block, list[Term]](list)
    for term in filter(_is_mask, terms):
        by_block[term.place.block].append(term)
    left, faults = [each for each in terms if not _is_mask(each)], {}
    for block, own in by_block.items():
        own, window = _distinct(origins, own), binding.signature.config.layers[block.layer or 0].window
        if (key := (tuple((each.value, each.node.name) for each in own), window)) not in faults:
            faults[key] = find_mask_fault(origins, own, window, starts)
        if not (fault := faults[key]):
            continue
        # Scores in tiles, or with the tokens' axis merged into another, may have the right mask in another layout.
        scores, sizes = block["scores"], binding.sizes
        if len(scores.nodes) == 1 and (sizes.length == 1 or sizes.length in scores.node.result.shape):
            raise origins.mismatch(fault.term.node, fault.message, fault.start)
        left += own
    return left


def _check_over_starts(origins: Origins, terms: Sequence[Term], starts: range) -> None:
    if len(starts) > 1 and (moving := _distinct(origins, (each for each in terms if _moves(origins, each)))):
        values = [each.value for each in moving]
        _check_laws(origins, moving, Sweep(origins, values), starts, starts_to_check(origins, values, starts))


def _check_laws(
    origins: Origins, terms: Sequence[Term], at: Callable[[int], list[np.ndarray]], whole: range, steps: Sequence[int]
) -> None:
    """Requires that each term obeys one law at all the steps, which are of the `whole` range."""
    sampled, laws = {step: at(step) for step in sample_starts(whole)}, []
    for index, term in enumerate(terms):
        samples = {step: values[index] for step, values in sampled.items()}
        laws.append(
            [*laws_between(term, samples), *(rotation_laws(origins, term, samples) if is_rotation(term) else ())]
        )
    for step in steps:
        for term, own, value in zip(terms, laws, sampled.get(step) or at(step), strict=True):
            own[:] = [law for law in own if law(step, value)]
            if not own:
                raise _unlike(origins, term, f"for the tokens from position {step}", step)


def _paired_terms(short: Origins, long: Origins) -> list[tuple[Term, Term]]:
    """The distinct terms of the long text, each with the short one's at the same place."""
    nodes = [[node for node in each.nodes if node.name not in LAYOUT] for each in (short, long)]
    for before, node in zip(*nodes, strict=False):
        if (before.name, before.origin.site) != (node.name, node.origin.site):
            raise long.mismatch(node, f"from here a text of {long.binding.signature.reach} tokens has other operations")
    terms = [[term for term in each.terms if term.node.name not in LAYOUT] for each in (short, long)]
    pairs = {term: before for before, term in zip(*terms, strict=True)}
    return [(pairs[term], term) for term in _distinct(long, pairs)]


def _extends(old: np.ndarray, new: np.ndarray, is_index: bool) -> bool:
    """Whether a term is the same at a greater length, or is an index that goes on counting."""
    if old.ndim != new.ndim:
        return False
    grown = [axis for axis in range(new.ndim) if new.shape[axis] != old.shape[axis]]
    if is_index:  # Where it begins is a linear function of the sizes, as `OpenLength` has checked.
        return not any(np.diff(new, 2, axis).any() for axis in grown)
    first = old[tuple(slice(1 if axis in grown else None) for axis in range(old.ndim))]
    return all(np.array_equal(each, np.broadcast_to(first, each.shape), equal_nan=True) for each in (old, new))


def _unlike(origins: Origins, term: Term, where: str, start: int = 0) -> MismatchError:
    made = f" from line {term.value.node.line}" if term.value.node else ""
    return origins.mismatch(term.node, f"{where}, what this {term.node.name} takes{made} is not the model's", start)
