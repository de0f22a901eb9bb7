"""Command buffers against the same custom calls as XLA makes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.model.kernels.command_buffer import address_table, record
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Norm, Residual

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 64), np.float32)


@pytest.fixture
def weights():
    return [jnp.asarray(RNG.standard_normal(size, np.float32)) for size in (64, 32, 64)]


def normalise(x, weight, residual=None, live=None):
    linear = CpuKernels(instruction_sets()[0], 2).linear(jnp.int32(len(x) if live is None else live))
    return linear.normalise(x, Norm(weight, 1e-5), None if residual is None else Residual(residual, 0.5))


def one_run(weights, caches, x):
    """The first value outlives several that are of its size."""
    first = x = normalise(x, weights[0])
    for _ in range(3):
        x = normalise(normalise(x.reshape(8, 32), weights[1]).reshape(4, 64), weights[2], x)
    return normalise(x, weights[0], first).reshape(-1)


def broken_run(weights, caches, x):
    """XLA reads a reshaped value and a weight, and an early value is needed after that."""
    first = normalise(x, weights[0])
    clipped = jnp.clip(normalise(first, weights[0], first).reshape(8, 32), -1, 1) * weights[1]
    return normalise(clipped.reshape(4, 64), weights[2], first)


@pytest.mark.parametrize(("function", "calls", "passed"), [(one_run, 1, []), (broken_run, 2, [1])])
def test_the_result_is_the_same_to_the_bit_with_fewer_calls_and_arguments(weights, function, calls, passed):
    recorded = record(function, weights, [], X)
    arguments = address_table(weights, []), {index: weights[index] for index in passed}, X
    assert recorded.passed == passed
    assert jax.jit(recorded.function).lower(*arguments).as_text().count("custom_call") == calls
    np.testing.assert_array_equal(jax.jit(recorded.function)(*arguments)[0], jax.jit(function)(weights, [], X))


def test_a_kernels_error_is_raised(weights):
    recorded = record(lambda weights, _, x: normalise(x, weights[0], live=5), weights, [], X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT"):
        jax.jit(recorded.function)(address_table(weights, []), {}, X).block_until_ready()


def test_a_table_without_the_key_of_the_process_is_refused(weights):
    table = address_table(weights, [])
    table[0] ^= 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="only for the engine"):
        jax.jit(record(one_run, weights, [], X).function)(table, {}, X)[0].block_until_ready()


def test_xla_may_not_read_a_bound_cache(weights):
    with pytest.raises(TypeError, match="KV cache"):
        record(lambda weights, caches, x: normalise(x, weights[0]) + caches[0], weights[:1], weights[2:], X)
