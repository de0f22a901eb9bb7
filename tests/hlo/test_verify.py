"""Modules from real exporters (see exporters/make_dumps.py), whole and with faults."""

import itertools
import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from hlo.export.presets import PRESETS, prefill_signature
from hlo.verify.compare.against import check_same_model
from hlo.verify.finding import MismatchError
from hlo.verify.flax_model import lower
from hlo.verify.recognise.positions import _fit_rope
from hlo.verify.report.html import render_html
from hlo.verify.report.text import render
from hlo.verify.verifier import verify_file
from hloserve.model.spec import Rope, plain_decoder
from tests.hlo.exporters import jax_llama
from tests.hlo.mutations import dump_text, judge, verify_text

USUAL = {"layers": 3, "hidden_size": 32, "heads": 4, "kv_heads": 2, "ffn_size": 56, "vocab_size": 90}
USUAL |= {"tied_embeddings": False, "qkv_bias": False, "dtype": "float32", "rope_theta": None}
OWN = USUAL | {"norm_eps": 1e-5, "rope_layout": "pairs"}
HF = USUAL | {"norm_eps": 1e-6, "rope_layout": "halves"}
JAX = HF | {"hidden_size": 24, "ffn_size": 40, "vocab_size": 70, "tied_embeddings": True, "rope_theta": 500000}
MATCHES = {
    "xla_prefill": OWN | {"batch": 2, "length": 6, "slots": 20},
    "xla_decode": OWN | {"batch": 1, "length": 1},
    "xla_sizes_coincide": OWN | {"hidden_size": 64, "heads": 8, "kv_heads": 8, "ffn_size": 64, "vocab_size": 64},
    "xla_sizes_coincide_heads_first": OWN | {"hidden_size": 16, "kv_heads": 4, "rope_layout": "halves"},
    "xla_real_tables": OWN | {"norm_eps": 1e-6},
    "xla_halves_returned": OWN | {"rope_layout": "halves"},
    "xla_scalar_arguments": OWN | {"norm_eps": None},
    "xla_bfloat16": OWN | {"dtype": "bfloat16"},
    "xla_float16": OWN | {"dtype": "float16", "rope_layout": "halves"},
    "torchax_own": OWN,
    "torchax_hf": HF,
    "hf_eager": HF,
    "hf_sdpa_bfloat16": HF | {"dtype": "bfloat16"},
    "hf_mask_and_positions": HF,
    "hf_scalar_arguments": HF | {"norm_eps": None},
    "hf_llama3": HF | {"tied_embeddings": True, "head_dim": 16},
    "hf_qwen2": HF | {"qkv_bias": True},
    "jax_prefill": JAX,
    "jax_decode_composite": JAX | {"length": 1},
    "jax_scalar_arguments": JAX | {"norm_eps": None},
}
QUICK = ("xla_prefill", "xla_decode", "xla_sizes_coincide", "xla_real_tables", "xla_scalar_arguments", "hf_qwen2")
QUICK += ("hf_sdpa_bfloat16", "hf_mask_and_positions", "jax_prefill")


def some_slow(names, quick):
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def edit(text, pattern, replacement, index):
    """The edited text, and the line of the edit."""
    match = list(re.finditer(pattern, text))[index]
    return text[: match.start()] + match.expand(replacement) + text[match.end() :], text.count(
        "\n", 0, match.start()
    ) + 1


@pytest.mark.parametrize("name", some_slow(MATCHES, quick=QUICK))
def test_a_llama_matches_with_its_configuration(name):
    report = verify_text(dump_text(name))
    assert (report.verdict, report.is_proved) == ("match", True), render(report)
    assert report.config | MATCHES[name] == report.config
    assert all(port.role for port in report.binding.signature.arguments)


@pytest.mark.parametrize(("name", "words"), [("xla_gelu", "GELU"), ("hf_gpt2", "GPT-2")])
def test_another_architecture_is_told_what_differs(name, words):
    report = verify_text(dump_text(name))
    assert (report.verdict, report.nearest) == ("mismatch", None)
    assert words in report.first_mismatch.message


FAULTS = {
    "norm": (r"stablehlo.rsqrt", "stablehlo.sqrt", 3),
    "RoPE": (r"complex (%\d+), (%\d+)", r"complex \2, \1", 2),
    "cache write": (
        r"stablehlo.return (%arg\d+) :",
        r"%x = stablehlo.negate \1 : tensor<f32>  stablehlo.return %x :",
        2,
    ),
    "scores": (r"divide (%\d+, %cst)", r"multiply \1", 1),
    "softmax": (r"stablehlo.exponential", "stablehlo.logistic", 1),
    "feed-forward": (r"stablehlo.logistic", "stablehlo.tanh", 1),
}


