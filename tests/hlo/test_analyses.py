"""The analyses of a graph: ranges against what NumPy computes, the inputs' purposes, and where an axis goes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo.compile.input_analyses import InputAnalyses
from hlo.formats.sources import open_program
from hlo.ir.algebra.ranges import Range
from hlo.ir.analyses.ranges import Ranges
from hlo.ir.interpreter import Interpreter
from hlo.ir.magnitudes import MASKED
from tests.hlo.exporters import twisted

X = np.zeros((4, 6), np.float32)
IDS = np.zeros((4, 6), np.int32)
TABLE, MATRIX = np.ones((50, 6), np.float32).cumsum(0), np.eye(6, dtype=np.float32)[::-1]


@pytest.fixture
def analyse(tmp_path):
    return lambda *given: InputAnalyses(open_program(twisted.save(tmp_path / "m.jax", *given)).function())


def many_operations(x, ids):
    half, small = x.astype(jnp.float16), ids.astype(jnp.int8)
    return (
        *(jnp.tanh(x) * jnp.sin(x), jnp.exp(-abs(x)) + 1e-40, 1 / x, jnp.sqrt(x), x * x, half * 300 + half),
        *((x * x).sum(1), x.sum(1), x.max(1), x.argmax(1), *lax.top_k(x, 2), jnp.where(x > 0, x, 0), jnp.isfinite(x)),
        *(small * 3 + 100, ids // 3, abs(ids) % 7, lax.div(ids.clip(0, 49), 7), ids & 5, -ids, x.astype(jnp.int8)),
        *(ids.clip(-3, 3).astype(bool), jnp.pad(ids.clip(1, 2), 1), ids.clip(0, 9).sum(0), jnp.asarray(TABLE)[ids]),
    )


@pytest.mark.parametrize("is_tame", [True, False])
def test_every_value_is_within_its_range(analyse, is_tame):
    graph, random = analyse(many_operations, X, IDS).graph, np.random.default_rng(0)
    floats = [-2, 0, 1e-39, 0.5, 3] + ([] if is_tame else [np.nan, np.inf, -np.inf, 3e38, -3e38, 7e4])
    integers = [-5, 0, 49, 60] + ([] if is_tame else [-(2**31), 2**31 - 1, 128])
    given = dict(zip(graph.arguments, (Range.between(-2, 3), Range.between(-5, 60)), strict=True))
    ranges, values = Ranges(given if is_tame else {}), [each for node in graph.nodes for each in node.results]
    for _ in range(5):
        arrays = random.choice(np.float32(floats), X.shape), random.choice(np.int32(integers), X.shape)
        for value, array in zip(values, Interpreter().run(values, lambda x, own=arrays: own[x.index]), strict=True):
            array, found = np.asarray(array, np.float64), ranges[value]
            is_inside = (found.low <= array) & (array <= found.high)
            assert np.where(np.isnan(array), found.may_be_nan, is_inside).all(), (value.node.name, found, array)


@pytest.mark.parametrize(
    ("function", "in_floats", "in_reals"),
    [
        (lambda x: jnp.minimum(jnp.tanh(x), 1.1), True, True),
        # Rounding needs these.
        (lambda x: jnp.minimum(jnp.tanh(x), 1), False, True),
        (lambda x: jnp.maximum(1 - x.clip(0, 255) / 255, 0), False, True),
        (lambda x: jnp.maximum(lax.rsqrt(x), 0), False, True),
        (lambda x: jnp.minimum(jnp.tanh(x), 0.99), False, False),
        (lambda x: jnp.maximum((x * x).sum(1), 0), True, True),
        (lambda x: jnp.where(jnp.tanh(x) > 2, 0, x), True, True),
        (lambda x: jnp.where(jnp.tanh(x) < 2, x, 0), False, True),  # It replaces a NaN.
        (lambda x: jnp.minimum(jax.nn.softmax(x), 1), False, True),
        (lambda x: jnp.minimum(x * lax.rsqrt((x * x).mean(1, keepdims=True)), 2.5), False, True),
        (lambda x: jnp.minimum(x * lax.rsqrt((x * x).mean(1, keepdims=True)), 2.4), False, False),
        (lambda x: jnp.minimum((y := abs(x[:, :4])) / y.sum(1), 1), False, False),  # By another row's sum.
    ],
)
def test_a_guard_is_dead_only_if_it_can_never_act(analyse, function, in_floats, in_reals):
    guard = analyse(function, X).graph.results[0].node
    assert [Ranges({}, are_reals=each).is_dead(guard) for each in (False, True)] == [in_floats, in_reals]


def attend(ids, change):
    x = jnp.asarray(TABLE)[ids]
    return jax.nn.softmax(change(x @ x.mT)) @ x


@pytest.mark.parametrize("shape", ["4, 6", "batch, length"])
@pytest.mark.parametrize(
    ("change", "dtype", "values"),
    [
        (lambda scores, mask: jnp.where(mask != 0, scores, -np.inf), "i4", (1, 0)),
        (lambda scores, mask: scores + (1 - mask) * -1e4, "f4", (1, 0)),
        (lambda scores, mask: jnp.where(mask | ~jnp.tri(mask.shape[-1], dtype=bool), -1e9, scores), "?", (0, 1)),
        (lambda scores, mask: scores - mask * 1e9, "f4", (0, 1)),
        (lambda scores, mask: scores + (mask * jnp.bfloat16(-1e4)).astype("f4"), "?", (0, 1)),
        (lambda scores, mask: scores + mask / 8, "f4", (0, MASKED)),
        (lambda scores, mask: scores + mask, "i4", None),
        (lambda scores, mask: scores * mask, "f4", None),
    ],
)
def test_a_mask_is_known_by_what_it_does_to_the_scores(analyse, shape, change, dtype, values):
    def function(mask, ids):
        return attend(ids, lambda scores: change(scores, mask[:, None]))

    ids = twisted.tokens_of(shape)
    mask, tokens = analyse(function, jax.ShapeDtypeStruct(ids.shape, dtype), ids).purposes().values()
    assert (mask.mask, mask.table_rows, tokens.mask, tokens.table_rows) == (values, set(), None, {50})


@pytest.mark.parametrize("function", [lambda x: jax.nn.softmax(x + x @ MATRIX), lambda x: jax.nn.softmax(x + 1)])
def test_an_activation_is_no_mask(analyse, function):
    assert [each.mask for each in analyse(function, X).purposes().values()] == [None]


def with_merged_heads(x):
    heads = x.reshape(-1, 3, 2).transpose(2, 0, 1).reshape(-1, 3, 1)
    return (jax.nn.softmax(heads @ heads.mT) @ heads).reshape(2, -1, 3).transpose(1, 2, 0).reshape(x.shape)


@pytest.mark.parametrize("rows", ["4", "batch"])
@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda x: jax.nn.standardize(x @ MATRIX) + jnp.arange(6), "followed"),
        (with_merged_heads, "followed"),
        (lambda x: jnp.asarray(TABLE)[x.argmax(1)] + jnp.sort(x)[:, ::-1], "followed"),
        (lambda x: jnp.concatenate([x[:, 1:], jnp.pad(x, [(0, 0), (1, 0)])], 1), "followed"),
        (lambda x: lax.conv(x[:, None], jnp.ones((1, 1, 3)), [1], "SAME")[:, 0], "followed"),
        (lambda x: jnp.where(abs(x).max() > 1e6, 0, x), "reduce"),  # No trial would trip it.
        (lambda x: x @ (x.T @ x), "dot_general"),
        (lambda x: x + jnp.ones(x.shape).reshape(-1, 3, 2).reshape(x.shape) * jnp.arange(6), "followed"),
        (lambda x: x + jnp.arange(x.shape[0])[:, None], "lost"),
        (lambda x: x + jnp.arange(x.size).reshape(x.shape), "lost"),
        (lambda x: x[::-1], "lost"),
        (lambda x: x.reshape(6, -1).T, "lost"),
        (lambda x: x @ x.T, "lost"),
    ],
)
def test_an_axis_is_followed_to_the_results(analyse, rows, function, outcome):
    analyses = analyse(function, jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 6"), "f4"))
    followed = analyses.follow(analyses.purposes(), 0)
    if outcome == "lost":
        assert followed.lost or followed.placements[analyses.graph.results[0]] != (0, 1)
    else:
        assert (followed.mixing.name if followed.mixing else followed.lost or "followed") == outcome
    if outcome == "followed":
        assert followed.placements[analyses.graph.results[0]] == (0, 1)


@pytest.mark.parametrize("mask", [np.ones((4, 6), "f4"), np.eye(4, 6, dtype="f4")])
def test_a_constant_that_is_looked_up_by_row_must_be_the_same_for_each(analyse, mask):
    analyses = analyse(lambda x: x * jnp.asarray(mask)[jnp.arange(4)], jax.ShapeDtypeStruct((4, 6), "f4"))
    assert (analyses.follow(analyses.purposes(), 0).lost is None) == (mask == mask[0]).all()


def test_arithmetic_on_the_size_of_an_axis_mixes_its_rows(analyse):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), "f4")
    for axis in (0, 1):
        analyses = analyse(lambda x, axis=axis: x / x.shape[axis], x)
        assert bool(analyses.follow(analyses.purposes(), 0).mixing) == (axis == 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.take(x, jnp.array([0, 2]), axis=1),
        lambda x: x[jnp.arange(x.shape[0]), -1],
        lambda x: lax.map(lambda row: row @ MATRIX, x),
        lambda x: x.T[:0].reshape(0, x.shape[0], 1),
    ],
)
def test_a_size_as_a_limit_or_a_trip_count_mixes_nothing(analyse, function):
    analyses = analyse(function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6"), "f4"))
    assert not analyses.follow(analyses.purposes(), 0).mixing
