"""What surrounds the rewrites: the comparison, the cache, small weights, other sizes, and the commands."""

import json
import logging
import os
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.compile import cache, rewriter, tuner
from hlo.compile.kernel import Kernel
from hlo.compile.options import Tuning
from hlo.compile.rewrites import Rewrite
from hlo.compile.weight_store import WeightStore
from hlo.formats.sources import open_program
from hlo.ir.editor import Editor
from hlo.ir.error import relative_error
from hlo.run.executable import Executable
from hlo.run.model import with_fixed_inputs
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import instruction_sets
from tests.commands import hloserve
from tests.hlo.compile import spellings
from tests.hlo.compile.bundles import Case, outputs, tuned
from tests.hlo.encoders import write_buckets

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")


slow = partial(pytest.param, marks=pytest.mark.slow)


def two_layers(w, x):
    return jax.nn.relu(x(5, 64) @ w(64, 128) * w(128) + w(128)) @ w(128, 64)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("case") / "layers", two_layers)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tuned"


@pytest.fixture
def store():
    return WeightStore(jax.devices()[0])


def drop_biases(graph, scope):
    editor = Editor(graph, scope)
    for node, kernel in Kernel.all(editor, "dense"):
        editor.replace(node.result, replace(kernel, bias=None).add_to(editor.builder)[0])
    return editor.finish()


@pytest.mark.parametrize(
    ("fault", "reason"), [(drop_biases, "changes its results"), slow(lambda *_: 1 / 0, "fails on it")]
)
def test_a_faulty_rewrite_is_named_and_the_original_runs(case, store, monkeypatch, caplog, fault, reason):
    monkeypatch.setattr(
        rewriter, "REWRITES", [*rewriter.REWRITES[:-2], Rewrite("faulty", fault), *rewriter.REWRITES[-2:]]
    )
    monkeypatch.setattr(logging.getLogger("hloserve"), "propagate", True)
    result = tuned(case.path, store=store)(case.inputs)
    assert (result.tuning.is_tuned, result.tuning.rewrite_at_fault) == (False, "faulty")
    assert f'the rewrite "faulty" {reason}' in caplog.text
    assert relative_error(outputs(result)[0], case.expected()[0]) < 1e-5
    assert not store.held


def test_runs_that_show_nothing_do_not_pass(tmp_path):
    case = Case(tmp_path / "nan", lambda w, x: jnp.sqrt(-1 - (x(3, 8) @ w(8, 8)) ** 2))
    outcome = tuned(case.path)(case.inputs).tuning
    assert not outcome.is_tuned
    assert "no finite value" in outcome.reason


def test_the_cache_serves_only_what_is_whole_current_and_private(tmp_path, folder, monkeypatch):
    case = Case(tmp_path / "own", two_layers)

    def is_cached(sign=1):
        result = tuned(case.path)(case.inputs)
        assert relative_error(outputs(result)[0], sign * case.expected()[0]) < 1e-5
        return result.tuning.is_cached

    assert not is_cached()
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "compile_graph", None)
        assert is_cached()
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:5000] + b"damage" + largest.read_bytes()[5006:])
    assert [is_cached(), is_cached()] == [False, True]
    with (case.path / "data/w003").open("wb") as file:
        np.save(file, -case.weights["w003"])
    assert not is_cached(-1)
    folder.chmod(0o777)
    assert not is_cached(-1)


def test_the_cache_drops_other_versions_and_what_was_used_longest_ago(monkeypatch):
    entries = cache.Cache()
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    for key in "abc":
        entries.write(key, {"value": np.full(5000, ord(key), jnp.bfloat16)})
        os.utime(entries._file(key), (0, ord(key)))
    assert entries.read("a")["value"][0] == ord("a")
    entries.trim()
    assert [bool(entries.read(key)) for key in "abc"] == [True, False, True]
    monkeypatch.setattr(cache, "FORMAT_VERSION", 2)
    assert entries.read("a") is None


def compressed_weights():
    """For each way to store a matrix of 128 by 256: the arrays, how they expand, and the bits that may remain."""
    rng = np.random.default_rng(0)
    scales = rng.random((128, 8, 1), np.float32) + 0.5

    def codes(count, dtype, shape=(128, 256)):
        return rng.integers(0, count, shape).astype(dtype)

    def nibbles(w):
        values = jnp.stack([w["a"] & 15, w["a"] >> 4], -1).reshape(128, 8, 32)
        return ((values.astype(np.float32) - w["c"]) * w["b"]).reshape(128, 256)

    def grouped_palettes(w):
        return jnp.take_along_axis(w["b"], w["a"].reshape(8, -1).astype(np.int32), 1).reshape(128, 256)

    return {
        "palette": (
            {"a": codes(4, jnp.uint2), "b": np.float32([-3, -1, 0.5, 2])},
            lambda w: w["b"][w["a"].astype(np.int32)],
            2.2,
        ),
        "palettes": ({"a": codes(16, np.uint8), "b": rng.standard_normal((8, 16), np.float32)}, grouped_palettes, 4.2),
        "nibbles": (
            {"a": codes(256, np.uint8, (128, 128)), "b": scales, "c": codes(16, np.float32, (128, 8, 1))},
            nibbles,
            6.2,
        ),
        "bytes": ({"a": codes(256, np.uint8), "b": scales[:, 0]}, lambda w: w["a"] * w["b"] - 100, 8.3),
        "bfloat16": (
            {"a": rng.standard_normal((128, 256)).astype(jnp.bfloat16)},
            lambda w: w["a"].astype(np.float32),
            16.1,
        ),
    }


