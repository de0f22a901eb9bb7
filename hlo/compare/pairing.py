"""Pairs the arguments and the results of two functions: by name where both have names, and otherwise by position."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compare.side import LoadedFunction, Parameter, Side, Source
from hlo.formats.inputs import by_located_names, listing, match_inputs
from hlo.formats.program import Function, Slot, by_key
from hlo.ir.support import first_unsupported
from hlo.ir.tensors import ANY, TensorType
from hloserve.model.errors import InputError, about


class Output(NamedTuple):
    """A result of both functions, with its index in each."""

    name: str
    left: int
    right: int


@dataclass(frozen=True)
class Pairing:
    """Two functions ready to be compared: paired arguments share one source of values."""

    left: Side
    right: Side
    outputs: list[Output]
    assumed: list[str]
    differing_weights: list[str]  # Those that both modules hold under one name, with other values.

    def check_runnable(self, files: Sequence[str]) -> None:
        for side, file in zip((self.left, self.right), files, strict=True):
            if problem := first_unsupported(side.graph, "cpu"):
                raise InputError(f"{file}: {problem}")


class OpenSizes(NamedTuple):
    """The sizes to use where both functions leave one open, in place of an example's."""

    first: int | None = None  # Of a tensor with several axes, which is mostly its batch.
    others: int | None = None


def pair(
    functions: Sequence[Function], files: Sequence[str], inputs: Mapping[str, np.ndarray], sizes: OpenSizes
) -> Pairing:
    """Loads two functions and pairs their arguments and results. `inputs` are the arrays that the user gave."""
    given, assumed = _match_given(functions, inputs), list[str]()
    loaded: list[LoadedFunction] = []
    for function, other, file, arrays in zip(functions, functions[::-1], files, given, strict=True):
        with about(file):
            types = _fixed_types(function, other, arrays, sizes, assumed)
            loaded.append(LoadedFunction(function, types, loaded[0].graph.context if loaded else None))
    left, right = loaded
    pairs, outputs = _pair_parameters(left, right, assumed), _pair_outputs(*functions)
    if hoisted := max(side.hoisted_constants for side in loaded):
        assumed.append(
            f"the {hoisted} constants that JAX made arguments, and whose values the files leave out, are the same in "
            "both; jax.export keeps them"
        )
    _unshard(loaded, pairs, outputs, files, assumed)

    for side, arrays in zip(loaded, given, strict=True):
        for parameter in side.parameters:
            if parameter.slot and (array := arrays.get(parameter.slot.name)) is not None:
                if array.shape != parameter.source.type.shape:
                    raise InputError(f"the given {parameter.slot.name} is one device's tile, not the whole tensor")
                parameter.source.read = partial(np.asarray, array)
    for ours, theirs in pairs:
        if not (ours.source.is_own and theirs.source.is_own):
            if not _is_compatible(ours.source.type, theirs.source.type):
                raise InputError(
                    f"the arguments cannot be paired: {ours.label} in {files[0]} is {theirs.label} in {files[1]}"
                )
            ours.source = theirs.source = _joined(ours.source, theirs.source)
    sides = _share_elided(left.side(), right.side(), assumed)
    first, second = _share_weights(*sides)
    names = {source.name for source in first.sources if source.is_own and source not in second.sources}
    differing = [each.name for each in right.parameters if each.name in names and each.source in second.sources]
    return Pairing(first, second, outputs, list(dict.fromkeys(assumed)), differing)


