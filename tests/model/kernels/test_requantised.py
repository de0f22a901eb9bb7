"""The set that requantises 4-bit weights to 8 bits, against the values that `gguf` decodes."""

import gguf
import numpy as np
import pytest

from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Projection
from hloserve.model.weights.formats import FORMATS, Tensor
from tests.model.quantised import packed, random_matrix, random_tensor

ISA = "avx512_requantised"
pytestmark = pytest.mark.skipif(ISA not in instruction_sets(), reason="needs AVX-512 with VNNI")
every_format = pytest.mark.parametrize("name", ["q4_0", "q4_1", "q4_k"])


def multiply(x, matrix):
    return np.asarray(CpuKernels(ISA, 2).linear(np.int32(len(x))).accumulate(x, Projection(matrix), None))


def quantised(floats, name):
    tensor = Tensor.of_floats(floats.astype(np.float32)).convert(FORMATS[name])
    matrix = packed(tensor, *floats.shape)
    return matrix, gguf.dequantize(tensor.data, tensor.format.ggml_type)


def weights_as_multiplied(matrix):
    return multiply(np.eye(matrix.columns, dtype=np.float32), matrix).T


@every_format
def test_each_weight_is_within_two_steps_and_none_is_biased(name):
    matrix, weights = random_matrix(np.random.default_rng(0), name, 96, 512)
    errors = (weights_as_multiplied(matrix) - weights).reshape(96, 2, 256)
    steps = 2 * np.abs(weights).reshape(96, 2, 256).max(axis=2, keepdims=True) / 220  # 8 / 7 of it may be in the range.
    assert np.abs(errors / steps).max() < 2
    assert abs((errors / steps).mean()) < 1 / 16  # The grain of a multiplier.


@pytest.mark.parametrize("name", ["q4_0", "q4_1"])
def test_it_adds_little_to_the_error_of_four_bits(name):
    floats = np.random.default_rng(0).standard_normal((64, 576))
    matrix, weights = quantised(floats, name)
    assert np.square(weights_as_multiplied(matrix) - weights).mean() < 0.03 * np.square(weights - floats).mean()


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("falls_by", [1, 1e-3, 0])
def test_the_largest_sums_do_not_overflow(tokens, falls_by):
    """Every byte is at the top of its range, and a sum is carried into ever finer units."""
    matrix, weights = quantised(np.ones((64, 512)), "q4_0")
    x = np.tile(np.float32(falls_by) ** (np.arange(512) // 64 % 4), (tokens, 1)).astype(np.float32)
    x[1] *= -1
    np.testing.assert_allclose(multiply(x, matrix), x @ weights.T, rtol=0.02)


def test_an_outlier_coarsens_only_the_activations_near_it():
    rng = np.random.default_rng(0)
    floats, x = rng.standard_normal((64, 256)), rng.standard_normal((12, 256), np.float32)
    floats[:, 64:128], x[:, 100] = 0, 100
    matrix, weights = quantised(floats, "q4_0")
    expected = x @ weights.T
    assert np.linalg.norm(multiply(x, matrix) - expected) < 0.025 * np.linalg.norm(expected)


@every_format
def test_zeros_give_zeros(name):
    matrix, _ = random_matrix(np.random.default_rng(0), name, 64, 256)
    assert not multiply(np.zeros((10, 256), np.float32), matrix).any()


@pytest.mark.parametrize("name", ["q4_0", "q4_1"])
@pytest.mark.parametrize("nan", [0x7E00, 0xFE00])
@pytest.mark.parametrize("tokens", [1, 12])
def test_a_scale_of_nan_reaches_its_own_output(name, nan, tokens):
    tensor, _ = random_tensor(np.random.default_rng(0), name, 64, 256)
    tensor.data[5, :2] = np.array([nan], np.uint16).view(np.uint8)
    matrix = packed(tensor, 64, 256)
    assert (np.isnan(multiply(np.ones((tokens, 256), np.float32), matrix)) == (np.arange(64) == 5)).all()
