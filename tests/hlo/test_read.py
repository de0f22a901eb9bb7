"""Every form that a module is saved in, and every way that its text has been spelled."""

import collections
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlo.formats.sources import is_program, open_program
from hlo.formats.tracing import lower_with_constants
from hloserve.model.errors import InputError
from tests.commands import run_module

X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = np.linspace(-1, 1, 3 * 2000, dtype=np.float32).reshape(3, 2000)  # Large enough to be lifted out.
T = "tensor<2x3xf32>"


def network(x):
    return jax.nn.softmax(x @ W)


@pytest.fixture(scope="module")
def forms():
    lowered = lower_with_constants(jax.jit(network), X)
    text, module = lowered.as_text(), lowered.compiler_ir()
    portable = stablehlo.serialize_portable_artifact_str(text, "1.0.0")
    module.operation.write_bytecode(bytecode := io.BytesIO())
    hlo = lowered.compiler_ir("hlo")
    proto, hlo_text = hlo.as_serialized_hlo_module_proto(), hlo.as_hlo_text(print_large_constants=True)
    length = [len(proto) >> shift & 127 for shift in (0, 7, 14)]
    return {
        "HLO text": hlo_text.encode(),
        "HLO as people save it": b"\xef\xbb\xbf" + f"My model\n```\n{hlo_text}```\n".replace("\n", "\r\n").encode(),
        "HloModuleProto": proto,
        "HloProto": bytes([10, length[0] | 128, length[1] | 128, length[2]]) + proto,
        "text": text.encode(),
        "locations": lowered.as_text(debug_info=True).encode(),
        "pretty locations": module.operation.get_asm(enable_debug_info=True, pretty_debug_info=True).encode(),
        "generic": module.operation.get_asm(print_generic_op_form=True).encode(),
        "as people save it": b"\xef\xbb\xbf" + f"My model\n```mlir\n{text}```\n".replace("\n", "\r\n").encode(),
        "bytecode": bytecode.getvalue(),
        "portable artifact": portable,
        "VHLO text": str(ir.Module.parse(portable, mlir.make_ir_context())).encode(),
        "jax.export": bytes(jax.export.export(jax.jit(network))(X).serialize()),
    }


def test_every_form_gives_the_result_of_pytorch(forms, tmp_path, subtests):
    expected = (torch.tensor(X) @ torch.tensor(W)).softmax(-1)
    for name, data in forms.items():
        with subtests.test(name):
            (file := tmp_path / "model.unknown").write_bytes(data)
            assert is_program(file)
            np.testing.assert_allclose(run_module(file, X, folder=tmp_path)["output_0"], expected, rtol=1e-5)