@pytest.mark.parametrize("form", ["palette", "nibbles", slow("palettes"), slow("bytes"), slow("bfloat16")])
def test_compressed_weights_stay_small_and_exact(tmp_path, store, form):
    weights, expand, bits = compressed_weights()[form]
    x = np.random.default_rng(1).standard_normal((3, 256), np.float32)
    path = write_buckets(tmp_path / form, lambda w, x: x @ expand(w).T, weights, {"forward": {"x": x}})
    result = tuned(path, store=store)({"x": x})
    assert result.tuning.tuned_share == 1
    assert 8 * store.nbytes / (128 * 256) < bits
    assert relative_error(outputs(result)[0], x.astype(float) @ np.asarray(expand(weights)).T) < 1e-5


@pytest.mark.parametrize("on_kernels", [True, False])
@pytest.mark.parametrize(
    ("quant", "bits", "least", "most"), [("q8_0", 9.5, 2e-3, 2e-2), slow("bf16", 16.5, 5e-4, 5e-3)]
)
def test_quantising_shrinks_the_weights_and_tells_its_error(
    tmp_path, store, monkeypatch, on_kernels, quant, bits, least, most
):
    """Without the kernels, as on an accelerator, XLA expands the weights."""
    if not on_kernels:
        monkeypatch.setattr(rewriter, "instruction_sets", tuple)
    case = Case(tmp_path / "model", lambda w, x: w(200, 64)[(x(9) > 0) * 7] + two_layers(w, x).sum(0))
    result = tuned(case.path, quant, store)(case.inputs)
    assert least < result.tuning.quant_rms_error < most
    assert least < relative_error(outputs(result)[0], case.expected()[0], average=True) < most
    assert 8 * store.nbytes / sum(each.size for each in case.weights.values()) < bits


def test_without_the_kernels_batch_norm_is_still_folded(tmp_path, monkeypatch):
    monkeypatch.setattr(rewriter, "instruction_sets", tuple)
    case = Case(tmp_path / "block", spellings.residual_block)
    run = tuned(case.path)
    assert relative_error(outputs(run(case.inputs))[0], case.expected()[0]) < 1e-5
    assert not any(word in run.compiled_text(case.inputs) for word in ("rsqrt", "hloserve"))


@pytest.mark.slow
def test_a_module_in_16_bits_comes_closer_to_the_exact_result(tmp_path):
    def layer(w, x, dtype=jnp.bfloat16):
        y, weight = (each.astype(jnp.bfloat16).astype(dtype) for each in (x(6, 96), w(96, 64)))
        centred = y - y.sum(-1, keepdims=True, dtype=dtype) * (1 / 96)
        return jax.nn.gelu(centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) @ weight)

    case, exact = Case(tmp_path / "narrow", layer), Case(tmp_path / "wide", lambda w, x: layer(w, x, np.float32))
    result = tuned(case.path)(case.inputs)
    assert result.tuning.tuned_share == 1
    errors = [relative_error(each[0], exact.expected()[0], average=True) for each in (outputs(result), case.expected())]
    assert errors[0] < errors[1]


def test_every_size_shares_one_packed_weight_and_a_request_may_replace_it(tmp_path, store):
    weight, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), np.float32), weight
    (file := tmp_path / "dynamic.jaxexport").write_bytes(jax.export.export(jax.jit(jnp.matmul))(*types).serialize())
    (function,) = with_fixed_inputs([open_program(file).function()], {"input_1": weight})
    run = Executable(function, store, Tuning())
    for rows in (1, 13):
        result = run({"input_0": x[:rows]})
        assert result.tuning.is_tuned
        assert relative_error(outputs(result)[0], x[:rows] @ weight) < 1e-5
    assert weight.nbytes <= store.nbytes < 1.1 * weight.nbytes
    assert relative_error(outputs(run({"input_0": x[:13], "input_1": x}))[0], x[:13] @ x) < 1e-5


@pytest.mark.slow
def test_run_quantises_the_inputs_that_are_weights(tmp_path):
    x, weight = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)
    (file := tmp_path / "product.mlir").write_text(jax.jit(jnp.matmul).lower(x, weight).as_text())
    tuning = json.loads(hloserve("run", file, "--random-inputs", "--json", "--quant", "bf16").stdout)["tuning"]
    assert 1e-5 < tuning["quant_rms_error"] < 5e-3


def test_the_commands(case):
    def run(*options):
        return json.loads(hloserve("run", case.path, "--random-inputs", "--json", *options).stdout)

    assert run("--no-tune")["tuning"] is None
    assert 0 < run("--quant", "q8_0")["tuning"]["quant_rms_error"] < 0.05
    with pytest.raises(InputError, match="cannot go with --no-tune"):
        run("--quant", "bf16", "--no-tune")

    profile = run("--profile")["profile"]
    products = [each for each in profile if each["is_tuned"]]
    assert [("dot_general" in each["text"], each["operation"]) for each in products] == [(True, "product")] * 2
    assert sum(each["share"] for each in profile) == pytest.approx(1)
    assert "product (tuned)" in hloserve("run", case.path, "--random-inputs", "--profile").stdout
    assert "(XLA)" in hloserve("run", case.path, "--random-inputs", "--profile", "--no-tune").stdout

    tuning = json.loads(hloserve("inspect", case.path, "--json").stdout)["functions"][0]["tuning"]
    assert sorted(line for each in tuning["tuned"] for line in each["lines"]) == sorted(x["line"] for x in products)
    assert sum(each["flops"] for each in tuning["tuned"]) == 2 * 2 * 5 * 64 * 128 + 2 * 5 * 128
    assert "Tuned         100.0% of the FLOPs" in hloserve("inspect", case.path).stdout