@pytest.mark.parametrize("part", FAULTS)
def test_a_fault_in_one_layer_is_placed_beside_its_sibling(part):
    text, line = edit("Title\n\n```mlir\n" + dump_text("xla_prefill") + "```\nThanks!", *FAULTS[part])
    report = verify_text(text)
    finding = report.first_mismatch
    assert (finding.layer, finding.part, finding.sibling) == (1, part, 0)
    assert line in finding.differing_lines
    assert finding.line == line - 2 * (part == "cache write")
    assert finding.error > finding.tolerance
    assert text.split("\n")[line - 1].strip()[:40] in render(report)
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["first_mismatch"]["line"] == finding.line


@pytest.mark.parametrize("part", ["norm", "scores", "softmax", "feed-forward"])
def test_a_fault_in_every_layer_is_placed_by_its_values(part):
    pattern, replacement, _ = FAULTS[part]
    finding = verify_text(re.sub(pattern, replacement, dump_text("xla_prefill"))).first_mismatch
    assert (finding.layer, finding.part, finding.line) == (0, part, edit(dump_text("xla_prefill"), pattern, "", 0)[1])


@pytest.mark.parametrize("seed", range(4))
def test_a_random_edit_is_judged_as_float64_judges_it(seed):
    assert judge(seed).agrees


def test_a_layer_that_is_skipped_is_not_a_smaller_llama():
    text = dump_text("xla_prefill")
    residuals = re.findall(r"(%\d+) = stablehlo.add %\d+, %\d+ : tensor<2x6x32xf32>", text)
    assert len(residuals) == 6
    report = verify_text(re.sub(rf"{residuals[-1]}\b(?! =)", residuals[3], text))
    assert "never reaches a result" in report.first_mismatch.message


def test_a_wrong_operand_is_placed_by_the_value_that_nothing_uses():
    text, line = edit(dump_text("xla_real_tables"), r"%97 = stablehlo.reshape %96", "%97 = stablehlo.reshape %46", 0)
    finding = verify_text(text).first_mismatch
    assert (finding.line, "nothing uses the result" in finding.message) == (line, True)


def test_a_new_epsilon_everywhere_is_another_llama():
    text = dump_text("xla_prefill")
    before, after = verify_text(text), verify_text(text.replace("9.99999974E-6", "1.003E-5"))
    assert (after.verdict, after.config["norm_eps"]) == ("match", 1.003e-5)
    with pytest.raises(MismatchError, match=r"norm_eps is 1\.003e-05 here, but 1e-05"):
        check_same_model(after, before)


def test_against_accepts_a_decode_step_and_rejects_swapped_arguments(tmp_path):
    for name in ("xla_prefill", "xla_decode"):
        (tmp_path / name).write_text(dump_text(name))
    report = verify_file(tmp_path / "xla_prefill", against=tmp_path / "xla_decode")
    assert report.verdict == "match"
    gate, up = (
        f"%arg{[port.name for port in report.binding.signature.arguments].index(f'layers.1.w_{x}')},"
        for x in ("gate", "up")
    )
    (tmp_path / "swapped").write_text(
        re.sub(f"{gate}|{up}", lambda m: up if m[0] == gate else gate, dump_text("xla_prefill"))
    )
    assert "layers.1.w_" in verify_file(tmp_path / "swapped", against=tmp_path / "xla_prefill").first_mismatch.message


@pytest.mark.parametrize("name", some_slow(["xla_prefill", "jax_prefill", "xla_bfloat16"], quick=["xla_prefill"]))
def test_end_to_end(name, tmp_path):
    (tmp_path / "dump.mlir").write_text(dump_text(name))
    report = verify_file(tmp_path / "dump.mlir", full=True)
    assert report.verdict == "match", render(report)
    assert [each.layers for each in report.end_to_end] == [[], [0], [0], [1], [1], [2], [2], []]
    assert report.end_to_end[-1].error > 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: "", "no StableHLO module"),
        (lambda text: text.encode("utf-16").decode("latin-1"), "UTF-8"),
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text + text, "2 modules"),
        (lambda text: "\n\n" + text.replace("stablehlo.rsqrt", "stablehlo.rsqrt oops"), r"line \d\d"),
        (
            lambda text: re.sub(
                r"stablehlo.logistic (%\d+) : (.*)", r"stablehlo.custom_call @f(\1) : (\2) -> \2", text
            ),
            "@f",
        ),
        (
            lambda text: "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }",
            "not a language",
        ),
        (lambda text: "func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }", "token"),
    ],
)
def test_what_cannot_be_checked_is_an_error_with_its_reason(change, reason):
    report = verify_text(change(dump_text("xla_prefill")))
    assert report.verdict == "error"
    assert re.search(reason, report.error)


def test_a_windows_file_with_locations_keeps_its_own_lines():
    text, line = edit(dump_text("xla_prefill"), r"stablehlo.logistic (.*)", r'stablehlo.tanh \1 loc("m.py(1)":9:9)', 2)
    assert verify_text("\ufeff" + text.replace("\n", "\r\n") + '#loc = loc("a":1:1)').first_mismatch.line == line


