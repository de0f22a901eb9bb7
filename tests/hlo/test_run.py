"""`hloserve run` and `hloserve inspect`."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hlo.compile.checks import Check, judge
from hlo.compile.weight_store import WeightStore
from hlo.formats.npz import write_arrays
from hlo.formats.sources import open_program
from hlo.ir.tensors import TensorType
from hlo.run import sizes
from hlo.run.examples import random_inputs
from hlo.run.executable import Executable
from hloserve.model.errors import InputError
from tests.commands import hloserve, run_module
from tests.hlo.test_read import T, X, function


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "m.mlir").write_text(text)
        return tmp_path / "m.mlir"

    return save


def doubling(type, attributes=""):
    body = f"%y = stablehlo.add %x, %x : {type}\nreturn %y : {type}"
    return f"func.func @main(%x: {type} {attributes}) -> {type} {{\n{body}\n}}"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input_0": X.astype(np.int32)}, r"input_0 is int32\[2, 3\], but the module takes float32\[2, 3\]"),
        ({"input_0": X.T}, r"input_0 is float32\[3, 2\]"),
        ({"input_0": X.astype(np.float64)}, "float64"),
        ({"arr_0": X}, "no input named arr_0; the module takes input_0"),
        ({}, "no value is given for input_0.*--random-inputs"),
        ({"input_0": np.array([print], object)}, "in.npz"),
    ],
)
def test_inputs_are_checked_before_xla_sees_them(save, tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        run_module(save(doubling(T)), folder=tmp_path, **arrays)
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("element", "given", "expected"),
    [
        ("i64", np.array([2**40, -1]), np.array([2**41, -2])),
        ("f64", np.array([1 + 1e-12, 0], ">f8"), np.array([2 + 2e-12, 0])),
        ("bf16", np.array([1.5, 3], jnp.bfloat16), np.array([3, 6], np.float32)),
        ("bf16", np.array([1.5, 257], np.float32), np.array([3, 512], np.float32)),
        ("f8E5M2", np.array([1.5, 3], jnp.float8_e5m2).view("V1"), np.array([3, 6], np.float32)),
        ("i4", np.array([3, -4], np.int8), np.array([6, -8], np.int8)),
        ("complex<f32>", np.array([1j, 2], np.complex64), np.array([2j, 4], np.complex64)),
    ],
)
def test_types(save, tmp_path, element, given, expected):
    actual = run_module(save(doubling(f"tensor<2x{element}>")), given, folder=tmp_path)["output_0"]
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_donated_argument_survives(save):
    device, file = jax.devices()[0], save(doubling(T, "{tf.aliasing_output = 0 : i32}"))
    run, resident = Executable(open_program(file).function(), WeightStore(device)), jax.device_put(X)
    for _ in range(2):
        np.testing.assert_array_equal(run({"input_0": resident}).outputs["output_0"], 2 * X)


def test_dynamic_sizes_share_their_weights_in_a_bounded_cache(save, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_SIZES", 2)
    weight = np.linspace(0, 1, 6000, dtype=np.float32).reshape(3, -1)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    file = save(jax.export.export(jax.jit(lambda x: x @ weight))(spec).mlir_module())
    run = Executable(open_program(file).function(), store := WeightStore(jax.devices()[0]))
    for rows in (1, 2, 3, 1):
        x = np.ones((rows, 3), np.float32)
        np.testing.assert_allclose(run({"input_0": x}).outputs["output_0"], x @ weight, rtol=1e-6)
    assert (len(run._sizes), len(store.arrays)) == (2, 1)


def test_lapack_runs_in_a_fresh_process(save, tmp_path):
    matrix = np.array([[4, 2], [2, 5]], np.float32)
    np.savez(tmp_path / "in.npz", input_0=matrix)
    file = save(jax.jit(jnp.linalg.cholesky).lower(matrix).as_text())
    command = [sys.executable, "-m", "hlo.run", file, "--inputs", "in.npz", "--output", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert np.load(tmp_path / "out.npz")["output_0"].tolist() == [[2, 0], [1, 2]]


OBSTACLES = {
    r"line 3: .*%y .*elided.*bytecode": f"%y = stablehlo.constant dense_resource<__elided__> : {T}",
    r"line 3: .*@acme\.fused": f"%y = stablehlo.custom_call @acme.fused(%x) : ({T}) -> {T}",
    "calls back": f"%y = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x) : ({T}) -> {T}",
    "@hloserve_attend is not available": f"%y = stablehlo.custom_call @hloserve_attend(%x) : ({T}) -> {T}",
    "4 devices": '%y = "stablehlo.collective_permute"(%x) {source_target_pairs = dense<[[0, 3]]> : tensor<1x2xi64>}'
    f" : ({T}) -> {T}",
    "recursive": f"%y = func.call @f(%x) : ({T}) -> {T}",
    "not a StableHLO operation": f'%y = "acme.relu"(%x) : ({T}) -> {T}',
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_what_cannot_run_is_refused_and_inspect_says_so(save, message):
    file = save(function(OBSTACLES[message]))
    with pytest.raises(InputError, match=message) as refusal:
        hloserve("run", file, "--random-inputs")
    summary = json.loads(hloserve("inspect", file, "--json").stdout)
    assert not summary["runnable"]
    assert summary["functions"][0]["obstacle"] in str(refusal.value)


def test_a_module_larger_than_memory_is_refused_before_any_is_taken(save):
    with pytest.raises(InputError, match=r"needs at least 8\.0 PB"):
        hloserve("run", save(doubling("tensor<1000000000000000xf32>")), "--random-inputs")


def test_the_output_never_replaces_an_input(save):
    file = save(text := doubling(T))
    with pytest.raises(InputError, match="will not be overwritten"):
        hloserve("run", file, "--random-inputs", "--output", file)
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("expected", "status", "words"), [(2.0, 0, "1 of"), (2.00001, 0, "rounding"), (2.1, 1, "fails")]
)
def test_a_modules_own_checks(save, expected, status, words):
    text = f"""func.func @main() -> {T} {{
      %a = stablehlo.constant dense<1.0> : {T}
      %y = stablehlo.add %a, %a : {T}
      %e = stablehlo.constant dense<{expected}> : {T}
      stablehlo.custom_call @check.expect_close(%y, %e) {{has_side_effect = true}} : ({T}, {T}) -> ()
      return %y : {T} }}"""
    result = hloserve("run", save(text))
    assert (result.exit_code, words in result.output) == (status, True)


@pytest.mark.parametrize("start", [1.0, -1e-45, np.finfo(np.float32).max / 2])
def test_close_means_three_units_in_the_last_place(start):
    steps = [np.float32([start])]
    for _ in range(4):
        steps.append(np.nextafter(steps[-1], np.float32(np.inf)))
    verdicts = [judge(Check("check.expect_close", 1), steps[0], step) is None for step in steps]
    assert verdicts == [True, True, True, True, False]


def test_a_large_value_does_not_excuse_a_wrong_small_one():
    miss = judge(Check("check.expect_eq", 1), np.float32([1e6, 5]), np.float32([1e6, -300]))
    assert (miss.count, miss.is_rounding) == (1, False)


def test_inspect_counts_an_einsum(save):
    text = f"""func.func @main(%x: {T}, %y: tensor<3x5xf32>) -> tensor<2x5xf32> {{
      %z = stablehlo.einsum %x, %y, config = "ab,bc->ac" : ({T}, tensor<3x5xf32>) -> tensor<2x5xf32>
      return %z : tensor<2x5xf32> }}"""
    assert json.loads(hloserve("inspect", save(text), "--json").stdout)["functions"][0]["flops"] == 2 * 2 * 3 * 5


def test_names_that_cannot_be_used_are_refused(save, tmp_path):
    with pytest.raises(InputError, match="too long"):
        hloserve("run", save(doubling(T)), "--random-inputs", "--output", tmp_path / ("x" * 300))
    with pytest.raises(InputError, match="line 1: a name is not UTF-8"):
        hloserve("inspect", save(doubling(T).replace("@main", r'@"\FF"')))


def test_inspect_counts_flops_as_pytorch_does(save):
    image, kernel, matrix = torch.ones(2, 6, 9, 9), torch.ones(4, 3, 3, 3), torch.ones(7, 5)
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            torch.conv2d(image, kernel, groups=2) @ matrix

    @jax.jit
    def once(image, kernel, matrix):
        return jax.lax.conv_general_dilated(image, kernel, (1, 1), "VALID", feature_group_count=2) @ matrix

    lowered = jax.jit(lambda *x: (once(*x), once(*x))).lower(image.numpy(), kernel.numpy(), matrix.numpy())
    (found,) = json.loads(hloserve("inspect", file := save(lowered.as_text()), "--json").stdout)["functions"]
    assert (found["flops"], found["operations"]) == (counter.get_total_flops(), {"convolution": 2, "dot_general": 2})
    assert found["bytes"]["inputs"] == image.nbytes + kernel.nbytes + matrix.nbytes
    assert "input_1: float32[4, 3, 3, 3]" in hloserve("inspect", file).stdout


def test_names_that_look_like_something_else(save, tmp_path):
    file = save(doubling(T, '{jax.arg_info = "output_scale"}'))
    np.testing.assert_array_equal(run_module(file, folder=tmp_path, output_scale=X, output_0=X)["output_0"], 2 * X)
    write_arrays(tmp_path / "out.npz", {"file": X, "allow_pickle": X})
    assert list(np.load(tmp_path / "out.npz")) == ["file", "allow_pickle"]


def test_a_bounded_size_is_a_dynamic_one(save, tmp_path):
    file = save(doubling("tensor<?x3xf32, #stablehlo.bounds<4, ?>>"))
    np.testing.assert_array_equal(run_module(file, X, folder=tmp_path)["output_0"], 2 * X)


def test_quantised_types_are_refused_with_the_cure(save):
    with pytest.raises(InputError, match="quant-to-math"):
        hloserve("inspect", save(doubling("tensor<2x!quant.uniform<i8:f32, 0.1:3>>")))


def test_random_inputs_leave_each_row_something_to_attend_to():
    shapes = {"flag": (), "mask": (64, 5), "column": (64, 5, 1)}
    arrays = random_inputs({name: TensorType(shape, np.dtype(bool)) for name, shape in shapes.items()})
    assert arrays["flag"]
    for mask in (arrays["mask"], arrays["column"]):
        assert mask[:, 0].all()
        assert not mask[:, 1:].all()
