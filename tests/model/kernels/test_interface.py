"""Norms, activations and chosen experts through `Linear`, on the CPU and in plain XLA, against PyTorch in float64."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from hloserve.model.kernels.activations import Activation
from hloserve.model.kernels.command_buffer import address_table, record
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Norm, Projection, Residual
from hloserve.model.kernels.xla import XlaKernels
from tests.model.kernels.test_experts import EXPERTS, TOKENS, random_layer
from tests.model.kernels.test_many_rows import CURVES, assert_close, normal, wide
from tests.model.quantised import product_error, random_matrix

LIVE = 31


@pytest.fixture(params=[*instruction_sets(), "xla_linear"])
def isa(request):
    return request.param


def linear_of(isa, live=LIVE):
    return (CpuKernels(isa, 2) if isa in instruction_sets() else XlaKernels()).linear(np.int32(live))


@pytest.mark.parametrize(
    ("centred", "has_weight", "has_bias"), [(True, True, True), (True, False, False), (False, False, True)]
)
def test_each_kind_of_norm_alone_and_before_a_product(isa, centred, has_weight, has_bias):
    x, weight, bias = normal(0, (TOKENS, 75), 75, 75)
    x[0], x[1], x[2, 7], x[LIVE:] = 0, x[1] + 5, 1e4, np.nan
    matrix, values = random_matrix(np.random.default_rng(0), "float32", 50, 75)

    def norm_of(width):
        return Norm(
            weight[:width] if has_weight else None, 0.1, centred=centred, bias=bias[:width] if has_bias else None
        )

    def expected(width):
        parts = wide(x[:LIVE])[0].reshape(LIVE, -1, width)
        normed = (functional.layer_norm if centred else functional.rms_norm)(parts, [width], eps=0.1).numpy()
        return (normed * (weight[:width] if has_weight else 1) + bias[:width] * has_bias).reshape(LIVE, -1)

    @jax.jit
    def run(x):
        linear, projection = linear_of(isa), Projection(matrix)
        return (
            linear.normalise(x, norm_of(25), Residual(0 * x, 0.5)),
            *linear.project(x, norm_of(75), [projection]),
            linear.gated(x, norm_of(75), projection, projection, Activation()),
        )

    by_head, projected, gated = run(x)
    assert_close(by_head[:LIVE], 0.5 * expected(25 if has_weight or has_bias else 75))
    assert_close(projected[:LIVE], expected(75) @ values.T)
    assert_close(gated[:LIVE], (expected(75) @ values.T) ** 2)


def test_each_activation_after_a_product_and_on_a_gate(isa):
    x, bias = normal(0, (LIVE, 40), 37)
    matrix, values = random_matrix(np.random.default_rng(0), "float32", 37, 40)
    biased, (product,) = Projection(matrix, bias), wide(4 * x.astype(float) @ values.T)

    @jax.jit
    def run(x):
        linear = linear_of(isa)
        plain = [linear.project(x, None, [biased], 0.5, 3.0, activation=each)[0] for each in CURVES]
        return plain, [linear.gated(x, None, biased, Projection(matrix), each) for each in CURVES]

    for reference, projected, gated in zip(CURVES.values(), *run(4 * x), strict=True):
        assert_close(projected, reference(3 * torch.tanh(0.5 * (product + wide(bias)[0]) / 3)))
        assert_close(gated, reference(product + wide(bias)[0]) * product)


@pytest.mark.parametrize(("name", "shape"), [("float32", (75,)), ("bfloat16", (3, 75)), ("q4_0", (75,))])
def test_experts_whose_choices_are_given(isa, name, shape):
    (*_, experts), (values, *_) = random_layer([name] * 3)
    x, bias = normal(0, (TOKENS, *shape), (EXPERTS, 50))
    choices = np.random.default_rng(0).choice(np.int32([-1, 2, 2, 2, 3, 6, 99]), (TOKENS, 3))
    x[LIVE:] = np.nan
    run = jax.jit(lambda x, choices: linear_of(isa).experts(x, choices, Projection(experts.gate, bias)))
    chosen, rows = choices[:LIVE].clip(0, EXPERTS - 1), x[:LIVE].reshape(LIVE, -1, 75, 1)
    actual = run(x, choices)[:LIVE]
    expected = np.where(choices[:LIVE, :, None] < 0, 0, (values[chosen] @ rows)[..., 0] + bias[chosen])
    assert_close(actual, expected, product_error(name, isa))
    if isa in instruction_sets():
        alone = linear_of(isa, 1).experts(x[9:], choices[9:], Projection(experts.gate, bias))
        np.testing.assert_array_equal(alone[0], actual[9])


def test_all_of_them_are_one_command_buffer():
    (x, _, weight, experts), _ = random_layer(["q4_0"] * 3)
    matrix, _ = random_matrix(np.random.default_rng(0), "q8_0", 75, 75)
    weights, structure = jax.tree.flatten(jax.device_put((weight, weight[:25], matrix, experts.gate)))

    def layer(weights, caches, x):
        weight, narrow, matrix, stack = jax.tree.unflatten(structure, weights)
        linear, norm = linear_of(instruction_sets()[0]), Norm(None, 0.1, centred=True, bias=weight)
        (x,) = linear.project(x, norm, [Projection(matrix)], activation=Activation("gelu"))
        x = linear.normalise(x, Norm(narrow, 0.1, centred=True))
        return linear.experts(x, np.ones((TOKENS, 2), np.int32), Projection(stack))

    recorded, table = jax.jit(record(layer, weights, [], x).function), address_table(weights, [])
    assert recorded.lower(table, {}, x).as_text().count("custom_call") == 1
    np.testing.assert_array_equal(recorded(table, {}, x)[0][:LIVE], jax.jit(layer)(weights, [], x)[:LIVE])
