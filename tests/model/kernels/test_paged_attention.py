"""The CPU's versions of paged attention, against the definition written out in float64."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from scipy.linalg import hadamard

from hloserve.model.decoder_step import attention_of
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.paging import PAGE, Q8_0_CACHE, AttentionSpec, Step, pages_for
from hloserve.model.rope import rope_table
from hloserve.model.spec import Rope, plain_decoder
from tests.model.quantised import through_q8_0

TUNED = [CpuKernels(isa, 2) for isa in instruction_sets()]
every_kernel = pytest.mark.parametrize("kernels", [XlaKernels(), *TUNED], ids=lambda kernels: kernels.name)
every_tuned_kernel = pytest.mark.parametrize("kernels", TUNED, ids=lambda kernels: kernels.name)
LENGTHS, PADDED = [150, 37, 1], 192
LONG = [530, 257]  # The tuned kernels cut a context into segments of 256 slots.
LAYERS = {
    "window": {"window": 21},
    "window of one": {"window": 1},
    "capped": {"score_cap": 1.5, "score_scale": 0.4, "window": 130},
    "partial RoPE": {"rope": Rope(dims=10, theta=500, scale=1.2)},
    "no RoPE": {"rope": None},
}


def make_config(heads=6, kv_heads=2, head_dim=24, **layer):
    sizes = {"layers": 1, "hidden_size": 8, "ffn_size": 8, "vocab_size": 8}
    return plain_decoder(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **sizes).with_layers(**layer)


def make_sequences(config, lengths=LENGTHS):
    rng = np.random.default_rng(0)
    heads = (config.heads, config.kv_heads, config.kv_heads)
    return [[rng.standard_normal((n, count, config.head_dim), np.float32) for count in heads] for n in lengths]


def as_q8_0_has_them(q, k, v):
    """Padded to whole blocks and rounded, the queries and keys after a Hadamard transform of each block."""
    head_dim = q.shape[-1]
    q, k, v = (np.pad(x, [(0, 0), (0, 0), (0, -head_dim % 32)]) for x in (q, k, v))
    q, k = ((x.reshape(-1, 32) @ hadamard(32) / 32**0.5).reshape(x.shape) for x in (q, k))
    return through_q8_0(q, np.float32), through_q8_0(k), through_q8_0(v)[..., :head_dim]


def definition(config, q, k, v, rounded=lambda *qkv: qkv):
    (layer,) = config.layers
    turns = np.ones((len(q), config.head_dim // 2), complex)
    if rope := layer.rope:
        angles = np.outer(np.arange(len(q)), rope.theta ** -(np.arange(0, rope.dims, 2) / rope.dims))
        turns[:, : rope.dims // 2] = rope.scale * np.exp(1j * angles)
    q, k = ((x.astype(float).view(complex) * turns[:, None]).view(float) for x in (q, k))
    q, k, v = rounded(q, k, v)
    k, v = (np.repeat(x, config.heads // config.kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("thd,shd->hts", q, k) * layer.score_scale
    scores = layer.score_cap * np.tanh(scores / layer.score_cap) if layer.score_cap else scores
    weights = np.triu(np.tril(np.exp(scores)), 1 - (layer.window or len(q)))
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=-1, keepdims=True), v)


def run_in_chunks(kernels, config, sequences, chunk, dtype=np.float32, table=None):
    """Feeds every sequence `chunk` tokens a step, into shuffled pages that start out full of NaN."""
    lengths = [len(q) for q, _, _ in sequences]
    pages = len(lengths) * pages_for(max(lengths))
    if table is None:
        table = np.random.default_rng(1).permutation(pages).reshape(len(lengths), -1).astype(np.int32)
    (layer,) = config.layers

    @partial(jax.jit, donate_argnums=4)
    def attend(step, *inputs):
        rotations = layer.rope and jax.numpy.asarray(rope_table(layer.rope, table.shape[1] * PAGE))[step.positions]
        return kernels.attention(step, attention_of(config, layer), rotations)(*inputs)

    cache = jax.numpy.full_like(
        kernels.empty_cache(attention_of(config, layer), pages, np.dtype(dtype)), -1 if dtype == Q8_0_CACHE else np.nan
    )
    outputs = [[] for _ in sequences]
    for start in range(0, max(lengths), chunk):
        tokens = [(s, p) for s, length in enumerate(lengths) for p in range(start, min(length, start + chunk))]
        padded = tokens + [(0, 0)] * (PADDED - len(tokens))
        owners, positions = np.array(padded, np.int32).T
        qkv = [np.stack([sequences[s][part][p] for s, p in padded]) for part in range(3)]
        mixed, cache = attend(Step(np.int32(len(tokens)), positions, owners, table), *qkv, cache)
        for (s, _), row in zip(tokens, np.asarray(mixed), strict=False):
            outputs[s].append(row)
    return [np.stack(rows) for rows in outputs]


@every_kernel
@pytest.mark.parametrize("shape", [(6, 2, 24), (2, 2, 128), (7, 1, 64), (3, 3, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 5e-3)])
def test_agrees_with_the_definition(kernels, shape, dtype, tolerance):
    config = make_config(*shape)
    sequences = make_sequences(config)
    for sequence, actual in zip(sequences, run_in_chunks(kernels, config, sequences, 23, dtype), strict=True):
        np.testing.assert_allclose(actual, definition(config, *sequence), rtol=0, atol=tolerance)


@every_kernel
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_agrees_with_the_definition(kernels, name):
    config = make_config(**LAYERS[name])
    sequences = make_sequences(config)
    for sequence, actual in zip(sequences, run_in_chunks(kernels, config, sequences, 23), strict=True):
        np.testing.assert_allclose(actual, definition(config, *sequence), rtol=0, atol=2e-5)


@every_tuned_kernel
@pytest.mark.parametrize(("heads", "window"), [(2, None), (6, None), (2, 21), (6, 40)])
def test_chunking_changes_no_bit(kernels, heads, window):
    config = make_config(heads, 2, 64, window=window)
    sequences = make_sequences(config)
    whole = run_in_chunks(kernels, config, sequences, 150, np.float16)
    for chunk in (1, 7):
        for actual, expected in zip(run_in_chunks(kernels, config, sequences, chunk, np.float16), whole, strict=True):
            np.testing.assert_array_equal(actual, expected)


@every_tuned_kernel
@pytest.mark.parametrize(("shape", "layer"), [((6, 2, 24), "window"), ((2, 2, 128), "capped"), ((7, 1, 80), "no RoPE")])
def test_a_q8_0_cache_agrees_with_the_definition_on_rounded_inputs(kernels, shape, layer):
    config = make_config(*shape, **LAYERS[layer])
    sequences = make_sequences(config)
    for sequence, actual in zip(sequences, run_in_chunks(kernels, config, sequences, 23, Q8_0_CACHE), strict=True):
        errors = np.abs(actual - definition(config, *sequence, as_q8_0_has_them))
        # Now and then float32 rounds a code the other way.
        assert np.quantile(errors, 0.9) < 2e-6
        assert errors.max() < 0.01
        np.testing.assert_allclose(actual, definition(config, *sequence), rtol=0, atol=0.06)


def test_a_q8_0_cache_takes_little_more_than_half_the_bytes():
    kernels, config = CpuKernels("portable", 1), AttentionSpec(heads=6, kv_heads=2, head_dim=64, score_scale=1.0)
    assert kernels.empty_cache(config, 3, Q8_0_CACHE).nbytes == 3 * kernels.page_bytes(config, Q8_0_CACHE)
    assert kernels.page_bytes(config, Q8_0_CACHE) / kernels.page_bytes(config, np.dtype(np.float16)) == 34 / 64


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (Q8_0_CACHE, 0.06)])
def test_threads_that_share_a_long_context_change_no_bit(isa, dtype, tolerance):
    config = make_config(2, 1, 32)
    sequences = make_sequences(config, LONG)
    alone = run_in_chunks(CpuKernels(isa, 1), config, sequences, 95, dtype)
    shared = run_in_chunks(CpuKernels(isa, 4), config, sequences, 7, dtype)
    for sequence, actual, expected in zip(sequences, shared, alone, strict=True):
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_allclose(actual, definition(config, *sequence), rtol=0, atol=tolerance)


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_that_keep_to_their_own_tokens_change_no_bit(threads):
    config, isa = make_config(9, 3, 16), instruction_sets()[0]
    sequences = make_sequences(config)
    alone = run_in_chunks(CpuKernels(isa, 1), config, sequences, 7)
    shared = run_in_chunks(CpuKernels(isa, threads), config, sequences, 149)
    for actual, expected in zip(shared, alone, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [(XlaKernels(), np.float16), *itertools.product(TUNED, [np.float16, Q8_0_CACHE])],
    ids=lambda each: getattr(each, "name", None),
)
def test_one_sequence_of_nans_does_not_reach_the_others(kernels, dtype):
    config = make_config()
    sequences = make_sequences(config)
    sequences[1] = [part * np.nan for part in sequences[1]]
    first, poisoned, last = run_in_chunks(kernels, config, sequences, 23, dtype)
    assert np.isnan(poisoned).all()
    assert np.isfinite(first).all()
    assert np.isfinite(last).all()


@every_kernel
def test_a_float16_cache_rounds_as_numpy_does_and_saturates(kernels):
    config = make_config(1, 1, 16)
    sequences = make_sequences(config)
    values = np.array([1e9, -1e9, 65519, 2049, 2051, 6e-8, 3e-8, -1e-5, 6.1e-5, 0, 1 / 3, -2.5, 1e-12, 7, 8, 9], "f")
    sequences[2][2][0, 0] = values
    only_token = run_in_chunks(kernels, config, sequences, 150, np.float16)[2][0, 0]
    np.testing.assert_array_equal(only_token, values.clip(-65504, 65504).astype(np.float16))


@every_tuned_kernel
def test_a_page_outside_the_cache_is_an_error(kernels):
    config = make_config()
    with pytest.raises(Exception, match="out of range"):
        run_in_chunks(kernels, config, make_sequences(config), 150, table=np.full((3, 10), 30, np.int32))
