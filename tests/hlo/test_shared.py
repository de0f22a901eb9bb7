"""The real dump and exports in ../shared."""

import json
import re
import runpy

import numpy as np
import pytest

from hlo.verify.report.text import render
from hlo.verify.verifier import verify_file
from server import Engine
from tests import models
from tests.hlo.test_weights import emitted, execute

KEYS = ("layers", "hidden_size", "heads", "kv_heads", "vocab_size")
EXPORTS = {
    "llama2_tiny": (2, 64, 4, 4, 256),
    "llama2_gqa_decode": (3, 256, 8, 2, 1000),
    "llama2_last_token": (2, 128, 4, 4, 500),
    "hf_llama_tiny": (2, 64, 4, 2, 256),
    "hf_qwen2_tiny": (2, 112, 7, 1, 300),
}


def sizes(report):
    return report.verdict, tuple(report.config[key] for key in KEYS)


def test_the_7b_dump(shared):
    report = verify_file(shared / "dumps/llama2_7b_prefill.mlir")
    assert sizes(report) == ("match", (32, 4096, 32, 32, 32000))
    assert report.is_proved
    assert len({port.name for port in report.binding.signature.arguments if port.role}) == 359
    assert {"mask", "rope_table"} <= {assumption.role for assumption in report.assumed}


@pytest.mark.slow
def test_every_edit_of_the_7b_dump(shared, tmp_path):
    tool = runpy.run_path(shared / "tools/mutate_dump.py")
    tool["write_all"](tool["EDITS"], tmp_path)
    for name in tool["EDITS"]:
        report = verify_file(tmp_path / f"{name}.mlir")
        assert report.verdict == ("match" if name.startswith("same") else "mismatch"), name
        assert report.is_proved == name.startswith("same"), name
        if layer := re.search(r"_layer(\d+)$", name):
            assert report.first_mismatch.layer == int(layer[1]), name


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(shared, name):
    assert sizes(verify_file(shared / f"exports/{name}.mlir")) == ("match", EXPORTS[name])


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("exaone_decode", "llama"),
        ("qwen3_moe_decode_ragged", "qwen3_moe"),
        pytest.param("granite_prefill", "granite", marks=pytest.mark.slow),
        pytest.param("exaone_prefill", "llama", marks=pytest.mark.slow),
        pytest.param("llama32_3b_one_layer", "llama", marks=pytest.mark.slow),
        pytest.param("qwen25_3b_zero_cache", "qwen2", marks=pytest.mark.slow),
        pytest.param("llama31_8b_sharded", "llama", marks=pytest.mark.slow),
    ],
)
def test_published_decoders(shared, name, family):
    config = shared / f"public_dumps/{family}.config.json"
    options = {"config": config} if config.exists() else {"family": "auto"}
    report = verify_file(shared / f"public_dumps/{name}.mlir", **options)
    assert (report.verdict, report.family, report.is_proved) == ("match", family, True)


@pytest.mark.slow
def test_a_decoder_of_no_family_is_told_what_was_recognised(shared):
    report = verify_file(shared / "public_dumps/gpt_oss_120b_decode.mlir")
    assert (report.verdict, report.config["layers"], report.config["heads"]) == ("mismatch", 36, 64)
    assert re.search(r"4 of 128 experts.*first thing that does not fit is at layer 0, scores", render(report))


def test_gpt2_is_a_mismatch(shared):
    assert verify_file(shared / "exports/hf_gpt2_tiny").verdict == "mismatch"


@pytest.mark.parametrize("name", ["llama2_tiny", "hf_llama_tiny"])
def test_a_bundle_emitted_or_served_gives_the_output_of_pytorch(shared, name):
    folder, io = shared / "exports" / name, np.load(shared / f"exports/{name}.io.npz")
    report, arrays = verify_file(folder), []
    for port, place in zip(
        report.binding.signature.arguments,
        json.loads((folder / "functions/forward.meta").read_text())["input_locations"],
        strict=True,
    ):
        file = folder / (f"data/{place['name']}" if place["name"] else f"constants/{place['position']}")
        arrays.append(io[f"input_{place['position']}"] if place["type_"] == "input_arg" else np.load(file))
        if port.role == "wq" and name == "llama2_tiny":
            assert place["name"] == f"layers.{port.layer}.attention.wq.weight"
    np.testing.assert_allclose(execute(emitted(report), arrays)[0], io["output_0"], rtol=0, atol=1e-4)

    with Engine(folder, max_context=32) as engine:
        for tokens, logits in zip(io["input_0"], io["output_0"][:, -1], strict=True):
            (token,) = engine.generate(tokens, max_new_tokens=1).tokens
            assert token.id == logits.argmax()
            assert token.logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)


def test_the_real_model_is_served_from_its_dump(shared):
    with Engine(shared / "exports/hf_smollm2_135m.mlir", weights=models.SMOLLM) as engine:
        assert engine.generate("The capital of France is", max_new_tokens=1).text == " Paris"
