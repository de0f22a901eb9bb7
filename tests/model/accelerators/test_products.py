"""The accelerators' products in their interpreters, against plain XLA on the values that `gguf` decodes."""

import jax
import numpy as np
import pytest

from hloserve.model.kernels.gpu import GpuKernels
from hloserve.model.kernels.interface import Experts, Norm, Projection, Residual
from hloserve.model.kernels.tpu import TpuKernels
from hloserve.model.kernels.xla import XlaLinear
from hloserve.model.spec import Routing
from hloserve.model.weights.formats import FORMATS, Tensor
from hloserve.model.weights.tiled import tile_matrix
from tests.model.quantised import random_tensor

pytestmark = pytest.mark.usefixtures("interpreted")
both_devices = pytest.mark.parametrize("kernels", [GpuKernels(capability=90), TpuKernels()], ids=["gpu", "tpu"])
QUICK_FORMATS = ("q4_0", "q8_0", "q5_k", "q6_k")  # Between them, every width of code and every kind of factor.
QUANTISED = [
    name if name in QUICK_FORMATS else pytest.param(name, marks=pytest.mark.slow)
    for name, format in FORMATS.items()
    if format.is_quantised
]


def tiled(name, *shape, seed=0):
    """A matrix or a stack, and its values in float32."""
    tensor, values = random_tensor(np.random.default_rng(seed), name, np.prod(shape[:-1]), shape[-1])
    stacked = Tensor(tensor.format, tensor.data.reshape(*shape[:-1], -1))
    return tile_matrix(stacked, tensor.format, shape[-1]), values.reshape(shape)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def product(kernels, x, matrix, live):
    def multiply(x, matrix, live):
        return kernels.linear(live).accumulate(x, Projection(matrix), None)

    return np.asarray(jax.jit(multiply)(x, matrix, live))


def assert_rows_agree(actual, expected, tolerance):
    assert (np.linalg.norm(actual - expected, axis=1) < tolerance * np.linalg.norm(expected, axis=1)).all()


@both_devices
@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_product_agrees_where_no_size_is_whole_tiles(kernels, name):
    matrix, values = tiled(name, 260, 700)
    x = normal(5, 700)
    assert_rows_agree(product(kernels, x, matrix, 5), x @ values.T, 0.01)


@both_devices
@pytest.mark.parametrize("name", ["q8_0", pytest.param("q5_0", marks=pytest.mark.slow)])
def test_each_weight_is_expanded_to_the_nearest_bfloat16(kernels, name):
    matrix, _ = tiled(name, 8, 256)
    expected = np.asarray(jax.jit(lambda matrix: matrix.unpack())(matrix)).T.astype("bfloat16")
    np.testing.assert_array_equal(product(kernels, np.eye(256, dtype=np.float32), matrix, 256), expected)


@both_devices
def test_blocks_of_padding_are_skipped_and_columns_may_split_unevenly(kernels):
    matrix, values = tiled("q4_0", 30, 11 * 256 + (kernels.backend == "Mosaic") * 256)
    x = normal(270, values.shape[1])
    actual = product(kernels, x, matrix, 129)
    assert_rows_agree(actual[:129], x[:129] @ values.T, 0.01)
    assert not actual[256:].any()


@both_devices
@pytest.mark.parametrize(
    ("name", "tokens", "live"),
    [("q4_0", 3, 2), ("bfloat16", 70, 61), pytest.param("float16", 200, 200, marks=pytest.mark.slow)],
)
def test_experts_agree_though_one_is_crowded_one_unused_and_the_padding_is_nan(kernels, name, tokens, live):
    routing, hidden, width = Routing(experts=9, chosen=2), 64, 96
    shapes = (width, hidden), (width, hidden), (hidden, width)
    stacks, values = zip(*(tiled(name, 9, *shape, seed=seed) for seed, shape in enumerate(shapes)), strict=True)
    x, scores = normal(tokens, hidden), normal(tokens, 9)
    scores[:, 4] += 5
    scores[:, 0] -= 20
    x[live:] = scores[live:] = np.nan

    def routed(linear, experts):
        return linear.routed(x, Norm(x[0], 1e-5), scores, Experts(*experts), routing, "silu", Residual(0 * x, 0.5))

    actual = jax.jit(lambda stacks, live: routed(kernels.linear(live), stacks))(stacks, live)
    expected = jax.jit(lambda values: routed(XlaLinear(), values))(values)
    assert_rows_agree(np.asarray(actual)[:live], np.asarray(expected)[:live], 0.03)


@pytest.mark.parametrize(
    ("name", "tokens"), [("bfloat16", 8), ("q4_0", 16), pytest.param("bfloat16", 40, marks=pytest.mark.slow)]
)
def test_a_gpus_kernel_applies_the_norm_the_gate_and_the_residual(name, tokens):
    matrices, values = zip(*(tiled(name, 256, 512, seed=seed) for seed in (0, 1)), strict=True)
    x, norm = normal(tokens, 512) * np.logspace(-6, 6, tokens, dtype=np.float32)[:, None], Norm(normal(512), 1e-5)

    def layers(linear, matrices):
        gate, up = map(Projection, matrices)
        residual = linear.accumulate(x, up, Residual(x[:, :256]))
        return *linear.project(x, norm, [gate, up]), linear.gated(x, norm, gate, up, "silu"), residual

    given = matrices if name == "q4_0" else [each.astype(name) for each in values]
    results = jax.jit(lambda matrices: layers(GpuKernels(capability=90).linear(tokens), matrices))(given)
    for actual, expected in zip(results, layers(XlaLinear(), values), strict=True):
        assert_rows_agree(actual, expected, 0.02)


def test_a_gpu_takes_matrices_of_one_format_in_one_launch_and_plain_ones_for_few_tokens():
    (first, first_values), (second, second_values) = tiled("q4_0", 300, 512), tiled("q4_0", 20, 512, seed=1)
    third, third_values = tiled("q6_k", 40, 512)
    plain = [normal(rows + 1, 512)[1:].astype("bfloat16") for rows in (512, 256, 100)]
    x, linear = normal(3, 512), GpuKernels(capability=90).linear(np.int32(3))
    for matrices, values in (
        ([first, second, third], [first_values, second_values, third_values]),
        (plain[:2],) * 2,
        (plain,) * 2,
    ):
        results = jax.jit(lambda matrices: linear.project(x, None, list(map(Projection, matrices))))(matrices)
        for actual, expected in zip(results, values, strict=True):
            assert_rows_agree(actual, x @ expected.astype(np.float32).T, 0.01)