def test_the_export_verifies_and_the_preset_is_llama2_7b():
    preset = PRESETS["llama2-7b"]
    assert (len(preset.arguments), preset.results[0].type.shape) == (359, (8, 100, 32000))
    small = plain_decoder(layers=2, hidden_size=32, heads=2, kv_heads=2, head_dim=16, ffn_size=40, vocab_size=50)
    signature = prefill_signature(small, 2, 5, 16)
    report = verify_text(lower(signature))
    assert report.verdict == "match"
    assert [each["role"] for each in report.arguments] == [port.name for port in signature.arguments]


def test_the_page_in_a_browser(browser):
    text, line = edit(dump_text("xla_prefill"), r"stablehlo.logistic (.*)", r"stablehlo.tanh \1 // <img src=x>", 1)
    page = browser.new_page()
    page.set_content(render_html(verify_text(text)))
    assert f"layer 1, feed-forward, line {line}" in page.inner_text(".verdict")
    assert (page.locator("circle").count(), page.locator("circle.differs").count()) == (8, 1)
    assert ("<img src=x>" in page.inner_text("body"), page.locator("img").count()) == (True, 0)
    assert page.locator("td", has_text="layers.2.w_down").count() == 1
    assert page.locator(".stages tr.differs").inner_text().split()[:3] == ["feed-forward", "DIFFERS", "1"]
    assert page.locator("h3").all_inner_texts() == ["Layer 1 has", "Layer 0, which matches, has"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("circle").last.bounding_box()["x"] < 360


def test_the_chart_draws_a_large_error_at_its_size():
    report = verify_text(dump_text("xla_prefill"))
    report.comparisons[0] = replace(report.comparisons[0], error=1e6)
    page = render_html(report)
    point, row = (
        re.search(r'<circle cx=".*?" cy="(.*?)"', page),
        re.search(r'y="([\d.]+)" text-anchor="end">1e6<', page),
    )
    assert float(row[1]) - float(point[1]) == pytest.approx(4)  # A label stands a little below its line.


def lowered(function, *extra):
    return verify_text(jax.jit(function).lower(*jax_llama.example(), *extra).as_text())


def test_a_module_that_ignores_its_caches_is_a_mismatch():
    def forgetful(weights, tokens, start, caches):
        return jax_llama.forward(weights, tokens, start, jax.tree.map(jax.numpy.zeros_like, caches))

    text = jax.jit(forgetful, keep_unused=True).lower(*jax_llama.example()).as_text()
    assert "looks like a cache, but never reaches a result" in verify_text(text).first_mismatch.message


@pytest.mark.parametrize("spoil", [lambda c: [c[0], c[0], c[2]], lambda c: [c[0], c[1][::-1], c[2]]])
def test_caches_returned_twice_or_swapped_are_a_mismatch(spoil):
    def forward(*inputs):
        logits, caches = jax_llama.forward(*inputs)
        return logits, spoil(caches)

    assert lowered(forward).first_mismatch.part == "cache write"


def test_a_norm_that_has_the_usual_epsilon_in_place_of_the_argument(monkeypatch):
    calls, norm = itertools.count(), jax_llama.norm
    monkeypatch.setattr(jax_llama, "norm", lambda x, weight, eps: norm(x, weight, 1e-5 if next(calls) == 2 else eps))
    finding = lowered(lambda *inputs: jax_llama.forward(*inputs), jax.ShapeDtypeStruct((), "float32")).first_mismatch
    assert (finding.layer, finding.part) == (1, "norm")


def test_a_very_small_epsilon_is_measured():
    assert lowered(lambda *inputs: jax_llama.forward(*inputs, eps=1e-12)).config["norm_eps"] == 1e-12


def test_keys_and_values_in_one_stack():
    weights, tokens, start, caches = jax_llama.example()
    stack = jax.ShapeDtypeStruct((len(caches), 2, *caches[0][0].shape), "float32")
    report = verify_text(jax.jit(jax_llama.forward).lower(weights, tokens, start, stack).as_text())
    assert (report.verdict, report.arguments[-1]["role"]) == ("match", "layers.*.keys, layers.*.values")


def test_gelu_is_named_in_16_bits_too():
    finding = verify_text(dump_text("xla_bfloat16").replace("stablehlo.logistic", "stablehlo.tanh")).first_mismatch
    assert (finding.part, "GELU" in finding.message) == ("feed-forward", True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("theta", [1e4, 1e5, 5e5, 1e6])
@pytest.mark.parametrize("head_dim", [8, 64, 128, 256])
def test_a_rope_base_is_read_from_its_frequencies_without_a_warning(theta, head_dim):
    frequencies = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    assert _fit_rope(frequencies.astype(float), head_dim, 1.0, rtol=1e-6, atol=0) == Rope(dims=head_dim, theta=theta)