@pytest.mark.parametrize("form", ["text", "bytecode", "portable artifact", "jax.export", "HLO text", "HloProto"])
def test_a_file_that_is_cut_off_is_refused(forms, tmp_path, form):
    (tmp_path / "half").write_bytes(forms[form][: len(forms[form]) * 3 // 4])
    with pytest.raises(InputError, match=r"half: .*(cut off|damaged|whole|no StableHLO)"):
        open_program(tmp_path / "half")


def test_an_export_with_symbolic_sizes_and_several_platforms(tmp_path):
    pair = collections.namedtuple("Pair", ["root", "count"])
    jax.export.register_namedtuple_serialization(pair, serialized_name="tests.Pair")

    def factor(x):
        return pair(jnp.linalg.cholesky(x @ x.T + jnp.eye(x.shape[0])), jnp.int32(x.shape[0]))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n, 3"), np.float32)
    exported = jax.export.export(jax.jit(factor), platforms=("tpu", "cpu"))(spec)
    (file := tmp_path / "factor.jax").write_bytes(exported.serialize())
    assert [slot.name for slot in open_program(file).function().outputs] == ["root", "count"]
    for x in (X, np.vstack([X, -X])):
        outputs = run_module(file, x, folder=tmp_path)
        np.testing.assert_allclose(outputs["output_0"], np.linalg.cholesky(x @ x.T + np.eye(len(x))), atol=1e-4)
        assert outputs["output_1"] == len(x)
    with pytest.raises(InputError, match="does not take these shapes"):
        run_module(file, X[:1], folder=tmp_path)


def test_an_export_keeps_the_places_of_its_arguments_when_one_is_unused(tmp_path):
    (file := tmp_path / "second.jax").write_bytes(jax.export.export(jax.jit(lambda _, x: -x))(W, X).serialize())
    for arrays in ({"input_1": X}, {"input_0": W, "input_1": X}):
        np.testing.assert_array_equal(run_module(file, folder=tmp_path, **arrays)["output_0"], -X)


def function(*lines, result=T, before="", after=""):
    return "\n".join([before, f"func.func @f(%x: {T}) -> {result} {{", *lines, f"return %y : {result}", "}", after])


SPELLINGS = {
    "old arrays": (
        function(
            f'%t = "stablehlo.transpose"(%x) {{permutation = dense<[1, 0]> : tensor<2xi64>}}'
            f" : ({T}) -> tensor<3x2xf32>",
            '%y = "stablehlo.slice"(%t) {start_indices = dense<1> : tensor<2xi64>, limit_indices = dense<[3, 2]> '
            ": tensor<2xi64>, strides = dense<1> : tensor<2xi64>} : (tensor<3x2xf32>) -> tensor<2x1xf32>",
            result="tensor<2x1xf32>",
        ),
        X.T[1:, 1:],
    ),
    "resource": (
        function(
            f"%y = stablehlo.constant dense_resource<torch_tensor_2_3_torch.float32> : {T}",
            after='{-#\n dialect_resources: {\n builtin: {\n torch_tensor_2_3_torch.float32: "0x04000000'
            + (X + 1).tobytes().hex()
            + '"\n }\n }\n#-}',
        ),
        X + 1,
    ),
    "global": (
        "module {\n"
        + function(
            f"%g = util.global.load @w : {T}",
            f"%y = stablehlo.add %x, %g : {T}",
            before=f"util.global private @w = dense<2.0> : {T}",
        )
        + "}",
        X + 2,
    ),
    "shardy": (
        'module attributes {mhlo.num_partitions = 2 : i32} {\nsdy.mesh @mesh = <["a"=2]>\n'
        + function(
            f"%c = sdy.constant dense<3.0> : {T}",
            f'%s = sdy.sharding_constraint %x <@mesh, [{{"a"}}, {{}}]> : {T}',
            f"%y = stablehlo.multiply %s, %c : {T}",
        )
        + "}",
        X * 3,
    ),
    "packed booleans": (
        function(
            '%m = stablehlo.constant dense<"0x29"> : tensor<2x3xi1>',
            f"%y = stablehlo.convert %m : (tensor<2x3xi1>) -> {T}",
        ),
        [[1, 0, 0], [1, 0, 1]],
    ),
    "tuple": (function(f"%y = stablehlo.tuple %x, %x : tuple<{T}, {T}>", result=f"tuple<{T}, {T}>"), X),
    "vendor attribute": (function(f"%y = stablehlo.negate %x {{acme.hint = #acme.fast<yes>}} : {T} loc(#gone)"), -X),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, tmp_path):
    text, expected = SPELLINGS[name]
    (tmp_path / "m.mlir").write_text(text)
    np.testing.assert_array_equal(run_module(tmp_path / "m.mlir", X, folder=tmp_path)["output_0"], expected)


def test_an_error_has_the_line_of_the_users_file(tmp_path):
    (tmp_path / "m.mlir").write_text("Title\r\n\r\n" + function(f"%y = stablehlo.add %x, %nothing : {T}"))
    with pytest.raises(InputError, match=r"m\.mlir: line 5: .*undeclared"):
        open_program(tmp_path / "m.mlir")


@pytest.mark.parametrize("count", [1, 2, 200])
def test_complex_constants(tmp_path, count):
    values = (np.arange(count) + 1j / np.arange(1, count + 1)).astype(np.complex64)
    lowered = lower_with_constants(jax.jit(lambda x: x * values + values.conj()), values)
    (tmp_path / "m.mlir").write_text(lowered.as_text())
    actual = run_module(tmp_path / "m.mlir", values, folder=tmp_path)["output_0"]
    np.testing.assert_allclose(actual, values * values + values.conj(), rtol=1e-6)


def test_an_artifact_that_is_too_new_is_refused_with_both_versions(forms, tmp_path):
    ours, data = stablehlo.get_current_version(), forms["portable artifact"]
    for version, new in (("7.0.0", data), ("1.99.0", data.replace(b"exponential_v1", b"exponential_v9"))):
        (tmp_path / "m").write_bytes(new.replace(b"_v1.0.0", f"_v{version}".encode()))
        with pytest.raises(InputError, match=f"StableHLO {version} artifact.* up to {ours}"):
            open_program(tmp_path / "m")


def test_hlo_without_its_constants_is_refused(forms, tmp_path):
    text = re.sub(r"constant\(\{.*\}\)", "constant({...})", forms["HLO text"].decode())
    (tmp_path / "m").write_text(text)
    line = text[: text.index("{...}")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {line}: .*elided.*xla_dump_large_constants"):
        open_program(tmp_path / "m")
