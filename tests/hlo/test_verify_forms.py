"""The verifier on the forms that people give a decoder, and on the families beside Llama."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.export.portable import write_bundle
from hlo.verify.report.text import render
from hlo.verify.source import open_source
from hlo.verify.verifier import verify_file
from hloserve.checkpoints.sources import open_checkpoint
from server import Engine
from tests import families
from tests.hlo.exporters import hf_configs, jax_forms, jax_llama
from tests.hlo.exporters.jax_forms import FORMS, Form
from tests.hlo.mutations import EXPORTS, config_of, dump_text, options_for, verify_text
from tests.hlo.test_verify import edit, some_slow
from tests.hlo.test_weights import emitted, execute


def verify_form(form, **options):
    return verify_text(jax_forms.lower(form).as_text(), **options)


def line_of(report):
    return report.module.quote(report.first_mismatch.line)


NAMES = [name for name in EXPORTS if name.removesuffix("_bfloat16") in FORMS]
QUICK = ["fused_int8_scan", "inlined", "scattered_cache", "growing_cache", "sharded_scan_fused", "gathered_experts"]


@pytest.mark.parametrize("name", some_slow(NAMES, quick=[*QUICK, "rope_tables_bfloat16"]))
def test_a_form_matches_and_is_emitted_with_its_own_signature(name):
    report = verify_text(dump_text(name), **options_for(name))
    assert (report.verdict, report.is_proved) == ("match", True), render(report)
    assert [report.config[key] for key in ("layers", "heads", "kv_heads", "rope_theta")] == [3, 4, 2, 500]
    if name in FORMS:
        _, arguments = jax_forms.function_of(FORMS[name])
        expected = jax.tree.leaves(jax.jit(jax_forms.function_of(replace(FORMS[name], mesh=()))[0])(*arguments))
        for actual, wanted in zip(execute(emitted(report), jax.tree.leaves(arguments)), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-4)


def test_symbolic_sizes():
    function, (weights, *_) = jax_forms.function_of(Form())
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, length"), "int32")
    report = verify_text(jax.jit(lambda w, x: function(w, x, 0, ())).trace(weights, tokens).lower().as_text())
    assert (report.verdict, report.config["batch"], report.config["length"]) == ("match", 3, 8)


@pytest.mark.slow
def test_hlo_text_before_and_after_the_optimiser():
    lowered = jax_forms.lower(Form(cache="layers"))
    assert [verify_text(text).verdict for text in (lowered.as_text("hlo"), lowered.compile().as_text())] == [
        "match"
    ] * 2


@pytest.mark.parametrize(("sums", "operation"), [(0, "stablehlo.add"), (2, "stablehlo.all_reduce")])
def test_a_missing_or_doubled_sum_over_devices(sums, operation):
    report = verify_form(Form(mesh=(1, 2), sums=sums))
    assert (report.first_mismatch.layer, operation in line_of(report)) == (1, True)
    assert ("a sum over them is missing" in report.first_mismatch.message) == (not sums)


def test_a_wrong_grouping_of_heads_is_named():
    finding = verify_form(Form(tiles_heads=True)).first_mismatch
    assert (finding.part, "grouping of KV heads" in finding.message) == ("KV heads", True)


def test_a_fused_matrix_whose_parts_overlap():
    text, line = edit(dump_text("fused"), r"0:5, 48:64\]", "0:5, 47:63]", 1)
    finding = verify_text(text).first_mismatch
    assert (finding.layer, finding.line, finding.message) == (
        1,
        line,
        "layers.1.wv overlaps layers.1.wk in their array",
    )


def test_a_scan_that_stops_a_layer_early():
    text = dump_text("scan").replace("dense<3> : tensor<i32>", "dense<2> : tensor<i32>")
    assert "never reaches a result" in verify_text(text).first_mismatch.message


@pytest.mark.parametrize(
    ("old", "new", "part"), [("5.000000e+02", "5.500000e+02", "RoPE"), ("0.353553385", "0.3571", "scores")]
)
def test_bfloat16_is_checked_as_finely_as_float32(old, new, part):
    text = jax_forms.lower(Form(dtype="bfloat16")).as_text()
    report = verify_text(edit(text, re.escape(old), new, 2 if part == "RoPE" else 1)[0])
    assert (report.first_mismatch.layer, report.first_mismatch.part) == (1, part)
    assert [each.layers for each in report.comparisons if not each.proved] == [[1]]


def test_a_softmax_without_its_maximum_overflows(monkeypatch):
    monkeypatch.setattr(jax.nn, "softmax", lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True))
    report = verify_form(Form())
    assert (report.first_mismatch.part, "exponential" in line_of(report)) == ("softmax", True)
    assert "overflows float32" in report.first_mismatch.message


def test_a_norm_that_squares_in_float16_overflows(monkeypatch):
    monkeypatch.setattr(jax_forms, "norm", lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3) * w)
    assert "overflows float16" in verify_form(Form(dtype="float16")).first_mismatch.message


def test_an_emitted_module_reads_the_scalars_that_the_dump_takes():
    weights, tokens, _, caches = jax.tree.map(
        lambda x: np.random.default_rng(0).normal(size=x.shape).astype(x.dtype) / 3, jax_llama.example()
    )
    arguments = (
        weights,
        np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape),
        np.int32(2),
        caches,
        np.float32(0.02),
        np.float32(0.1),
    )
    text = emitted(verify_text(dump_text("jax_scalar_arguments")))
    np.testing.assert_allclose(
        execute(text, jax.tree.leaves(arguments))[0], jax_llama.forward(*arguments)[0], atol=1e-4
    )


@pytest.mark.parametrize("name", some_slow(hf_configs.CONFIGS, quick=["hf_gemma3", "hf_olmo2"]))
def test_another_family_is_named_and_matches_its_config(name):
    report, family = verify_text(dump_text(name)), hf_configs.CONFIGS[name][0]
    if name == "hf_mistral_wide_window":  # At its length, it is a Llama too.
        assert (report.verdict, report.family) == ("match", family)
    else:
        assert (report.verdict, report.nearest.verdict, report.nearest.family) == ("mismatch", "match", family)
        assert re.match(f"This is no plain Llama, but a correct .* --family {family}", render(report))
    assert verify_text(dump_text(name), config_of(name)).is_proved


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hf_mistral_wide_window", {"sliding_window": 17}, "window is 16 in the module, but 17"),
        ("hf_mistral_wide_window", {"num_key_value_heads": 1}, "kv_heads is 2 in the module, but 1"),
        ("hf_granite", {"residual_multiplier": 0.221}, "residual_scale is 0.22 in the module, but 0.221"),
    ],
)
def test_a_config_tells_what_is_wrong_in_every_layer(name, change, message):
    assert message in verify_text(dump_text(name), config_of(name) | change).first_mismatch.message


def test_a_family_that_is_named_must_be_the_one():
    assert "that a Mistral does not have" in verify_text(dump_text("hf_qwen3"), family="mistral").first_mismatch.message
    assert "--family takes auto or one of gemma," in verify_text(dump_text("hf_qwen3"), family="gpt2").error
    assert "of no known family" in verify_text(dump_text("hf_gpt2"), family="auto").error


@pytest.mark.parametrize("kind", some_slow(families.FAMILIES, quick=["qwen3"]))
def test_a_bundle_of_any_family_is_verified_and_served_as_transformers_runs_it(kind, tmp_path):
    saved = families.save_random(tmp_path / "model", kind)
    write_bundle(open_checkpoint(saved.folder), tmp_path / "bundle", format=None, batch=1, length=4, slots=60)
    report = verify_file((tmp_path / "bundle"), weights=str(saved.folder), full=True)
    assert report.verdict == "match", render(report)
    with Engine(tmp_path / "bundle") as engine:
        assert families.errors_beside_transformers(engine, saved, families.PROMPT[:38]).max() < 1e-3


@pytest.mark.slow
def test_a_window_that_the_module_does_not_reach_is_served_if_it_is_in_the_graph(tmp_path):
    for window in (16, 0):
        form = Form(inlined=True, length=12, window=window)
        (tmp_path / "dump.mlir").write_text(jax_forms.lower(form).as_text())
        spec = open_source(tmp_path / "dump.mlir").spec
        assert (spec.layers[0].window, spec.max_positions) == (window or None, 12)
    function, (_, start, caches) = jax_forms.function_of(replace(form, window=16))
    (tmp_path / "dump.mlir").write_text(jax_forms.lower(replace(form, window=16)).as_text())
    with Engine(tmp_path / "dump.mlir", max_context=64) as engine:
        (token,) = engine.generate(list(range(40)), max_new_tokens=1).tokens
    expected = jax.nn.log_softmax(function(np.arange(40)[None], start, caches)[0][0, -1])
    assert (token.id, token.logprob) == (expected.argmax(), pytest.approx(float(expected.max()), abs=1e-3))
