"""What `verify` proves, what it only tests, and the input that it hands over."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.verify.report.text import render
from hlo.verify.verifier import verify_file
from tests.commands import hloserve
from tests.hlo.exporters import twisted
from tests.hlo.mutations import dump_text, verify_text
from tests.hlo.test_verify import edit, some_slow


def verify_twisted(folder, **twists):
    return verify_file(twisted.export(folder / "model.jax", **twists), family="auto")


def at_one_start(x, at):
    return x * jnp.where(at[0] == 17, 2, 1)


def in_one_order(x):
    """The quick runs have ten tokens, and the experts 24 orders."""
    return x + (jnp.diff(x[..., jnp.array([2, 0, 3, 1])]) > 0).all(-1, keepdims=True) * jnp.arange(4) * x.std()


def table_of(positions):
    angles = np.outer(positions, 1e4 ** (-np.arange(0, twisted.HEAD, 2) / twisted.HEAD))
    return lambda x, at: [jnp.asarray(f(angles), jnp.bfloat16)[at][:, None] for f in (np.cos, np.sin)]


def in_16_bits(x):
    return x.astype(jnp.bfloat16)


def rounded_at_17(x, at):
    large = jnp.where(at == 17, 12582912.0, 0)[:, None]
    return (x + large) - large


# The quick runs start at both ends of the cache, so only the proof stands in the way of these.
DECODE = {"tokens": (2, 3), "slots": 40}
NARROW = {"tokens": (1, 1), "slots": 600, "logits": in_16_bits}
UNPROVABLE = {
    "a rounding at one position": DECODE | {"q": rounded_at_17},
    "a floor under the scores": {"scores": lambda x: jnp.maximum(x, -1e4)},
    "a floor under the router's": {"experts": 4, "routed": lambda x: jnp.maximum(x * 1024, -1e4) / 1024},
    "a mask that is undone": DECODE | {"scores": lambda x, q, k: x + jnp.where((q == 20) & (k == 7), 1e4, 0)},
    "a 16-bit table with a wrong row": NARROW | {"turns": table_of(np.arange(600) + (np.arange(600) == 500))},
    "a 16-bit module's ids": NARROW | {"ids": lambda x: in_16_bits(x).astype(np.int32)},
    "a 16-bit module's mask": NARROW | {"seen": lambda x, q, k: in_16_bits(k) <= in_16_bits(q)},
    "a count in 16 bits": {"tokens": (1, 300), "positions": lambda x: jax.lax.iota(jnp.bfloat16, 300) * np.float32(1)},
    "one start": DECODE | {"v": at_one_start},
    "one slot": DECODE | {"seen": lambda x, q, k: x & ((q != 20) | (k != 7))},
    "one write": DECODE | {"slot": lambda x: x + (x == 17)},
    "one order of the experts": {"experts": 4, "routed": in_one_order},
    "positions in 16 bits": {
        "tokens": (1, 1),
        "slots": 300,
        "positions": lambda x: x.astype(jnp.bfloat16) * np.float32(1),
    },
}


@pytest.mark.parametrize("name", some_slow(UNPROVABLE, quick=["one slot", "a 16-bit module's ids"]))
def test_a_fault_on_a_few_inputs_is_not_proved_away(name, tmp_path):
    report = verify_twisted(tmp_path, **UNPROVABLE[name])
    assert report.verdict == "mismatch", render(report)


@pytest.mark.slow
def test_a_right_16_bit_table_is_proved(tmp_path):
    assert verify_twisted(tmp_path, **NARROW, turns=table_of(np.arange(600))).is_proved


@pytest.mark.slow
def test_a_wrong_mask_comes_with_the_position_that_shows_it(tmp_path):
    report = verify_twisted(tmp_path, tokens=(1, 1), slots=1500, seen=lambda x, q, k: x & ((q != 1201) | (k != 77)))
    assert report.witness_arrays()[0]["start"].tolist() == [1201]


def test_an_identity_without_a_proof_is_a_match_with_its_lines(tmp_path):
    report = verify_twisted(tmp_path, gate=lambda x: jnp.log(jnp.exp(x / 64)) * 64)
    assert (report.verdict, report.to_json()["proved"]) == ("match", False), render(report)
    ((first, last),) = [each.unproved_lines for each in report.comparisons if not each.proved]
    assert any("stablehlo.log " in report.module.quote(line) for line in range(first, last + 1))
    assert f"tested: lines {first} to {last}" in render(report)


@pytest.mark.slow
def test_a_guard_that_is_neither_proved_nor_tripped_cannot_be_checked(tmp_path):
    report = verify_twisted(tmp_path, logits=lambda x: jnp.where(x * x + 1 < x, 0, x))
    assert (report.verdict, report.is_proved) == ("error", False), render(report)
    assert re.match(r"line \d+: this compare has no counterpart", report.error)


def test_a_sum_that_rounds_on_purpose_is_a_mismatch(tmp_path):
    report = verify_twisted(tmp_path, gate=lambda x: (x + 12582912) - 12582912)
    assert "rounds its values away" in report.first_mismatch.message


@pytest.mark.parametrize(("index", "norm"), [(2, "before attention"), (3, "before feed-forward")])
def test_a_finding_says_which_norm(index, norm):
    report = verify_text(edit(dump_text("xla_prefill"), "stablehlo.rsqrt", "stablehlo.sqrt", index)[0])
    assert (report.to_json()["first_mismatch"]["norm"], f"layer 1, norm {norm}, line" in render(report)) == (norm, True)


def test_a_factor_that_only_a_later_epsilon_shows():
    scaled = r"%m = \2\n%k = stablehlo.constant dense<1.003> : \3\n\1 = stablehlo.multiply %m, %k : \3"
    text, _ = edit(dump_text("hf_olmo2"), r"(%\d+) = (stablehlo.dot_general .*batching.*-> (.*))", scaled, -1)
    assert verify_text(text, family="olmo2").verdict == "mismatch"


@pytest.mark.slow
def test_the_witness_of_a_distant_clip_parts_the_module_from_the_original(tmp_path):
    clipped = r"%m = \2\n%k = stablehlo.constant dense<5000.0> : \3\n\1 = stablehlo.minimum %m, %k : \3"
    text, line = edit(dump_text("xla_prefill"), r"(%\d+) = (stablehlo.add .* (tensor<2x6x32xf32>))", clipped, 2)
    (tmp_path / "right.mlir").write_text(dump_text("xla_prefill"))
    (tmp_path / "wrong.mlir").write_text(text)
    done = hloserve("verify", tmp_path / "wrong.mlir", "--json", "--witness", tmp_path / "in.npz")
    assert json.loads(done.stdout)["first_mismatch"]["line"] == line + 2
    assert "the inputs of the module" in done.stderr
    for name in ("right", "wrong"):
        hloserve(
            "run", tmp_path / f"{name}.mlir", "--inputs", tmp_path / "in.npz", "--output", tmp_path / f"{name}.npz"
        )
    right, wrong = (np.load(tmp_path / f"{name}.npz")["output_0"] for name in ("right", "wrong"))
    assert abs(right - wrong).max() > 0.01 * abs(right).mean()


def test_a_module_with_its_own_weights_gives_the_inputs_of_the_stage(tmp_path):
    arrays, subject = verify_twisted(tmp_path, gate=lambda x: -x).witness_arrays()
    assert (subject, arrays["stream"].shape) == ("the feed-forward of layer 0 alone, by their roles", (2, 5, 16))
    assert "layers.0.w_gate" in arrays
