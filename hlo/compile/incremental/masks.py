"""Proves that an attention is causal and finds its window, by evaluating its masks for every query and every key."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.obstacle import NotCausalError, NotIncrementalError
from hlo.compile.incremental.tabulate import Tabulator
from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.magnitudes import HUGE, MASKED
from hloserve.model.kernels.scores import ScoreChange, change_scores

# A key is hidden if a score of up to this size, either way, ends this far below any other.
_SCORE = -MASKED / 10
_UNDERFLOW = -80  # A score this far below another has next to no weight in float32.
_PAIRS_AT_ONCE = 2**18  # So that they stay in the processor's cache.
_SHORT = 4096  # Up to this context, evaluating all pairs takes no longer than finding out whether that is needed.
_LARGEST_OFFSET = 2**29  # No difference of positions with such offsets overflows.
# Whether a change leaves every score as it is, given its tensor or its number.
IS_NEUTRAL: dict[str, Callable[[Any], Any]] = {
    "add": lambda term: term == 0,
    "multiply": lambda factor: factor == 1,
    "maximum": lambda floor: floor <= -HUGE,
    "minimum": lambda ceiling: ceiling >= HUGE,
    "tanh": lambda _: False,
    "keep": lambda is_kept: is_kept != 0,
}


class Masking(NamedTuple):
    """What is left of the changes of an attention's scores, for a kernel that hides the later keys itself."""

    window: int | None
    changes: list[ScoreChange]


def is_hidden(changes: Sequence[ScoreChange], shape: tuple[int, ...]) -> jax.Array:
    """For scores of this shape, whether the changes leave a key no weight."""
    scores = jnp.full(shape, _SCORE, np.float32)
    return jnp.maximum(change_scores(scores, changes), change_scores(-scores, changes)) <= MASKED + 2 * _SCORE


def read_masks(
    node: Node, changes: Sequence[ScoreChange], variables: tuple[Value, Value], context: int, tabulator: Tabulator
) -> Masking:
    """`variables` has the arguments that stand for the query's position and the key's."""
    position, key = variables
    tensors = [each.tensor for each in changes if each.tensor]
    keys, far = np.arange(node.number("slots"), dtype=np.int32), np.iinfo(np.int32).max

    def survey(evaluate: Callable[..., Any], query: jax.Array) -> tuple[jax.Array, ...]:
        found = iter(jax.vmap(lambda each: evaluate({position: query, key: each}))(keys) if tensors else ())
        own = [each._replace(tensor=each.tensor and next(found).reshape(len(keys), -1).T) for each in changes]
        distances, zeros = query - keys, jnp.zeros((1, len(keys)), np.float32)
        hidden = is_hidden(own, zeros.shape)
        is_seen = ~hidden.all(axis=0)
        is_neutral = (IS_NEUTRAL[x.name](x.number if x.tensor is None else x.tensor) & (zeros == 0) for x in own)
        nearest_changed = [jnp.where(~each.all(axis=0) & (distances >= 0), distances, far).min() for each in is_neutral]
        sees_itself = ~hidden[:, query].any()
        return (
            jnp.where(is_seen, distances, far).min(),
            jnp.where(is_seen, distances, 0).max(),
            jnp.where((change_scores(zeros, own) > _UNDERFLOW).any(axis=0), distances, far).min(),
            sees_itself,
            *nearest_changed,
        )

    def survey_all(evaluate: Callable[..., Any], queries: jax.Array) -> Any:
        size = max(1, _PAIRS_AT_ONCE // len(keys) // max((each.type.size for each in tensors), default=1))
        return jax.lax.map(lambda query: survey(evaluate, query), queries, batch_size=size if size > 1 else None)

    is_regular = context > _SHORT and goes_by_distance(tensors, {position: context, key: len(keys)}, tabulator)
    queries = [0, context - 1] if is_regular else range(context)  # Between them, those two have every distance.
    surveyed = tabulator.run(tensors, survey_all, np.array(queries, np.int32))
    nearest, farthest, nearest_weighed, sees_itself, *nearest_changed = surveyed
    if nearest_weighed.min() < 0 and len(keys) == context:
        raise NotCausalError(node, "this attention lets a token see later ones")
    if nearest.min() < 0:  # It may be causal for the scores that arise, or have keys that are no token's.
        raise NotIncrementalError(node, "this attention does not hide the keys after a token's own for every score")
    if not sees_itself.all():
        raise NotIncrementalError(node, "this attention hides a token from itself")
    window = int(farthest.max()) + 1
    kept = [change for change, distances in zip(changes, nearest_changed, strict=True) if distances.min() < window]
    return Masking(window if window < context else None, kept)


def goes_by_distance(tensors: Sequence[Value], counts: Mapping[Value, int], tabulator: Tabulator) -> bool:
    """Whether the tensors stay as they are when the query and the key move together. `counts` has those two's ranges.

    That is so if all that depends on just one of them is constant, or is a position that is compared with the other's
    or subtracted from it.
    """
    depends = {each: frozenset([each]) for each in counts}
    joining = []
    for node in ancestors(tensors):
        own = frozenset().union(*(depends.get(each, ()) for each in node.operands))
        depends |= dict.fromkeys(node.results, own)
        joining += [node] * (len(own) > 1)

    used, positions = dict.fromkeys([*tensors, *(each for node in joining for each in node.operands)]), set()
    for variable, count in counts.items():
        values = [each for each in used if depends.get(each) == {variable}]
        for value, table in zip(values, tabulator.over(values, variable, count), strict=True):
            if _is_position(table.reshape(count, -1)):
                positions.add(value)
            elif not (table == table[0]).all():
                return False
    readers = (node for node in joining if not positions.isdisjoint(node.operands))
    return positions.isdisjoint(tensors) and all(
        node.name in ("compare", "subtract") and positions.issuperset(node.operands) for node in readers
    )


def _is_position(table: np.ndarray) -> bool:
    """Whether each column counts up by one, in a type that holds the difference of any two such numbers."""
    if table.dtype not in (np.int32, np.int64):
        return False
    return bool((np.diff(table, axis=0) == 1).all() and -_LARGEST_OFFSET < table.min() <= table.max() < _LARGEST_OFFSET)
