"""The axes that a comparison may leave out, and those that it must keep."""

import jax.numpy as jnp
import numpy as np
import pytest

from hlo.compare.shrink import shrink
from hlo.formats.read import parse_module
from hlo.ir.passes.pipeline import flatten
from hlo.ir.slice import Slice
from tests.hlo.test_diff import f32, text_of

# Each is paired with a function that treats all axes alike. The shape is what is left of [4, 6, 6].
FUNCTIONS = {
    "elementwise": (lambda x: jnp.tanh(x) * 2, (1, 1, 1)),
    "a row's sum": (lambda x: x - x.sum(-1, keepdims=True), (1, 1, 6)),
    "heads in the last axis": (lambda x: jnp.flip(x.reshape(4, 6, 3, 2), -1).reshape(x.shape), (1, 1, 2)),
    "a product within each batch": (lambda x: x @ x, (1, 6, 6)),
    "a transpose": (lambda x: x.swapaxes(1, 2), (1, 6, 6)),
    "a position": (lambda x: x + jnp.arange(6)[:, None], (1, 6, 1)),
    "a constant for each batch": (lambda x: x * np.array([1, 1, 1, 2], np.float32)[:, None, None], (4, 1, 1)),
    "one row for all": (lambda x: x * x[:, :1], (1, 6, 1)),
    "a write to one batch": (lambda x: x.at[3].set(0), (4, 1, 1)),
    "a cumulative sum": (lambda x: x.cumsum(1), (1, 6, 1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_uniform_axes_go_and_the_rest_is_a_slice_of_the_whole(name):
    function, shape = FUNCTIONS[name]
    graph = flatten(parse_module(text_of(lambda x: (-x, function(x)), f32(4, 6, 6))))
    small = shrink(graph, lambda _: False).graph
    assert small.arguments[0].shape == shape
    x, corner = np.random.default_rng(0).normal(size=(4, 6, 6)).astype(np.float32), tuple(map(slice, shape))
    actual = Slice(small.arguments, small.results)([x[corner].copy()])[1]
    np.testing.assert_allclose(actual, np.asarray(function(jnp.asarray(x)))[corner], atol=1e-5)
