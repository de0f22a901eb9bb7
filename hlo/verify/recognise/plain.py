"""Brings a module to the form that is recognised: one device, no loops, and an argument for each weight and cache."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hlo.formats.program import Weight
from hlo.ir.builder import Builder, without_effects
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.module import Module
from hlo.ir.passes.fold import merge_repeats
from hlo.ir.passes.lift import lift
from hlo.ir.passes.pipeline import MAX_COMPARED, fix_sizes, flatten, straighten
from hlo.ir.passes.specialise import has_open_sizes
from hlo.ir.passes.split import Part, split, unsplit
from hlo.ir.passes.unshard import takes_tiles
from hlo.ir.slice import constant_array
from hlo.ir.support import first_unsupported
from hlo.ir.tensors import ANY, OPAQUE
from hlo.verify import flax_model
from hlo.verify.signature import Signature
from hloserve.model.errors import InputError

_MAX_SIZE_CHOICES = 81
# XLA's own spellings of operations that StableHLO lacks. No other custom call is ever run.
_PURE_CALLS = frozenset({"mhlo.erf", "mhlo.tan", "mhlo.topk", "TopK"})


@dataclass(frozen=True)
class PlainForm:
    """The plain graph, and where its arguments and results lie in those of the module."""

    graph: Graph
    arguments: list[Part]
    results: list[Part]
    flat: Graph  # Before anything was lifted or split, so with the module's own signature.
    inlined: list[Node]  # The constants that hold weights. They count as arguments, after the module's own.
    passes: list[str]  # The names of the passes that changed the graph.
    own_weights: Mapping[int, Weight] = field(default_factory=dict)  # By the module's arguments.

    def describe(self, index: int) -> str:
        """One of the plain graph's arguments, as the user knows it."""
        part, type = self.arguments[index], self.graph.arguments[index].type
        beyond = part.whole - len(self.flat.arguments)
        whole = f"argument {part.whole}" if beyond < 0 else f"the constant on line {self.inlined[beyond].line}"
        return f"{'a part of ' if part.bands else ''}{whole} ({type})"

    def whole_argument(self, part: Part) -> Value:
        """The module's argument, or the inlined constant, that a part was taken from."""
        beyond = part.whole - len(self.flat.arguments)
        return self.flat.arguments[part.whole] if beyond < 0 else self.inlined[beyond].result

    @cached_property
    def weights(self) -> dict[int, Weight]:
        """The weights that came with the module, by the plain graph's arguments. Some may lack their values."""
        wholes = dict(self.own_weights)
        for index, node in enumerate(self.inlined, len(self.flat.arguments)):
            missing = "its values were elided" if node.is_elided else None
            wholes[index] = Weight(node, node.result.type, partial(constant_array, node), missing)

        def piece(part: Part, index: int) -> Weight:
            whole, type = wholes[part.whole], self.graph.arguments[index].type
            own = replace(whole, key=(whole.key, part.bands), type=type, blocks=None, parts=(), is_file=False)
            return replace(own, read=lambda: part.of(whole.read())) if part.bands else whole

        return {index: piece(part, index) for index, part in enumerate(self.arguments) if part.whole in wholes}

    def lower(self, signature: Signature) -> str:
        """The Flax model as StableHLO text, with the module's own arguments and results."""

        def model(*arrays: jax.Array) -> list[jax.Array]:
            wholes = [*arrays, *(jnp.asarray(np.array(constant_array(node))) for node in self.inlined)]
            outputs = flax_model.forward(signature, [part.of(wholes[part.whole]) for part in self.arguments])
            results = [jnp.zeros(*each.type) for each in self.flat.results]
            for part, output in zip(self.results, outputs, strict=True):
                if part.bands:
                    starts = [int(each[0]) for each in part.indices(results[part.whole].shape)]
                    output = jax.lax.dynamic_update_slice(results[part.whole], output, starts)
                results[part.whole] = output
            return results

        if elided := next((node for node in self.inlined if node.is_elided), None):
            raise InputError(f"line {elided.line}: the values of this constant were elided, so it cannot be emitted")
        return flax_model.lower_function(model, [each.type for each in self.flat.arguments])


