"""The kernels of encoders and tuned modules on every instruction set, against PyTorch in float64."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from hloserve.model.kernels import calls
from hloserve.model.kernels.activations import Activation
from hloserve.model.kernels.calls import Epilogue, Layer, Matrices, PlainMatrix, Window
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Norm, Projection
from hloserve.model.kernels.scores import PackedSpec, ScoreChange
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.coded import pack_codes
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import pack_matrix
from hloserve.model.weights.winograd import transform_filters

CURVES = {
    Activation("clamp", 0, 6): functional.relu6,
    Activation("leaky_relu", 0.01): functional.leaky_relu,
    Activation("gelu"): functional.gelu,
    Activation("gelu_tanh"): lambda x: functional.gelu(x, approximate="tanh"),
    Activation("swish", 1.702): lambda x: x * torch.sigmoid(1.702 * x),
    Activation("hard_swish"): functional.hardswish,
    Activation("sigmoid"): torch.sigmoid,
    Activation("tanh"): torch.tanh,
}


@pytest.fixture(params=instruction_sets())
def kernels(request):
    return CpuKernels(request.param, 3)


@pytest.fixture(params=[*instruction_sets(), None])
def encoder(request):
    return CpuKernels(request.param, 3, "coarse") if request.param else XlaKernels()


def pack(weight, name="float32"):
    return pack_matrix(weight, FORMATS[name])


def multiply(kernels, x, matrix):
    return kernels.run(calls.project(x, None, [Layer(matrix)]))[0]


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def wide(*arrays):
    return [torch.tensor(np.asarray(each, np.float64)) for each in arrays]


def assert_close(actual, expected, tolerance=3e-6):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 3), (29, 700, 161), (300, 48, 64)])
def test_a_dense_layer_with_everything_around_it(kernels, rows, inputs, outputs):
    arrays = normal(0, (rows, inputs), inputs, inputs, (outputs, inputs), outputs, *[(rows, outputs)] * 3)
    x, gain, shift, weight, *after = arrays
    norm, layer = Norm(gain, 0.1, centred=True, bias=shift), Layer(pack(weight), Epilogue(*after, Activation("gelu")))
    product, normed = kernels.run(calls.project(x, norm, [layer], gives_normed=True))
    x, gain, shift, weight, bias, addend, factor, residual = wide(*arrays)
    expected = functional.layer_norm(x, [inputs], gain, shift, 0.1)
    assert_close(normed, expected)
    assert_close(product, functional.gelu(expected @ weight.T + bias + addend) * factor + residual)


def test_a_matrix_that_is_not_packed(kernels):
    x, weight = normal(0, (9, 300), (70, 300))
    for matrix in (PlainMatrix(weight, 70, 300), PlainMatrix(weight.T.copy(), 70, 300, is_transposed=True)):
        assert_close(multiply(kernels, x, matrix), x.astype(float) @ weight.T)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_weights_in_16_bits_can_be_multiplied_in_float32(kernels, name):
    x, weight = normal(0, (700, 330), (70, 330))
    exact, matrix = kernels.with_precision("float32"), pack(weight, name)
    many = multiply(exact, x, matrix)
    assert_close(many, x @ weight.astype(FORMATS[name].dtype).astype(float).T)
    np.testing.assert_array_equal(multiply(exact, x[:2], matrix), many[:2])


def test_rounding_to_q8_0_keeps_zeros_and_tiny_weights():
    weight = normal(0, (4, 70))[0] * np.float32([[0], [1e-5], [1e-4], [1e3]])
    errors = np.abs(pack(weight, "q8_0").unpack() - weight).max(axis=1)
    assert (errors <= 0.008 * np.abs(weight).max(axis=1)).all()


def test_activations_over_the_whole_range(kernels):
    sizes = np.concatenate([np.linspace(0, 16, 4001), np.logspace(-20, 12, 500)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    for activation, reference in CURVES.items():
        (actual,) = kernels.run(calls.map_rows(x, None, Epilogue(activation=activation)))
        np.testing.assert_allclose(actual, reference(*wide(x)), rtol=2e-6, atol=4e-7, err_msg=activation.name)


def test_softmax_and_rms_norm(kernels):
    (x,) = normal(0, (7, 83))
    assert_close(
        kernels.run(calls.map_rows(x, Norm(None, 0.5), Epilogue()))[0],
        functional.rms_norm(*wide(x), [83], eps=0.5),
    )
    x[0, 3:], x[1], x[2] = -np.inf, x[1] + 1e4, -np.inf
    (actual,) = kernels.run(calls.map_rows(x, "softmax", Epilogue()))
    np.testing.assert_allclose(actual, torch.softmax(*wide(x), -1), rtol=2e-6)
    (actual,) = kernels.run(calls.map_rows(x, "safe_softmax", Epilogue()))
    np.testing.assert_allclose(actual, torch.softmax(*wide(x), -1).nan_to_num(), rtol=2e-6)


@pytest.mark.parametrize(("entries", "blocks"), [(2, 0), (3, 1), (16, 9), (200, 0), (0, 27)])
def test_codes_give_the_product_with_the_weights_that_they_stand_for(kernels, entries, blocks):
    x, tables, scales, zeros = normal(0, (5, 3, 3, 33), (5, entries), (70, blocks), (70, blocks))
    codes = np.random.default_rng(0).integers(0, entries or 256, (70, 297), np.uint8)
    weight = np.take_along_axis(tables.repeat(16, axis=0)[:70], codes, 1) if entries else codes.view(np.int8)
    if blocks:
        weight = (weight - zeros.repeat(297 // blocks, axis=1)) * scales.repeat(297 // blocks, axis=1)
    matrix = pack_codes(codes, tables if entries else None, *(scales, zeros) * bool(blocks))
    expected = x.reshape(5, -1).astype(float) @ weight.T
    assert_close(multiply(kernels, x.reshape(5, -1), matrix), expected)
    window = Window((3, 3), (1, 1), (1, 1), (0, 0))  # Its stretches begin in the middle of a word.
    assert_close(kernels.run(calls.convolve(x, window, matrix, Epilogue(), (5, 1, 1, 70)))[0][:, 0, 0], expected)


@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (3, Window((7, 7), (2, 2), (1, 1), (3, 3))),
        (40, Window((3, 2), (1, 3), (2, 2), (1, 0))),
        (64, Window((3, 3), (1, 1), (1, 1), (1, 1))),
        (130, Window((1, 1), (2, 1), (1, 1), (0, 0))),
    ],
)
def test_windows(kernels, channels, window):
    x, weight, depthwise = normal(0, (2, 11, 14, channels), (21, *window.size, channels), (*window.size, channels))
    image, geometry = wide(x)[0].permute(0, 3, 1, 2), (window.strides, window.padding, window.dilations)

    expected = functional.conv2d(image, wide(weight)[0].permute(0, 3, 1, 2), None, *geometry).permute(0, 2, 3, 1)
    for name, tolerance in (("float32", 3e-6), ("bfloat16", 0.01), ("q8_0", 0.02), ("q4_0", 0.15)):
        call = calls.convolve(x, window, pack(weight, name), Epilogue(), tuple(expected.shape))
        assert_close(kernels.with_precision("coarse").run(call)[0], expected, tolerance)

    filters = wide(depthwise)[0].permute(2, 0, 1)[:, None]
    expected = functional.conv2d(image, filters, None, *geometry, channels).permute(0, 2, 3, 1)
    assert_close(kernels.run(calls.slide(x, window, depthwise, Epilogue(), tuple(expected.shape)))[0], expected)
    expected = functional.max_pool2d(image, window.size, *geometry).permute(0, 2, 3, 1)
    assert_close(kernels.run(calls.slide(x, window, None, Epilogue(), tuple(expected.shape)))[0], expected, 0)


@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [((1, 3, 3, 1), 1, (0, 0)), ((2, 11, 14, 37), 150, (1, 1)), ((3, 40, 29, 16), 8, (2, 0))],
)
def test_winograd_gives_the_plain_convolution(kernels, image, outputs, padding):
    x, weight, bias = normal(0, image, (outputs, 3, 3, image[-1]), outputs)
    planes, filters = (each.permute(0, 3, 1, 2) for each in wide(x, weight))
    expected = functional.conv2d(planes, filters, *wide(bias), padding=padding).permute(0, 2, 3, 1)
    (residual,) = normal(1, tuple(expected.shape))
    window, matrix = Window((3, 3), (1, 1), (1, 1), padding), pack(transform_filters(weight))
    call = calls.winograd(x, window, matrix, Epilogue(bias, residual=residual), residual.shape)
    assert_close(kernels.run(call)[0], expected.numpy() + residual)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (70, 250)])
def test_attention_with_strides_masks_and_empty_rows(kernels, queries, keys):
    q, k, v, bias = normal(0, (queries, 2, 20), (20, keys), (2, keys, 9), (queries, keys))
    factor = np.arange(keys, dtype=np.float32) % 3
    bias[np.triu_indices(queries, 2, keys)] = -np.inf
    bias[5:6] = -np.inf
    operands = [Matrices(q, [0, 20], (40, 1)), Matrices(k, [0, 0], (1, keys)), Matrices(v, [0, 9 * keys], (9, 1)), None]
    changes = [
        ScoreChange("multiply", Matrices(factor, [0, 0], (0, 1))),
        ScoreChange("add", Matrices(bias, [0, 0], (keys, 1))),
    ]
    out = Matrices(np.empty((queries, 2, 9)), [0, 9], (18, 1))
    q, k, v, factor, bias = wide(q, k, v, factor, bias)
    expected = (torch.softmax(0.3 * q.transpose(0, 1) @ k * factor + bias, -1) @ v).transpose(0, 1)
    for zeroes in (False, True):
        call = calls.flash(operands, changes, out, (queries, keys, 20, 9), 0.3, zeroes_empty_rows=zeroes)
        np.testing.assert_allclose(kernels.run(call)[0], expected.nan_to_num() if zeroes else expected, atol=3e-6)


@pytest.mark.parametrize("fill", [-1e4, -3e38, -np.inf])
@pytest.mark.parametrize("by_adding", [False, True])
@pytest.mark.parametrize("spoilt", [None, ("k", np.nan), ("k", 1e36), ("v", np.nan), ("v", np.inf)])
def test_attention_skips_only_keys_that_cannot_matter(kernels, fill, by_adding, spoilt):
    arrays = dict(zip("qkv", normal(0, (130, 8), (400, 8), (400, 8)), strict=True))
    if spoilt:
        arrays[spoilt[0]][[3, 390], 2] = spoilt[1]
    distance = np.arange(130)[:, None] + 150 - np.arange(400)
    seen = (distance >= 0) & (distance < 40)
    mask = Matrices(np.float32(np.where(seen, 0, fill) if by_adding else seen), [0], (400, 1))
    change = ScoreChange("add", mask) if by_adding else ScoreChange("keep", mask, fill)
    operands = [*(Matrices(each, [0], (8, 1)) for each in arrays.values()), None]
    call = calls.flash(operands, [change], operands[0], (130, 400, 8, 8), 1, zeroes_empty_rows=False)
    q, k, v, mask = wide(*arrays.values(), mask.tensor)
    scores = q @ k.T + mask if by_adding else torch.where(mask != 0, q @ k.T, fill)
    np.testing.assert_allclose(kernels.run(call)[0], scores.softmax(-1) @ v, atol=1e-5)


def test_attention_with_a_soft_cap_limits_and_sinks(kernels):
    q, k, v, sinks = normal(0, (70, 8), (100, 8), (100, 8), (70, 1))
    sinks[:2] = [[-np.inf], [200]]
    operands = [Matrices(each, [0], (each.shape[1], 1)) for each in (q, k, v, sinks)]
    steps = [("tanh", 0), ("multiply", 5), ("maximum", -2), ("minimum", 3), ("add", 1)]
    changes = [ScoreChange(name, None, number) for name, number in steps]
    call = calls.flash(operands, changes, operands[0], (70, 100, 8, 8), 0.2, zeroes_empty_rows=False)
    q, k, v, sinks = wide(q, k, v, sinks)
    scores = (5 * torch.tanh(0.2 * q @ k.T)).clip(-2, 3) + 1
    np.testing.assert_allclose(kernels.run(call)[0], torch.cat([scores, sinks], 1).softmax(1)[:, :-1] @ v, atol=3e-6)


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 3e-6), ("bfloat16", 0.01), ("q8_0", 0.02)])
def test_a_row_among_very_many_gets_what_it_would_alone(kernels, name, tolerance):
    x, weight, bias = normal(0, (2100, 1100), (40, 1100), 40)
    x[0], x[1, 5], x[2050:] = 0, 30, np.nan

    def run(x, live):
        linear = kernels.with_precision("coarse").linear(np.int32(live))
        return np.asarray(linear.project(x, None, [Projection(pack(weight, name), bias)], activation="relu")[0])[:live]

    actual = run(x, 2050)
    assert_close(actual, np.maximum(x[:2050].astype(float) @ weight.T + bias, 0), tolerance)
    np.testing.assert_array_equal(run(x[2040:], 5), actual[2040:2045])


def test_packed_sequences_each_get_what_they_would_alone(encoder):
    qkv, gain, bias = normal(0, (440, 3 * 52), 156, 156)
    starts = np.int32([0, 1, 1, 331, 400, 400])
    qkv[400:] = np.nan

    @jax.jit
    def run(qkv, starts):
        normed = encoder.linear(starts[-1]).normalise(qkv, Norm(gain, 0.1, centred=True, bias=bias))
        return encoder.packed_attention(*jnp.split(normed, 3, axis=1), starts, PackedSpec(2, 2, 26**-0.5))

    actual = run(qkv, starts)
    for begin, end in ((0, 1), (1, 331), (331, 400)):
        normed = functional.layer_norm(*wide(qkv[begin:end]), [156], *wide(gain, bias), 0.1)
        mixed = functional.scaled_dot_product_attention(*normed.reshape(-1, 3, 2, 26).permute(1, 2, 0, 3))
        assert_close(actual[begin:end], mixed.transpose(0, 1).reshape(-1, 52))
    if encoder.skips_padding:
        alone = run(np.roll(qkv, -331, axis=0), np.int32([0, 69, 69, 69, 69, 69]))
        np.testing.assert_array_equal(alone[:69], actual[331:400])


def test_packed_attention_takes_grouped_heads_a_band_and_tables_of_both_kinds(encoder):
    q, k, v, by_distance, by_pair = normal(0, (340, 4 * 10), (340, 2 * 10), (340, 2 * 7), (4, 599), (1, 300, 300))
    distances, starts = np.arange(-299, 300), np.int32([0, 37, 337])
    band = np.float32((distances >= -70) & (distances <= 5))[None]
    changes = [ScoreChange("add", by_distance), ScoreChange("add", by_pair), ScoreChange("keep", band, -np.inf)]
    actual = encoder.packed_attention(q, k, v, starts, PackedSpec(4, 2, 10**-0.5, before=70, after=5), changes)
    for begin, end in ((0, 37), (37, 337)):
        length = end - begin
        places = np.arange(length) - np.arange(length)[:, None] + 299
        bias = np.where(band[0, places], by_distance[:, places] + by_pair[:, :length, :length], -np.inf)
        heads = (x[begin:end].reshape(length, count, -1).swapaxes(0, 1) for x, count in ((q, 4), (k, 2), (v, 2)))
        mixed = functional.scaled_dot_product_attention(*wide(*heads, bias), enable_gqa=True)
        assert_close(actual[begin:end], mixed.transpose(0, 1).reshape(length, -1))


@pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")
def test_arguments_that_do_not_fit_are_refused():
    kernels = CpuKernels(instruction_sets()[0], 1)
    x, weight = normal(0, (4, 6), (3, 6))
    rows = Matrices(x, [0], (6, 1))
    for call in (
        calls.project(x[:, :5], None, [Layer(pack(weight))]),
        calls.project(x, None, [Layer(pack(weight), Epilogue(residual=x))]),
        calls.project(x, None, [Layer(replace(pack(weight), format=FORMATS["q8_0"]))]),
        calls.experts(x, np.zeros((3, 1), np.int32), pack(weight)),
        calls.map_rows(x, Norm(x[0, :4], 0.1), Epilogue()),
        calls.Call("gated", [x.shape]),
        calls.map_rows(x, None, Epilogue(activation=Activation("clamp", 0, math.inf)), np.int32(5)),
        calls.flash([rows, rows._replace(starts=[1]), rows, None], [], rows, (4, 4, 6, 6), 1, zeroes_empty_rows=False),
        calls.flash_packed(x, x, x, np.int32([0, 5]), PackedSpec(1, 1, 1)),
        calls.flash_packed(x, x, x, np.int32([0, 4]), PackedSpec(1, 1, 1), [ScoreChange("add", x[:1, :5])]),
    ):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit"):
            jax.block_until_ready(kernels.run(call))


def test_the_largest_sums_of_an_8_bit_product_do_not_saturate(kernels):
    patterns = (np.arange(256)[:, None] >> np.arange(64) % 32 // 4 & 1).astype(np.float32)  # Any quads of a block.
    x = np.concatenate([patterns, -patterns, 2 * patterns - 1, patterns * np.resize(np.float32([1, 0]), 64)])
    weight = np.float32([[1] * 64, [-1] * 64])
    actual = multiply(kernels.with_precision("coarse"), x, pack(weight, "q8_0"))
    np.testing.assert_allclose(actual, x @ weight.T, rtol=0.02, atol=0.3)
