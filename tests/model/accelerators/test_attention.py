"""The accelerators' paged attention in Triton's and Pallas' interpreters, against its definition in float64."""

import jax
import numpy as np
import pytest

from hloserve.model.kernels.gpu import GpuKernels
from hloserve.model.kernels.tpu import TpuKernels
from hloserve.model.kernels.triton.attention import Blocking, schedule
from hloserve.model.paging import Step
from tests.model.kernels.test_paged_attention import LAYERS, definition, make_config, make_sequences, run_in_chunks

GPU, TPU = GpuKernels(capability=90), TpuKernels()
WINDOW = LAYERS["window"] | LAYERS["partial RoPE"] | {"score_scale": 0.3}
CAPPED = LAYERS["capped"] | LAYERS["no RoPE"]

pytestmark = pytest.mark.usefixtures("interpreted")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kernels", "heads", "dtype", "layer"),
    [
        (GPU, (6, 2, 24), "float32", WINDOW),  # Neither the group nor the head is a power of two.
        slow(GPU, (2, 2, 32), "float32", CAPPED),
        slow(GPU, (4, 1, 256), "bfloat16", {}),
        slow(GPU, (71, 1, 16), "float32", LAYERS["window of one"]),
        (TPU, (6, 3, 24), "float32", WINDOW | {"score_cap": 1.5}),  # Both the heads and their size need padding.
        slow(TPU, (6, 3, 24), "bfloat16", {}),
    ],
    ids=lambda value: getattr(value, "backend", None),
)
def test_attention_agrees_with_its_definition_in_a_cache_full_of_nans(kernels, heads, dtype, layer):
    config = make_config(*heads, **layer)
    sequences, tolerance = make_sequences(config), 2e-5 if dtype == "float32" else 0.04
    for sequence, actual in zip(sequences, run_in_chunks(kernels, config, sequences, 70, dtype), strict=True):
        np.testing.assert_allclose(actual, definition(config, *sequence), atol=tolerance)


@pytest.mark.slow
def test_one_sequence_of_nans_does_not_reach_the_others():
    config = make_config()
    sequences = make_sequences(config)
    sequences[1] = [part * np.nan for part in sequences[1]]
    first, poisoned, last = run_in_chunks(GPU, config, sequences, 70)
    assert np.isnan(poisoned).all()
    assert np.isfinite(first).all()
    assert np.isfinite(last).all()


def make_step(spans, tokens, sequences):
    positions, owners = np.zeros((2, tokens), np.int32)
    live = sum(map(len, spans))
    positions[:live] = np.concatenate(spans)
    owners[:live] = np.repeat(np.arange(len(spans)), [len(span) for span in spans])
    return Step(np.int32(live), positions, owners, np.zeros((sequences, 1), np.int32))


@pytest.mark.parametrize(("tokens", "window"), [(24, None), (536, 1000)])
def test_a_tokens_pieces_cover_its_context_once_whatever_the_step(tokens, window):
    blocking, rng = Blocking(tokens, sequences=16, heads=28, kv_heads=4, head_dim=128), np.random.default_rng(0)
    for _ in range(40):
        count = rng.integers(1, 17)
        lengths = 1 + rng.multinomial(rng.integers(tokens - count + 1), rng.dirichlet([0.3] * count))
        starts = (10 ** rng.uniform(0, 5, count)).astype(int)
        step = make_step([range(start, start + n) for start, n in zip(starts, lengths, strict=True)], tokens, 16)
        tasks, pieces = jax.device_get(schedule(step, blocking, window))
        assert not pieces.count[step.live :].any()
        assert pieces.count.max() <= 32
        for token, position in enumerate(step.positions[: step.live]):
            own = pieces.first_task[token] + np.arange(pieces.count[token])
            place = pieces.first_row[token] // blocking.group
            assert (tasks.first_token[own] + place == token).all()
            assert (tasks.first_position[own] + place == position).all()
            assert (place < tasks.tokens[own]).all()
            assert (tasks.sequence[own] == step.sequences[token]).all()
            assert (tasks.first_keys[own[1:]] == tasks.end_keys[own[:-1]]).all()
            assert tasks.first_keys[own[0]] * blocking.keys <= (max(0, position + 1 - window) if window else 0)
            assert tasks.end_keys[own[-1]] * blocking.keys > position


def test_one_long_stream_is_spread_over_hundreds_of_programs_and_a_window_skips_what_it_hides():
    blocking, step = Blocking(8, sequences=16, heads=32, kv_heads=8, head_dim=128), make_step([[8191]], 8, 16)
    tasks, _ = schedule(step, blocking, None)
    assert np.count_nonzero(tasks.tokens) * blocking.kv_heads == 256
    tasks, _ = schedule(step, blocking, 512)
    assert (tasks.end_keys - tasks.first_keys).sum() * blocking.keys == 512
