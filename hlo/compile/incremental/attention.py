"""Turns one token's attention into paged attention: its heads, its RoPE, and what is left of its masks."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.calls import Call, Context
from hlo.compile.incremental.elements import Elements, Selection
from hlo.compile.incremental.masks import Masking, read_masks
from hlo.compile.incremental.operations import compute
from hlo.compile.incremental.rotations import Rotation, RotationReader
from hlo.compile.incremental.signature import KEY, POSITION
from hlo.compile.incremental.tabulate import Tabulator
from hlo.ir.graph import Graph, Node, Value, ancestors, constant_values
from hlo.ir.views import view_of
from hloserve.model.kernels.scores import ScoreChange
from hloserve.model.paging import AttentionSpec, Step
from hloserve.model.rope import Mixing


class Attentions:
    """Makes the call of each attention, and lists their specs in the order of their caches."""

    def __init__(
        self, graph: Graph, resident: Collection[Value], by_token: Collection[Value], context: int, tabulator: Tabulator
    ) -> None:
        self.specs: list[AttentionSpec] = []
        self._variables = graph.arguments[POSITION], graph.arguments[KEY]
        self._context, self._tabulator, self._resident = context, tabulator, resident
        self._without_key = constant_values(graph, set(graph.arguments) - {graph.arguments[KEY]})
        self._elements = Elements(resident, tabulator)
        by_position = self._without_key.difference(by_token, resident)
        self._rotations = RotationReader(self._elements, by_position, by_token)
        self._maskings: dict[tuple[object, ...], Masking] = {}

    def call(self, node: Node) -> Call:
        q, k, v, *others = node.operands
        tensors, settings = iter(others), dict[str, Any](node.attributes)
        changes = tuple(x._replace(tensor=x.tensor and next(tensors)) for x in settings["changes"])
        sinks = list(tensors)
        if (key := (changes, node.number("slots"))) not in self._maskings:
            self._maskings[key] = read_masks(node, changes, self._variables, self._context, self._tabulator)
        window, kept = self._maskings[key]
        scale, cap, kept = _without_cap(settings["scale"], kept)

        (size, value_size), heads = (k.shape[2], v.shape[2]), q.shape[0] * q.shape[1]
        q_ids, k_ids, v_ids = (self._elements.ids(x).reshape(-1, x.shape[2]) for x in (q, k, v))
        repeats = repeated_heads(np.hstack([k_ids, v_ids]))
        k_ids, v_ids, rotation = k_ids[::repeats], v_ids[::repeats], None
        turned_q, turned_k = self._rotations.read(q, size), self._rotations.read(k, size, repeats)
        if turned_q and turned_k and turned_q.rotation == turned_k.rotation and size >= value_size:
            q_ids, k_ids, rotation = turned_q.before, turned_k.before, turned_q.rotation
        spec = AttentionSpec(heads, len(k_ids), max(size, value_size), scale, cap, window, bool(sinks), bool(kept))
        index, parts = len(self.specs), [self._elements.selection(each) for each in (q_ids, k_ids, v_ids)]
        self.specs.append(spec)
        factors = self._elements.selection(np.array(rotation.factors)) if rotation else None
        compact = [each._replace(tensor=each.tensor and for_each_head(each.tensor)) for each in kept]
        needed = self._inputs_of([each.tensor for each in compact if each.tensor])
        inputs = list(dict.fromkeys([*(x for each in (*parts, factors) if each for x in each.values), *needed, *sinks]))

        def run(context: Context, *given: jax.Array) -> list[jax.Array]:
            arrays, step, tokens = dict(zip(inputs, given, strict=True)), context.batch.steps[index], context.tokens

            def take(selection: Selection) -> jax.Array:
                taken = [
                    arrays[x] if x not in self._resident else jnp.broadcast_to(arrays[x], (tokens, *x.shape))
                    for x in selection.values
                ]
                return selection.take(taken, tokens)

            def make_attend() -> object:
                mixing = (
                    context.shared(rotation, lambda: _mixing(rotation, take(factors))) if rotation and factors else None
                )
                changed = partial(self._changes, compact, {x: arrays[x] for x in needed}, step, context.batch.whole)
                return context.kernels.attention(step, spec, mixing, changed if kept else None)

            def heads_of(selection: Selection, own_size: int) -> jax.Array:
                x = jax.lax.reshape(take(selection), (tokens, len(selection.places) // own_size, own_size))
                return x if own_size == spec.head_dim else jnp.pad(x, [(0, 0), (0, 0), (0, spec.head_dim - own_size)])

            attend = context.shared((spec, rotation, tuple(compact)), make_attend)
            operands = *map(heads_of, parts, (size, size, value_size)), context.caches.pages[index]
            mixed, context.caches.pages[index] = attend(*operands, *(arrays[each].reshape(-1) for each in sinks))
            return [mixed if value_size == spec.head_dim else mixed[..., :value_size]]

        return Call(inputs, node.results, run, has_cache=True, takes_rows=False)

    def _inputs_of(self, tensors: Sequence[Value]) -> list[Value]:
        """The values that the tensors are computed from, and that are the same for every key."""
        nodes = ancestors(tensors, stop=self._without_key)
        values = (*tensors, *(operand for node in nodes for operand in node.operands))
        return [each for each in dict.fromkeys(values) if each in self._without_key]

    def _changes(
        self, changes: Sequence[ScoreChange], arrays: dict[Value, jax.Array], step: Step, whole: Step, places: jax.Array
    ) -> list[ScoreChange]:
        """See `PagedChanges`."""
        tensors = [each.tensor for each in changes if each.tensor]
        resident = {value: array for value, array in arrays.items() if value in self._resident}
        own = [value for value in arrays if value not in resident]

        def for_token(first: jax.Array, *given: jax.Array) -> list[jax.Array]:
            known = resident | dict(zip(own, given, strict=True))

            def for_key(key: jax.Array) -> list[jax.Array]:
                return [each.reshape(-1) for each in compute(tensors, known | {self._variables[1]: key})]

            return jax.vmap(for_key, out_axes=1)(first + places)

        found = iter(
            jax.vmap(for_token)(whole.positions - step.positions, *(arrays[each] for each in own)) if tensors else ()
        )
        return [each._replace(tensor=each.tensor and next(found)) for each in changes]


def repeated_heads(heads: np.ndarray) -> int:
    """How many neighbouring heads are one and the same, as in grouped-query attention."""
    counts = (count for count in range(len(heads), 0, -1) if not len(heads) % count)
    return next(count for count in counts if np.array_equal(heads, heads[::count].repeat(count, axis=0)))


def for_each_head(tensor: Value) -> Value:
    """A tensor of the scores' changes, or the one number that it has for all heads."""
    base = view_of(tensor).base
    return base if base.type.size == 1 else tensor


def _without_cap(scale: float, changes: list[ScoreChange]) -> tuple[float, float | None, list[ScoreChange]]:
    """The scale, the cap and the other changes, if the first of them are a soft cap."""
    if len(changes) >= 2 and changes[0].name == "tanh":
        name, tensor, cap = changes[1]
        if name == "multiply" and not tensor and cap > 0:
            return scale * cap, cap, changes[2:]
    return scale, None, changes


def _mixing(rotation: Rotation, factors: jax.Array) -> Mixing:
    signed = factors * np.array(rotation.signs, np.float32)
    return Mixing(signed.reshape(len(signed), 2, -1), rotation.partners)
