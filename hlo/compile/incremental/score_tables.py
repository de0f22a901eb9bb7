"""The changes of a packed attention's scores as tables, found by evaluating them for every query and every key."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.masks import IS_NEUTRAL, goes_by_distance, is_hidden
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.signature import KEY, LENGTH, POSITION, Reading
from hlo.compile.incremental.tabulate import Tabulator
from hlo.ir.graph import Node, Value
from hloserve.model.kernels.scores import ScoreChange

_MOST_PAIRS = 2**24  # In a table that has an entry for each head, query and key.
_MOST_CASES = 2**33  # Of a length, a head, a query and a key, that are evaluated to prove that padding is hidden.


class ScoreTables(NamedTuple):
    """See `Kernels.packed_attention` for the tables, and `PackedSpec` for the rest."""

    changes: list[ScoreChange]
    before: int | None
    after: int | None


def tabulate_scores(
    node: Node, changes: Sequence[ScoreChange], arguments: Sequence[Value], reading: Reading, tabulator: Tabulator
) -> ScoreTables:
    """`arguments` are those of one token's graph."""
    rows = _Rows(changes, arguments, reading.length, tabulator)
    if node.number("slots") != reading.length:
        raise NotIncrementalError(node, "this attention has keys that are no token's")
    if reading.is_padded or LENGTH in tabulator.inputs_of(rows.tensors):
        if rows.heads * reading.length**3 > _MOST_CASES:
            raise NotIncrementalError(node, "the mask of this attention is too large to be tried at every length")
        is_same, hides_padding = rows.at_every_length()
        if not is_same or (reading.is_padded and not hides_padding):
            raise NotIncrementalError(node, "the length or the padding may change the result of this attention")

    distances = np.arange(1 - reading.length, reading.length)
    tables = rows.by_distance()
    if tables is None:
        if rows.heads * reading.length**2 > _MOST_PAIRS:
            raise NotIncrementalError(node, "the mask of this attention is irregular, and too large for a table")
        tables, distances = rows.by_pair(), rows.places - rows.places[:, None]
    tabled = rows.filled(tables)
    hidden = np.broadcast_to(is_hidden(tabled, (1, *distances.shape)), (rows.heads, *distances.shape))
    if hidden[:, distances == 0].any():
        raise NotIncrementalError(node, "this attention hides a token from itself")
    seen = distances[~hidden.all(axis=0)]
    reach = (int(each) if each < reading.length - 1 else None for each in (-seen.min(), seen.max()))
    kept = [x for x in tabled if not np.all(IS_NEUTRAL[x.name](x.number if x.tensor is None else x.tensor))]
    return ScoreTables(kept, *reach)


class _Rows:
    """Evaluates the changes' tensors for one query at a time, each as [heads or 1, keys]."""

    def __init__(
        self, changes: Sequence[ScoreChange], arguments: Sequence[Value], context: int, tabulator: Tabulator
    ) -> None:
        self._changes, self._arguments, self._tabulator = changes, arguments, tabulator
        self.tensors = [each.tensor for each in changes if each.tensor]
        self.heads = max((each.type.size for each in self.tensors), default=1)
        self.places, self._context = np.arange(context, dtype=np.int32), np.int32(context)

    def filled(self, tensors: Sequence[Any]) -> list[ScoreChange]:
        found = iter(tensors)
        return [each._replace(tensor=each.tensor and next(found)) for each in self._changes]

    def by_pair(self) -> list[np.ndarray]:
        return self._run(lambda row: jax.vmap(lambda query: row(query, self._context), out_axes=1)(self.places))

    def by_distance(self) -> list[np.ndarray] | None:
        """None if any depends on more than the distance."""
        last, (position, key) = self._context - 1, (self._arguments[each] for each in (POSITION, KEY))

        def join(row: Callable[..., list[jax.Array]]) -> list[jax.Array]:
            ends = zip(row(last, self._context), row(np.int32(0), self._context), strict=True)
            return [jnp.concatenate([earlier[:, :-1], later], axis=1) for earlier, later in ends]

        def agrees(row: Callable[..., list[jax.Array]]) -> jax.Array:
            def for_query(query: jax.Array) -> jax.Array:
                parts = (jax.lax.dynamic_slice_in_dim(each, last - query, len(self.places), 1) for each in tables)
                return jnp.array([(x == y).all() for x, y in zip(parts, row(query, self._context), strict=True)]).all()

            return jax.lax.map(for_query, self.places).all()

        if not self.tensors:
            return []
        tables, counts = self._run(join), dict.fromkeys((position, key), len(self.places))
        is_known = LENGTH not in self._tabulator.inputs_of(self.tensors)
        is_regular = is_known and goes_by_distance(self.tensors, counts, self._tabulator)
        return tables if is_regular or self._run(agrees) else None

    def at_every_length(self) -> tuple[bool, bool]:
        """Whether a text's own keys are treated alike at every length, and whether those of its padding are hidden."""

        def survey(row: Callable[..., list[jax.Array]]) -> jax.Array:
            def for_query(query: jax.Array) -> jax.Array:
                longest = row(query, self._context)

                def for_length(length: jax.Array) -> jax.Array:
                    own, is_inside = row(query, length), self.places < length
                    are_same = [((x == y) | ~is_inside).all() for x, y in zip(own, longest, strict=True)]
                    hides = (is_hidden(self.filled(own), (1, len(self.places))) | is_inside).all()
                    return jnp.stack([jnp.array(are_same, bool).all(), hides]) | (query >= length)

                return jax.vmap(for_length)(jnp.asarray(self.places) + 1).all(axis=0)

            return jax.lax.map(for_query, self.places).all(axis=0)

        is_same, hides_padding = self._run(survey).tolist()
        return is_same, hides_padding

    def _run(self, function: Callable[..., Any]) -> Any:
        """`function` takes one from a query and a length to the tensors."""
        variables = [self._arguments[each] for each in (POSITION, LENGTH, KEY)]

        def with_rows(evaluate: Callable[..., Any], keys: jax.Array) -> Any:
            def row(query: jax.Array, length: jax.Array) -> list[jax.Array]:
                def for_key(key: jax.Array) -> list[jax.Array]:
                    return [x.reshape(-1) for x in evaluate(dict(zip(variables, (query, length, key), strict=True)))]

                return jax.vmap(for_key, out_axes=1)(keys)

            return function(row)

        return self._tabulator.run(self.tensors, with_rows, self.places)
