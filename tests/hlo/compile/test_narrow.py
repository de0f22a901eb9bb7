"""A module that keeps a part of a layer's result computes only that part, and gives what JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.formats.sources import open_program
from hlo.inspect.tuning import preview_tuning
from hlo.ir.error import relative_error
from hloserve.model.kernels.cpu import instruction_sets
from tests.hlo.compile.bundles import Case, outputs, tuned

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")

BATCH, LENGTH, WIDTH, HEADS = 3, 12, 32, 4


def layer(w, x):
    """With the batch and the tokens in one axis around each product, as PyTorch/XLA has them."""

    def dense(rows, outputs):
        return (rows.reshape(BATCH * LENGTH, -1) @ w(rows.shape[-1], outputs)).reshape(BATCH, LENGTH, outputs)

    stream = x(BATCH, LENGTH, WIDTH)
    q, k, v = (dense(stream, WIDTH).reshape(BATCH, LENGTH, HEADS, -1) for _ in range(3))
    stream += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(stream.shape), WIDTH)
    return stream + dense(jax.nn.gelu(dense(jax.nn.standardize(stream), 4 * WIDTH)), WIDTH)


def coverage_of(folder, function):
    folder.mkdir()
    case = Case(folder, function)
    return case, preview_tuning(open_program(case.path).function(), jax.devices()[0])


@pytest.mark.parametrize("kept", [np.s_[:, 0], np.s_[:, -1:], np.s_[1:, 2::4], np.s_[2, 3:6, 4:20]], ids=str)
def test_only_the_kept_tokens_pass_the_last_layer(tmp_path, kept):
    _, whole = coverage_of(tmp_path / "whole", layer)
    case, part = coverage_of(tmp_path / "part", lambda w, x: jax.lax.slice(*bounds(layer(w, x), kept)))
    assert sum(each.flops for each in part.tuned) < 0.35 * sum(each.flops for each in whole.tuned)
    assert any("attention" in each.what for each in part.tuned)
    result = tuned(case.path)(case.inputs)
    assert result.tuning.is_tuned, result.tuning
    assert relative_error(*outputs(result), *case.expected()) < 1e-5


def bounds(array, index):
    """The arguments of `lax.slice`, since NumPy's indexing with a stride is traced as a gather."""
    axes = [range(size)[each] for size, each in zip(array.shape, (*index, slice(None))[:3], strict=True)]
    axes = [range(each, each + 1) if isinstance(each, int) else each for each in axes]
    return array, *zip(*((each.start, each.stop, each.step) for each in axes), strict=True)


def test_users_that_read_different_parts_each_get_theirs(tmp_path):
    def parts(w, x):
        y = jnp.tanh(x(6, 10, 8) @ w(8, 12))
        across_rows = jnp.tanh(x(6, 10) @ w(10, 12)).reshape(8, 9)[1:3]
        of_nothing = (x(6, 8) @ w(8, 12) + x(6, 0) @ w(0, 12))[1:2]
        return [
            of_nothing,
            y[1, :2],
            y[1, 7:],
            jax.nn.softmax(y, axis=1)[1, 0],
            across_rows,
            (x(5, 8) @ w(8, 4))[::-1][0],
        ]

    case = Case(tmp_path, parts)
    result = tuned(case.path)(case.inputs)
    assert result.tuning.is_tuned, result.tuning
    assert max(relative_error(*pair) for pair in zip(outputs(result), case.expected(), strict=True)) < 1e-5
