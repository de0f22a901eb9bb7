"""Exported bundles: served here, run as they are, and compiled by IREE."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import iree.compiler
import iree.runtime
import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

from hlo.compile.weight_store import WeightStore
from hlo.formats.sources import open_program
from hlo.run.model import load_model
from hlo.verify.verifier import verify_file
from hloserve.model.errors import InputError
from server import Engine
from server.engine.options import Options
from server.engine.scheduling.timeshare import Timeshare
from server.modules.register import make_models
from server.modules.served import ModuleMetrics
from tests import models
from tests.commands import hloserve, run_module

PROMPT = [5, 200, 17, 99, 3, 42, 7, 8]
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def bundle(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "bundle"
    hloserve("export", tiny.folder, out, "--length", 8, "--max-context", 32)
    return out


def logits_by_iree(bundle, tokens):
    """Reads the bundle as its documentation says, with none of our code: one prefill, and then decodes."""
    functions, logits, inputs = {}, [], {}
    for name in ("prefill", "decode"):
        flags = ["--iree-llvmcpu-target-cpu=host"]
        code = iree.compiler.compile_file(
            str(bundle / f"functions/{name}.bytecode"),
            input_type="stablehlo",
            target_backends=["llvm-cpu"],
            extra_args=flags,
        )
        meta = json.loads((bundle / f"functions/{name}.meta").read_text())
        functions[name] = iree.runtime.load_vm_flatbuffer(code, driver="local-sync").main, meta
    while (start := len(logits)) < len(tokens):
        function, meta = functions["decode" if start else "prefill"]
        inputs |= {
            "tokens": np.int32([tokens[start : start + meta["input_signature"][0]["shape"][1]]]),
            "start": np.int32([start]),
        }
        arguments = []
        for place, type in zip(meta["input_locations"], meta["input_signature"], strict=True):
            if place["type_"] == "parameter":
                arguments.append(
                    np.load(bundle / "data" / place["name"]).view(getattr(ml_dtypes, type["dtype"], type["dtype"]))
                )
            else:
                arguments.append(inputs.get(place["name"], np.zeros(type["shape"], type["dtype"])))
        new, *caches = (each.to_host().copy() for each in function(*arguments))
        inputs |= dict(zip((place["name"] for place in meta["input_locations"][2:]), caches, strict=False))
        logits += list(new[0])
    return np.array(logits)


def test_iree_gives_the_logits_of_transformers(tiny, bundle):
    tokens = [*PROMPT, 11, 12]
    np.testing.assert_allclose(logits_by_iree(bundle, tokens), tiny.logits(tokens), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_iree_gives_the_logits_of_transformers_for_the_real_model(tmp_path):
    hloserve("export", models.SMOLLM, tmp_path / "out", "--length", 8, "--max-context", 32, "--dtype", "float32")
    reference = transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM, dtype=torch.float32)
    tokens = [504, 3575, 282, 4649, 314, 7042, 30, 378, 3575, 282]
    actual, expected = logits_by_iree(tmp_path / "out", tokens), models.Saved(None, reference).logits(tokens)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_a_batch_runs_with_each_row_at_its_own_position(tiny, tmp_path):
    hloserve("export", tiny.folder, out := tmp_path / "two", "--batch", 2, "--length", 4, "--max-context", 16)
    names = [f"layers.{layer}.{role}" for layer in range(2) for role in ("keys", "values")]
    caches = dict.fromkeys(names, np.zeros((2, 16, 2, 16), np.float32))
    _, *written = run_module(
        out, folder=tmp_path, tokens=np.int32([PROMPT[:4]] * 2), start=np.int32([0, 0]), **caches
    ).values()
    given = {"tokens": np.int32([PROMPT[4:], PROMPT[2:6]]), "start": np.int32([4, 2])} | dict(
        zip(names, written, strict=True)
    )
    expected = tiny.logits(PROMPT)
    np.testing.assert_allclose(
        run_module(out, folder=tmp_path, **given)["output_0"], [expected[4:], expected[2:6]], atol=1e-4
    )


def test_it_is_served_with_its_tokenizer_and_the_models_context(tiny, bundle):
    tokenizer = models.train_tokenizer()
    with Engine(bundle) as engine:
        completion = engine.generate("The fox", max_new_tokens=40, ignore_eos=True)
        assert completion.token_ids == tiny.greedy(tokenizer("The fox").input_ids, 40)
        assert (engine.limits.max_context, engine.tokenizer.chat_template) == (512, models.TEMPLATE)


def test_it_has_no_custom_calls_and_names_its_tensors(bundle):
    for function in json.loads(hloserve("inspect", bundle, "--json").stdout)["functions"]:
        names = [[each["name"] for each in function[side]][:3] for side in ("inputs", "outputs")]
        assert names == [["tokens", "start", "layers.0.keys"], ["logits", "layers.0.keys", "layers.0.values"]]
        assert function["custom_calls"] == {}


def without_checksums(bundle, copy):
    return shutil.copytree(bundle, copy, ignore=shutil.ignore_patterns("SHA256SUMS"))


def test_a_flipped_bit_in_any_file_is_found(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=copy, check=True)
    for file in filter(Path.is_file, copy.rglob("*")):
        data = file.read_bytes()
        file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
        with pytest.raises(InputError, match=re.escape(str(file)) + ".* damaged"):
            Engine(copy)
        file.write_bytes(data)


def test_what_was_verified_is_served_whatever_becomes_of_the_files(tiny, bundle, tmp_path):
    program = open_program(copy := shutil.copytree(bundle, tmp_path / "copy"))
    store = WeightStore(jax.devices()[0])
    models, _ = make_models(program, store, None, Options(), ModuleMetrics(), Timeshare(), is_fallback=True)
    with (copy / "data/final_norm").open("r+b") as file:
        file.seek(-64, 2)
        file.write(bytes(64))
    shutil.rmtree(copy)
    model = models["copy"].model
    arrays = {slot.name: np.zeros(*slot.type) for slot in model.inputs}
    logits = model(arrays).outputs["logits"]
    models["copy"].worker.stop(seconds=1)
    np.testing.assert_allclose(logits[0], tiny.logits([0] * logits.shape[1]), atol=1e-3)


def test_a_file_that_changes_between_opening_and_loading_is_refused(bundle, tmp_path):
    program = open_program(copy := shutil.copytree(bundle, tmp_path / "copy"))
    shutil.copyfile(copy / "data/layers.0.ffn_norm", copy / "data/final_norm")
    with pytest.raises(InputError, match="final_norm has changed"):
        load_model(program, jax.devices()[0]).warm_up()


def test_a_terminated_export_leaves_nothing(tmp_path):
    code = """if True:
        import os, pathlib, signal, sys, time
        from hloserve.checkpoints.writing import new_folder

        with new_folder(pathlib.Path(sys.argv[1])) as folder:
            (folder / "part").touch()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(10)
    """
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"], capture_output=True).returncode
    assert list(tmp_path.iterdir()) == []


def test_a_decode_with_other_weights_than_the_prefill_is_a_mismatch(bundle, tmp_path):
    meta = without_checksums(bundle, tmp_path / "copy") / "functions/decode.meta"
    meta.write_text(meta.read_text().replace("layers.1.wk", "layers.1.wv"))
    assert (
        "layers.1.wk has other values in its function decode" in verify_file(tmp_path / "copy").first_mismatch.message
    )


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("bundle.json", lambda _: b'{"format_version": 3}', "format version 3"),
        ("data/embedding", lambda data: data[:-9], "embedding is truncated"),
        ("functions/decode.meta", lambda data: data.replace(b"final_norm", b"../bundle.json"), "outside its folder"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(bundle, tmp_path, file, change, message):
    path = without_checksums(bundle, tmp_path / "copy") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Engine(tmp_path / "copy")


def test_nothing_is_overwritten(tiny, bundle):
    with pytest.raises(InputError, match="already exists"):
        hloserve("export", tiny.folder, bundle)


def test_format_version_1_still_opens():
    """The expected values are transformers', for the model that the bundle was exported from."""
    expected = json.loads((STORED / "version_1.json").read_text())
    with Engine(STORED / "version_1", dtype="float32") as engine:
        tokens = engine.generate(expected["prompt"], max_new_tokens=6, ignore_eos=True).tokens
        assert [token.id for token in tokens] == expected["tokens"]
        assert [token.logprob for token in tokens] == pytest.approx(expected["logprobs"], abs=1e-3)
