import gguf
import jax
import numpy as np
import pytest

from hloserve.model.weights.formats import FORMATS, Tensor
from hloserve.model.weights.packed import PackedMatrix, packed_shape
from tests.model.quantised import packed, random_matrix


@pytest.mark.parametrize("name", FORMATS)
def test_packing_keeps_the_values_that_gguf_gives(name):
    matrix, expected = random_matrix(np.random.default_rng(0), name, 70, 512)
    assert matrix.tiles.shape == packed_shape(FORMATS[name], 70, 512)
    # XLA may fuse the multiply with the subtraction of the minimum.
    np.testing.assert_allclose(jax.jit(PackedMatrix.unpack)(matrix), expected, rtol=0, atol=1e-7)
    rows = np.array([[69, 0], [31, 32]])
    np.testing.assert_allclose(jax.jit(PackedMatrix.take_rows)(matrix, rows), expected[rows], rtol=0, atol=1e-7)


@pytest.mark.parametrize(("name", "error"), [("bfloat16", 2**-8), ("q8_0", 1 / 254 + 2**-11), ("q4_0", 1 / 8)])
def test_rows_that_are_not_whole_blocks_are_converted(name, error):
    values = np.random.default_rng(0).uniform(-1, 1, (5, 45)).astype(np.float32)
    tensor = Tensor.of_floats(values).convert(FORMATS[name])
    unpacked = packed(tensor, 5, 45).unpack()
    assert 0 < np.abs(unpacked - values).max() <= error


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantising_gives_the_bytes_of_ggml(name):
    rng = np.random.default_rng(0)
    ties = np.append(np.arange(-15.5, 15), 127)
    below_ties = np.nextafter(ties.astype(np.float32), 0)
    opposite = np.tile([3.0, -3.0], 16)
    special = [ties, -ties, below_ties, opposite, -opposite, np.zeros(32), np.eye(32)[7] * -6e4]
    usual = rng.standard_normal((999, 32)) * 10.0 ** rng.integers(-30, 4, (999, 1))
    values, format = np.array([*special, *usual], np.float32).reshape(-1, 64), FORMATS[name]
    np.testing.assert_array_equal(
        Tensor.of_floats(values).convert(format).data, gguf.quantize(values, format.ggml_type)
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf])
def test_quantising_does_not_hide_a_weight_that_is_not_finite(name, odd):
    values = np.ones((2, 32), np.float32)
    values[0, 9] = odd
    rounded = Tensor.of_floats(values).convert(FORMATS[name]).floats()
    assert np.isfinite(rounded).tolist() == [[False] * 32, [True] * 32]