def _match_given(functions: Sequence[Function], inputs: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """The user's arrays that each function takes. One that only one takes reaches the other through the pairing."""
    given: list[dict[str, np.ndarray]] = [{}, {}]
    for key, array in inputs.items():
        errors = []
        for function, arrays in zip(functions, given, strict=True):
            try:
                matched = match_inputs(function.inputs, by_located_names(function, {key: array}), function.unused)
                arrays |= {name: np.asarray(each) for name, each in matched.items()}
            except InputError as error:  # An error from a function that knows the name says more, and sorts first.
                errors.append((key not in by_key(function.inputs), str(error)))
        if len(errors) == len(functions):
            raise InputError(min(errors)[1])
    return given


def _fixed_types(
    function: Function, other: Function, given: Mapping[str, np.ndarray], sizes: OpenSizes, assumed: list[str]
) -> dict[str, TensorType]:
    """The input types with every size fixed: to that of the user's array, or the other module's, or an example's."""
    types, theirs = function.example(), by_key(other.inputs)
    for slot in function.inputs:
        counterpart = theirs.get(slot.name) or theirs.get(slot.place)
        if slot.name in given:
            types[slot.name] = slot.type._replace(shape=given[slot.name].shape)
        elif not slot.type.is_static:
            rank = len(slot.type.shape)
            fixed = counterpart.type.shape if counterpart and len(counterpart.type.shape) == rank else [ANY] * rank
            wanted = [(sizes.others if axis or rank == 1 else sizes.first) or ANY for axis in range(rank)]
            choices = zip(slot.type.shape, fixed, wanted, types[slot.name].shape, strict=True)
            types[slot.name] = slot.type._replace(shape=tuple(next(x for x in each if x != ANY) for each in choices))
            assumed.append(f"{slot.name} has dynamic sizes, and was compared as {list(types[slot.name].shape)}")
    return types


def _pair_parameters(
    left: LoadedFunction, right: LoadedFunction, assumed: list[str]
) -> list[tuple[Parameter, Parameter]]:
    """Pairs by name what has the same name, and the rest by position."""
    ours, theirs = _by_name(left.parameters), _by_name(right.parameters)
    pairs = [(ours[name], theirs[name]) for name in ours if name in theirs]
    paired = {parameter for each in pairs for parameter in each}
    rest = [[each for each in side.parameters if each not in paired] for side in (left, right)]
    # A module's own weights need no partner. But a module without any takes them as arguments.
    unknown = [sorted((each for each in side if not each.source.is_own), key=_position) for side in rest]
    used = [list(filter(left.uses, unknown[0])), list(filter(right.uses, unknown[1]))]
    for first, second in (unknown, rest, used):
        if len(first) == len(second):
            by_position = list(zip(first, second, strict=True))
            if renamed := [f"{a.name} with {b.name}" for a, b in by_position if a.name and b.name]:
                assumed.append(f"arguments with different names were paired by position: {some_of(renamed)}")
            return pairs + by_position
    lists = [f"{len(side)} ({some_of([each.label for each in side])})" if side else "none" for side in unknown]
    beyond = f"beyond the {len(pairs)} with the same name, " if pairs else ""
    raise InputError(f"the arguments cannot be paired: {beyond}the left takes {lists[0]}, and the right {lists[1]}")


def _position(parameter: Parameter) -> int:
    """The parameter's position as callers pass it. A bundle's module may take it elsewhere."""
    return int(parameter.slot.place.rpartition("_")[2]) if parameter.slot else -1


def _by_name(parameters: Sequence[Parameter]) -> dict[str, Parameter]:
    counts = Counter(each.name for each in parameters)
    return {each.name: each for each in parameters if each.name and counts[each.name] == 1}


def _pair_outputs(left: Function, right: Function) -> list[Output]:
    ours, theirs = ([slot.name for slot in function.outputs] for function in (left, right))
    if len(ours) != len(theirs):
        raise DifferentResultsError(left.outputs, right.outputs)
    is_named = set(ours) == set(theirs)
    return [Output(name, index, theirs.index(name) if is_named else index) for index, name in enumerate(ours)]


class DifferentResultsError(Exception):
    """The two functions return different numbers of results."""

    def __init__(self, left: Sequence[Slot], right: Sequence[Slot]) -> None:
        super().__init__(f"the left returns {listing(left)}, and the right {listing(right)}")


def _unshard(
    loaded: Sequence[LoadedFunction],
    pairs: Sequence[tuple[Parameter, Parameter]],
    outputs: Sequence[Output],
    files: Sequence[str],
    assumed: list[str],
) -> None:
    """Unshards both functions. One that takes a single device's tiles learns the whole shapes from the other."""
    partners = dict(pairs) | {theirs: ours for ours, theirs in pairs}
    orders = [[each.right for each in outputs], [each.left for each in sorted(outputs, key=lambda each: each.right)]]
    is_known = not all(side.takes_tiles for side in loaded)
    for side, other, order, file in zip(loaded, loaded[::-1], orders, files, strict=True):
        arguments = [partners[each].source.type.shape if each in partners else None for each in side.parameters]
        results = [other.graph.results[index].shape for index in order]
        with about(file):
            side.unshard(arguments if is_known else (), results if is_known else ())
        if side.takes_tiles and is_known:
            assumed.append(
                f"{file} is one device's program; where it does not say, devices hold tiles in row-major order"
            )


def _is_compatible(left: TensorType, right: TensorType) -> bool:
    kinds = [(each.is_float, each.is_inexact) for each in (left, right)]
    return left.shape == right.shape and kinds[0] == kinds[1]


def _joined(left: Source, right: Source) -> Source:
    """One source for two paired arguments. If it is drawn, its values are exact in both their types."""
    known = right if right.read and not left.read else left
    narrower = min(left.type, right.type, key=lambda type: (type.dtype != bool, type.dtype.itemsize))
    return replace(known, type=known.type if known.read else narrower, dtypes=[left.type.dtype, right.type.dtype])


def _share_elided(left: Side, right: Side, assumed: list[str]) -> tuple[Side, Side]:
    """Pairs the constants whose values the two files leave out, in order."""
    if not left.elided and not right.elided:
        return left, right
    pairs = list(zip(left.elided, right.elided, strict=False))
    if len(left.elided) != len(right.elided) or not all(_is_compatible(a.type, b.type) for a, b in pairs):
        raise InputError(
            f"the values of {len(left.elided)} constants of the left and {len(right.elided)} of the right were elided, "
            "and they cannot be paired; export both as bytecode"
        )
    assumed.append(f"the {len(pairs)} constants whose values the files leave out are the same in both, in order")
    shared: dict[Source, Source] = {}
    for ours, theirs in pairs:
        shared[ours] = shared[theirs] = _joined(ours, theirs)
    return _with_sources(left, shared), _with_sources(right, shared)


def _share_weights(left: Side, right: Side) -> tuple[Side, Side]:
    """Makes one source of two weights that are equal, or of which one is the other rounded. The wider is kept."""
    shared: dict[Source, Source] = {}
    ours = [each for each in left.sources if each.is_own and each not in right.sources]
    heads = {each: _head(each) for each in ours}
    for theirs in (each for each in right.sources if each.is_own and each not in left.sources):
        head = _head(theirs)
        alike = [each for each in ours if each.type.shape == theirs.type.shape and is_rounding_of(heads[each], head)]
        for each in sorted(alike, key=lambda each: (each.name != theirs.name, each in shared)):
            if each.read and theirs.read and is_rounding_of(each.read(), theirs.read()):
                shared[theirs] = shared.setdefault(each, max(each, theirs, key=lambda x: x.type.dtype.itemsize))
                break
    return _with_sources(left, shared), _with_sources(right, shared)


def _head(source: Source) -> np.ndarray:
    """A weight's first few values, which rule out most candidates cheaply."""
    assert source.read
    return source.read().flat[:16]


def is_rounding_of(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the narrower is exactly what the wider rounds to."""
    narrow, wide = sorted((first, second), key=lambda array: array.itemsize)
    if jnp.issubdtype(narrow.dtype, jnp.floating) and narrow.itemsize > 1:
        with np.errstate(over="ignore"):
            return wide.astype(narrow.dtype, order="C").tobytes() == narrow.tobytes()
    return bool(np.array_equal(narrow, wide))


def _with_sources(side: Side, replacements: Mapping[Source, Source]) -> Side:
    return replace(side, sources=[replacements.get(each, each) for each in side.sources])


def some_of(items: Sequence[str]) -> str:
    """The first three items, and a count of the others."""
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
