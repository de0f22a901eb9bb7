"""The accelerators' layout of weights, against the values that `gguf` decodes."""

import jax
import numpy as np
import pytest

from hloserve.model.weights.formats import FORMATS, Tensor
from hloserve.model.weights.tiled import TiledMatrix, tile_matrix
from tests.model.quantised import random_tensor


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_back_within_the_rounding_of_its_scales(name):
    tensor, expected = random_tensor(np.random.default_rng(0), name, 260, 300)
    matrix, rows = tile_matrix(tensor, tensor.format, 300), np.array([[259, 0], [17, 256]])
    whole, picked = jax.jit(lambda matrix: (matrix.unpack(), matrix.take_rows(rows)))(matrix)
    np.testing.assert_array_equal(picked, np.asarray(whole)[rows])
    if tensor.format.has_minimums:  # A weight is then a difference, and may be much smaller than its parts.
        np.testing.assert_allclose(whole, expected, rtol=0, atol=2**-7 * np.abs(expected).max())
    else:
        np.testing.assert_allclose(whole, expected, rtol=2**-8 if tensor.format.is_quantised else 0)


def test_a_stack_is_quantised_and_laid_out_expert_by_expert():
    floats = np.random.default_rng(0).standard_normal((3, 40, 70), np.float32)
    stack = tile_matrix(Tensor.of_floats(floats), FORMATS["q8_0"], 70)
    np.testing.assert_allclose(jax.jit(jax.vmap(TiledMatrix.unpack))(stack), floats, atol=0.04)


@pytest.mark.parametrize(("name", "bits"), [("q4_0", 4.5), ("q8_0", 8.5), ("q4_k", 5), ("q6_k", 7), ("bfloat16", 16)])
def test_the_bits_that_a_weight_takes(name, bits):
    assert TiledMatrix.abstract(FORMATS[name], (8, 1024, 4096)).nbytes == 8 * 1024 * 4096 * bits / 8