def straight_graph(module: Module, shapes: Sequence[tuple[int, ...]] = ()) -> Graph:
    """Straight-line code for one device, with fixed sizes and no side effects."""
    graph = flatten(module, MAX_COMPARED)
    if takes_tiles(graph):
        raise InputError("it is one device's program, and does not say what it holds tiles of; export it before that")
    return without_effects(straighten(_specialise(graph, shapes) if shapes and has_open_sizes(graph) else graph))


def _specialise(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> Graph:
    """Fixes the graph's dynamic sizes.

    JAX passes symbolic sizes as scalar arguments, and does not say of which axes. Each assignment of sizes to them is
    tried, since only the right one fits the shapes.
    """
    symbols = symbol_arguments(graph)
    pairs = (
        pair
        for argument, shape in zip(graph.arguments, shapes, strict=True)
        for pair in zip(argument.shape, shape, strict=True)
    )
    sizes = sorted({size for own, size in pairs if own == ANY}) or [1]

    def with_sizes(choice: Sequence[int]) -> Graph:
        builder = Builder(graph.module)
        values = [builder.argument(each) for each in graph.arguments]
        for index, size in zip(symbols, choice, strict=True):
            values[index] = builder.constant(np.array(size, values[index].type.dtype))
        known = builder.finish(builder.splice(graph, values), graph.line)
        return fix_sizes(replace(known, passes=graph.passes), shapes)

    *choices, last = itertools.islice(itertools.product(sizes, repeat=len(symbols)), _MAX_SIZE_CHOICES)
    for choice in choices:
        with suppress(InputError):
            return with_sizes(choice)
    return with_sizes(last)


def symbol_arguments(graph: Graph) -> list[int]:
    """The scalar arguments in which JAX passes symbolic sizes."""
    attributes = graph.module.entry().attributes
    described = list(map(str, ir.ArrayAttr(attributes["arg_attrs"]))) if "arg_attrs" in attributes else []
    return [index for index, each in enumerate(described) if re.search(r'jax.global_constant = "(?!_platform)', each)]


def make_plain(flat: Graph, weights: Collection[Node] = (), *, can_split: bool = True) -> PlainForm:
    """Gives each weight and cache of a flat graph an argument of its own.

    `weights` are the constants to turn into arguments, beside those whose values were elided.
    """
    chosen = {*weights, *(node for node in flat.nodes if node.is_elided)}
    lifted, inlined = lift(flat, chosen) if chosen else (flat, [])
    _check_supported(lifted)
    graph, arguments, results = split(lifted) if can_split else unsplit(merge_repeats(lifted))
    passes = list(flat.passes)
    if inlined:
        passes.append("lift")
    if any(part.bands for part in (*arguments, *results)):
        passes.append("split")
    return PlainForm(graph, arguments, results, flat, inlined, passes)


def _check_supported(graph: Graph) -> None:
    for node in graph.walk():
        if node.name == "while":
            raise InputError(f"line {node.line}: this loop has no constant trip count, so it cannot be unrolled")
        if node.target is not None and node.target not in _PURE_CALLS:
            raise InputError(f"line {node.line}: what the custom call @{node.target} computes is not known")
    if problem := first_unsupported(graph, "cpu"):
        raise InputError(problem)
    for value in (*graph.arguments, *(result for node in graph.nodes for result in node.results)):
        line = value.node.line if value.node else graph.line
        if value.type == OPAQUE:
            raise InputError(f"line {line}: values of type {value.ir_type} are not supported")
        if not value.type.is_static:
            raise InputError(f"line {line}: {value.ir_type} has a size that depends on the data")
