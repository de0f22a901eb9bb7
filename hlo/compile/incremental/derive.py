"""Derives the engine's step from the graph of a language model, which computes a whole text or has its own cache.

1. `signature` calls the function with stand-ins for its inputs, whose meanings `roles` has found.
2. The graph is made canonical, and its norms and attentions are raised as they are for tuning.
3. `tokens` follows the token axis, and writes the graph of one token.
4. `program` makes calls of the kernels of that, for a step's flat list of tokens.

Nothing here knows an architecture. Each stage proves what it needs or names the line that stands in the way.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hlo.compile.incremental.loops import mark_token_loops
from hlo.compile.incremental.mixtures import skip_unchosen
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.program import StepCalls
from hlo.compile.incremental.roles import Inputs
from hlo.compile.incremental.signature import INPUTS, TOKENS, Reading, Signature, input_types, with_signature
from hlo.compile.incremental.tabulate import Tabulator
from hlo.compile.incremental.tokens import one_token
from hlo.compile.incremental.weights import Weights
from hlo.compile.incremental.writes import as_slices, first_row
from hlo.compile.lowering.residents import Residents, Source
from hlo.compile.raising.attention import raise_attention
from hlo.compile.raising.experts import raise_experts
from hlo.compile.raising.guards import drop_dead_guards
from hlo.compile.raising.layouts import sink_layouts, sink_row_orders
from hlo.compile.raising.linear import raise_products
from hlo.compile.raising.norms import raise_norms
from hlo.compile.raising.softmax import raise_safe_softmaxes, raise_softmaxes
from hlo.compile.rewriter import narrow_type
from hlo.formats.program import Function, Program
from hlo.ir.builder import without_effects
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, ancestors
from hlo.ir.passes.pipeline import canonicalise, fix_sizes, flatten
from hlo.ir.tensors import ANY
from hlo.ir.views import scalar_of
from hlo.ir.workarounds import with_workarounds
from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.errors import InputError

OPEN_CONTEXT = 4096  # For a symbolic length that has no bound.
_UNBOUNDED = 2**24  # A module that takes this many tokens is taken to have no bound.
_RAISINGS = (raise_norms, sink_row_orders, raise_softmaxes, raise_safe_softmaxes, drop_dead_guards, sink_layouts)


class Derivation(NamedTuple):
    program: StepCalls
    tensors: Mapping[str, StoredTensor]  # Its weights.
    signature: Signature  # What it was derived from.


def derive_program(
    program: Program, inputs_of: Callable[[Function], Inputs], max_context: int | None = None
) -> tuple[Function, Inputs, Derivation]:
    """Derives the step of the function that has the longest context, such as a decode beside its prefill."""
    failures, candidates = list[InputError](), []
    for function in program.functions.values():
        try:
            candidates.append((function, inputs_of(function)))
        except InputError as error:
            failures.append(error)
    # Of those that have no cache, the entry function is the model, and the others are its length buckets.
    entry = program.find_entry()
    candidates.sort(
        key=lambda each: (_may_have_cache(each[1]), each[0] is entry, each[1].tokens.type.size), reverse=True
    )
    for function, inputs in candidates:
        try:
            return function, inputs, derive(function, inputs, max_context)
        except InputError as error:
            failures.insert(0, error)
            if not _may_have_cache(inputs):
                break
    raise failures[0]


def derive(function: Function, inputs: Inputs, max_context: int | None = None) -> Derivation:
    """Raises NotIncrementalError if an operation stands in the way, and InputError if anything else does.

    A symbolic length is taken as far as `max_context`, or else to its end.
    """
    failures = []
    for reading in _readings(function, inputs, max_context):
        try:
            return _derive(with_signature(function, inputs, reading))
        except InputError as error:
            failures.append(error)
    raise next((each for each in reversed(failures) if isinstance(each, NotIncrementalError)), failures[0])


def _may_have_cache(inputs: Inputs) -> bool:
    return inputs.writes and not {"start", "positions"}.isdisjoint(inputs.roles.values())


def _readings(function: Function, inputs: Inputs, max_context: int | None) -> Iterator[Reading]:
    """The ways to call the function, of which those with the longer context come first."""
    shape, slots = inputs.tokens.type.shape, max_context or OPEN_CONTEXT
    length = shape[-1] if shape else 1
    if _may_have_cache(inputs):
        yield Reading(inputs.lengths[0] if length == ANY else length, has_cache=True, slots=slots)
        if len(shape) == 1 and length != 1:
            yield Reading(1, has_cache=True, slots=slots, is_batch=True)
        if length == 1:
            return
    shortest = inputs.lengths[0] if length == ANY else None
    if length == ANY:
        longest = longest_text(function, inputs, max_context)
        length = min(longest or slots, max_context or _UNBOUNDED)
    if length < 2:
        raise InputError("it takes one token at a time, and has no cache")
    yield Reading(length, has_cache=False, slots=length, shortest=shortest)


def longest_text(function: Function, inputs: Inputs, wanted: int | None) -> int | None:
    """The most tokens that a symbolic length may have, if it has a bound. One beyond `wanted` is not looked for."""
    if inputs.lengths[1] != ANY:
        return inputs.lengths[1]

    def takes(length: int) -> bool:
        types = input_types(function, inputs, Reading(length, has_cache=False, slots=length))
        with suppress(InputError):
            lowered = function.lower(types)
            fix_sizes(flatten(lowered.module), lowered.sizes(types, "cpu"))
            return True
        return False

    if takes(wanted or _UNBOUNDED):
        return None
    # A bound is a number that the module compares its length with, or the size of a table that it slices.
    graph = flatten(function.lower(function.example()).module)
    values = [*graph.arguments, *(node.result for node in graph.nodes if node.name == "constant")]
    numbers = {scalar_of(each) for each in values if each.type.is_integer} | {x for each in values for x in each.shape}
    bounds = sorted(
        {abs(int(x)) + step for x in numbers if x for step in (-1, 0, 1)} & set(range(2, wanted or _UNBOUNDED))
    )
    low, high = 0, len(bounds)
    while low < high:  # By bisection, although a length may also be too short.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if takes(bounds[middle - 1]) else (low, middle - 1)
    return bounds[low - 1] if low else None


class TokenGraph(NamedTuple):
    """The graph of one token, with its products raised."""

    editor: Editor
    weights: Weights
    tabulator: Tabulator


def token_graph(signature: Signature, edit: Callable[[Graph], Graph] | None = None) -> TokenGraph:
    """`edit` may change the canonical graph, before its attentions are raised."""
    reading, given = signature.reading, signature.weights
    # Nothing here is looked up by its content, so the weights need no digests.
    residents = Residents({index: Source(weight.read, digest=lambda: "") for index, weight in given.items()})
    tabulator = Tabulator(residents, INPUTS)
    graph = without_effects(replace(signature.graph, results=signature.graph.results[:1]))
    scope = Scope(frozenset(given), narrow_type(graph))

    graph = mark_token_loops(graph, graph.arguments[TOKENS], reading.length)
    scalars = {index: weight.read() for index, weight in given.items() if weight.type.size == 1}
    graph = canonicalise(graph, scalars, widens=True)
    graph = edit(graph) if edit else graph
    for rewrite in _RAISINGS:
        graph = rewrite(graph, scope)
    graph = raise_attention(first_row(as_slices(graph, tabulator), signature.batch), scope)

    graph = one_token(graph, reading, tabulator)
    _require_written(graph, signature)
    graph = raise_experts(raise_products(graph, scope), scope)
    graph = with_workarounds(skip_unchosen(Editor(graph, scope), tabulator))
    return TokenGraph(Editor(graph, scope), Weights(residents, given), tabulator)


def _derive(signature: Signature) -> Derivation:
    reading, (editor, weights, tabulator) = signature.reading, token_graph(signature)
    slots = [node.number("slots") for node in editor.nodes(["attend"])]
    if reading.has_cache and not slots:
        raise InputError("it has no attention that reads its cache")
    program = StepCalls(editor, min(slots if reading.has_cache else [*slots, reading.length]), weights, tabulator)
    return Derivation(program, weights.tensors, signature)


def _require_written(graph: Graph, signature: Signature) -> None:
    for node in ancestors(graph.results):
        if any(not each.node and each.index in signature.open_caches for each in node.operands):
            raise NotIncrementalError(node, "this reads a part of the cache that its tokens do not write")
