"""Guards that no trial reaches: each is a mismatch at its line, unless it has a part or is dead."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.verify.report.text import render
from hlo.verify.verifier import verify_file
from tests.hlo.exporters import twisted
from tests.hlo.test_verify import some_slow

FAR = 1e7


def clipped(x):
    return x.clip(-FAR, FAR)


def stable_sigmoid(x):
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, small) / (1 + small)


def softmax_with(guard):
    def softmax(x):
        powers = jnp.exp(x - x.max(-1, keepdims=True))
        return powers / guard(powers.sum(-1, keepdims=True))

    return softmax


# Each has its hooks, and the operation that must be reported: the guard, or the one through which it acts.
UNACCOUNTED = {
    **{
        f"clip_{place}": ({place: clipped}, "maximum")
        for place in ("embedded", "qkv", "v", "scores", "stream", "gate", "logits", "matrix", "table")
    },
    "clip_norm_within_reach": ({"normed": lambda x: x.clip(-3.99, 3.99)}, "maximum"),
    "clip_variance": ({"variance": lambda x: jnp.minimum(x, 1e30)}, "minimum"),
    "clip_cache": ({"slots": 9, "cached": clipped}, "maximum"),
    "clip_router": ({"experts": 4, "routed": clipped}, "maximum"),
    "clip_only_v_near": ({"v": lambda x: x.clip(-500, 500)}, ""),
    "smooth_clip_stream": ({"stream": lambda x: FAR * jnp.tanh(x / FAR)}, "tanh"),
    "smooth_clip_gate": ({"gate": lambda x: FAR * jnp.tanh(x / FAR)}, "tanh"),
    "select_outliers": ({"stream": lambda x: jnp.where(x > FAR, 0, x)}, "compare|select"),
    "abs_outliers": ({"stream": lambda x: x * (jnp.abs(x) < FAR)}, "abs|multiply"),
    "sign_outliers": ({"logits": lambda x: x * jnp.sign(FAR - x)}, ""),
    "floor_outliers": ({"stream": lambda x: x + jnp.floor(x * x / FAR**2)}, "floor"),
    "integer_outliers": ({"stream": lambda x: x + FAR * (x / FAR).astype(int)}, "convert"),
    "gate_switch_far_out": ({"gate": lambda x: x - jnp.maximum(x - 900, 0)}, "maximum"),
    "ceiling_on_powers": ({"softmax": softmax_with(lambda total: jnp.minimum(total, 4.999))}, "minimum"),
    "dropped_small_shares": ({"shares": lambda x: jnp.where(x < 1e-12, 0, x)}, "compare"),
    "dropped_small_experts": ({"experts": 4, "mix": lambda x: jnp.where(x < 1e-9, 0, x)}, "compare"),
    "blanked_token": ({"embedded": lambda x, tokens: x * (tokens != 1234)[..., None]}, "compare|multiply"),
    "replaced_token": ({"ids": lambda x: jnp.where(x == 1234, 0, x)}, "select"),
    "token_pair": ({"logits": lambda x, tokens: x + (tokens + jnp.roll(tokens, 1, 1) == 77)[..., None]}, "compare"),
    "padding_token": ({"seen": lambda x, tokens: x & (tokens != 1234)[:, None, None]}, "compare|and"),
    "blanked_row": ({"table": lambda x: x.at[1234].set(0)}, "scatter"),
}
ACCOUNTED = {
    "plain": {},
    "norm_bound": {"normed": lambda x: x.clip(-5, 5)},  # No element of a norm of 16 is over 4.
    "shares_bound": {"shares": lambda x: x.clip(0, 1)},
    "variance_floor": {"variance": lambda x: jnp.maximum(x, 0)},
    "ids_in_vocabulary": {"ids": lambda x: x.clip(0, twisted.VOCABULARY - 1).astype(np.int16)},
    "non_finite": {"logits": lambda x: jnp.nan_to_num(x)},
    "stable_sigmoid": {"sigmoid": stable_sigmoid},
    "saturated_sigmoid": {"sigmoid": lambda x: 1 / (1 + jnp.exp(-x.clip(-80, 80)))},
    "experts": {"experts": 4},
    "floor_under_shares": {"experts": 4, "mix": lambda x: x / jnp.maximum(x.sum(-1, keepdims=True), 1e-9)},
    "positive_shares": {"experts": 4, "mix": lambda x: jnp.where(x > 0, x, 0)},
    "floor_under_powers": {"softmax": softmax_with(lambda total: jnp.maximum(total, 1e-9))},
    "zero_sum_of_powers": {"softmax": softmax_with(lambda total: jnp.where(total == 0, 1, total))},
    "floor_under_mask": {"softmax": lambda x: jax.nn.softmax(jnp.maximum(x, -65504))},
    "wrapped_ids": {"ids": lambda x: x % twisted.VOCABULARY},
}
QUICK = ["clip_logits", "clip_norm_within_reach", "smooth_clip_stream", "blanked_token", "dropped_small_experts"]


@pytest.mark.parametrize("name", some_slow(UNACCOUNTED, quick=QUICK))
def test_a_guard_with_no_part_is_a_mismatch_at_its_line(name, tmp_path):
    twists, word = UNACCOUNTED[name]
    report = verify_file(twisted.export(tmp_path / "model.jax", **twists), family="auto")
    assert report.verdict == "mismatch", render(report)
    assert re.search(rf"stablehlo\.({word})", report.module.quote(report.first_mismatch.line)), render(report)


@pytest.mark.parametrize("name", some_slow(ACCOUNTED, quick=["norm_bound", "stable_sigmoid"]))
def test_a_guard_that_is_dead_or_has_a_part_matches(name, tmp_path):
    report = verify_file(twisted.export(tmp_path / "model.jax", **ACCOUNTED[name]), family="auto")
    assert report.verdict == "match", render(report)


@pytest.mark.slow
def test_the_clip_of_a_family_must_be_on_q_k_and_v(tmp_path):
    def normed_and_clipped(x):
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)).clip(-3, 3)

    for v, verdict in ((lambda x: x.clip(-3, 3), "match"), (lambda x: x.clip(-3, 3).clip(-2, FAR), "mismatch")):
        path = twisted.export(tmp_path / "model.jax", experts=4, q=normed_and_clipped, k=normed_and_clipped, v=v)
        assert verify_file(path, family="olmoe").verdict == verdict
