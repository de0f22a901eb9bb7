"""The quirks, public modules, bundles and test programs in ../shared."""

import json
import tarfile

import numpy as np
import pytest

from hloserve.model.errors import InputError
from tests.commands import hloserve, run_module

X = np.float32([1, 3])
DOUBLING = ["donated_argument", "dynamic_shape", "entry_not_main", "location_table_cut_off", "mhlo_dialect"]
DOUBLING += ["pretty_locations", "sharding_annotation", "vendor_attribute"]
RESULTS = {
    **dict.fromkeys(DOUBLING, (X, 2 * X)),
    "arith_constant": (X, X + 1),
    "composite": (X, -X),
    "int64": (np.array([2**40, 1]), [2**41, 2]),
    "lapack_cholesky": (np.float32([[4, 2], [2, 5]]), [[2, 0], [1, 2]]),
    "old_attribute_syntax": (X, X),
    "packed_booleans": (np.ones((12, 12), np.float32), np.tril(np.ones((12, 12)))),
    "shape_from_elements": (np.arange(24, dtype=np.float32).reshape(4, 2, 3), np.arange(24).reshape(4, 6)),
    "resource_constant": (X, [2, 5]),
}
REFUSALS = {
    "quirks/two_partition_all_reduce": "2 devices",
    "quirks/elided_constant": "%c .*bytecode",
    "quirks/unknown_custom_call": r"my_lib\.my_op",
    "modules/jax_resnet_50": "elided.*bytecode",
    "modules/iree_lstm": r"cf\.br.*stablehlo\.while",
}


@pytest.mark.parametrize("name", RESULTS)
def test_quirks(shared, tmp_path, name):
    given, expected = RESULTS[name]
    np.testing.assert_array_equal(
        run_module(shared / f"quirks/{name}.mlir", given, folder=tmp_path)["output_0"], expected
    )


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_have_the_cause_and_the_cure(shared, name):
    with pytest.raises(InputError, match=REFUSALS[name]):
        hloserve("run", shared / f"{name}.mlir", "--random-inputs")


@pytest.mark.slow
def test_every_other_module_runs(shared, subtests):
    """tests/hlo/compile runs them tuned."""
    for file in (shared / "modules").glob("*.mlir*"):
        if f"modules/{file.stem}" not in REFUSALS:
            with subtests.test(file.name):
                assert "output_0: " in hloserve("run", file, "--random-inputs", "--no-tune").stdout


@pytest.mark.parametrize("name", ["hf_gpt2_tiny", "hf_llama_tiny", "llama2_tiny"])
def test_bundles_give_the_output_of_pytorch(shared, tmp_path, name):
    case = shared / f"exports/{name}.io.npz"
    hloserve("run", shared / "exports" / name, "--inputs", case, "--output", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output_0"], np.load(case)["output_0"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_stablehlos_own_programs_pass_their_checks(shared, tmp_path, step):
    with tarfile.open(shared / "stablehlo_testdata.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    files = sorted(tmp_path.rglob("*.mlir"))
    results = {file.stem: hloserve("run", file) for file in files[::step]}
    assert len(files) == 465
    assert [name for name, each in results.items() if each.exit_code or "checks passed" not in each.stdout] == []
    missed = {name for name, each in results.items() if "check." in each.stderr}
    # Both miss only by rounding, and the second only with the sums of a newer XLA.
    assert missed <= {"pow_complex64_20_30_complex64_20_30", "conv_general_dilated_float32_2_3_9_float32_12_1_3"}


def test_inspecting_the_7b_dump(shared):
    (main,) = json.loads(hloserve("inspect", shared / "dumps/llama2_7b_prefill.mlir", "--json").stdout)["functions"]
    weights, attention = 6_738_415_616 - 32000 * 4096, 32 * 2 * 1024 * 4096
    assert main["flops"] == pytest.approx(2 * 800 * (weights + attention), rel=0.01)
    assert (len(main["inputs"]), round(main["bytes"]["inputs"] / 1e9, 1)) == (359, 35.5)


@pytest.mark.slow
def test_every_public_dump_opens(shared):
    files = (shared / "public_dumps").glob("*.mlir")
    found = {file.stem: json.loads(hloserve("inspect", file, "--json").stdout)["functions"][0] for file in files}
    assert "written for 8 devices" in found["llama31_8b_sharded"]["obstacle"]
    assert found["llama32_3b_one_layer"]["operations"]["dot_general"] > 7
