"""HLO with bounded sizes against NumPy, and a vendor's HLO."""

import numpy as np
import pytest

import hlo
from hlo.formats.read import parse_module
from hloserve.model.errors import InputError
from tests.commands import hloserve

SUM = "sum {\na = f32[] parameter(0)\nb = f32[] parameter(1)\nROOT c = f32[] add(a, b)\n}"
# Each is the instructions after `x = f32[<=8,4]` and `two`, and what they compute.
CASES = {
    "a broadcast": ("b = f32[<=8,4] broadcast(two), dimensions={}\nROOT y = f32[<=8,4] add(x, b)", lambda x: x + 2),
    "a static operand": (
        "i = f32[8,4] iota(), iota_dimension=0\nj = f32[<=8,4] iota(), iota_dimension=1\n"
        "s = f32[<=8,4] multiply(x, i)\nROOT y = f32[<=8,4] add(s, j)",
        lambda x: x * np.arange(len(x))[:, None] + np.arange(4),
    ),
    "a mean": (
        "s = f32[4] reduce(x, two), dimensions={0}, to_apply=sum\nn = s32[] get-dimension-size(x), dimensions={0}\n"
        "f = f32[] convert(n)\nb = f32[4] broadcast(f), dimensions={}\nROOT y = f32[4] divide(s, b)",
        lambda x: (x.sum(0) + 2) / len(x),
    ),
    "products": (
        "s = f32[<=8,<=8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}\n"
        "i = f32[8,3] iota(), iota_dimension=0\n"
        "ROOT y = f32[<=8,3] dot(s, i), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        lambda x: x @ x.T @ np.arange(len(x))[:, None].repeat(3, 1),
    ),
    "layouts": (
        "r = f32[1,<=8,2,2] reshape(x)\ns = f32[1,<=8,1,2] slice(r), slice={[0:1],[0:8],[1:2],[0:2]}\n"
        "m = f32[<=16] reshape(s)\nc = f32[<=32] concatenate(m, m), dimensions={0}\n"
        "ROOT y = f32[3,<=32] broadcast(c), dimensions={1}",
        lambda x: np.tile(x[:, 2:].ravel(), (3, 2)),
    ),
    "a part and a pad": (
        "s = f32[<=6,4] slice(x), slice={[2:8],[0:4]}\nROOT y = f32[<=7,4] pad(s, two), padding=1_0x0_0",
        lambda x: np.pad(x[2:], [(1, 0), (0, 0)], constant_values=2),
    ),
    "a size that is set": (
        "i = f32[8] iota(), iota_dimension=0\nn = s32[] get-dimension-size(x), dimensions={0}\n"
        "ROOT y = f32[<=8] set-dimension-size(i, n), dimensions={0}",
        lambda x: np.arange(len(x)),
    ),
}


def module(body):
    return f"HloModule m\n{SUM}\nENTRY main {{\nx = f32[<=8,4] parameter(0)\ntwo = f32[] constant(2)\n{body}\n}}"


def loaded(folder, text):
    (folder / "m.hlo").write_text(text)
    return hlo.load(folder / "m.hlo", tune=False)


@pytest.mark.parametrize("case", CASES)
def test_a_bounded_axis_takes_any_size_up_to_its_bound(tmp_path, case):
    body, reference = CASES[case]
    model = loaded(tmp_path, module(body))
    for rows in (3, 8):
        x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
        np.testing.assert_allclose(model(x)[0], reference(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match=r"shape \[9, 4\], and its bounds are \[8, 4\]"):
        model(np.zeros((9, 4), np.float32))


def test_the_same_program_runs_as_stablehlo(tmp_path):
    text, x = str(parse_module(module(CASES["a broadcast"][0])).parsed), np.ones((3, 4), np.float32)
    np.testing.assert_array_equal(loaded(tmp_path, text)(x)[0], x + 2)


def test_inspect_says_that_a_size_from_the_data_does_not_run(tmp_path):
    body = "n = s32[] parameter(1)\nROOT y = f32[<=8,4] set-dimension-size(x, n), dimensions={0}"
    (tmp_path / "m.hlo").write_text(module(body))
    assert "computed as the module runs" in hloserve("inspect", tmp_path / "m.hlo", "--json").stdout


def test_a_custom_call_without_an_api_version_opens_and_is_named(tmp_path):
    call = 'custom-call(x), custom_call_target="AwsNeuronGelu", api_version=API_VERSION_UNSPECIFIED'
    (tmp_path / "m.hlo").write_text(module(f"ROOT y = f32[<=8,4] {call}"))
    assert "@AwsNeuronGelu is not available" in hloserve("inspect", tmp_path / "m.hlo", "--json").stdout


def test_the_reported_modules(shared):
    arrays = np.load(shared / "reported" / "bounded_size.npz")
    x, expected = arrays.values()
    np.testing.assert_allclose(hlo.load(shared / "reported" / "bounded_size.hlo")(x)[0], expected, rtol=1e-5)
    assert "VendorGelu" in hloserve("inspect", shared / "reported" / "unspecified_api_version.hlo").stdout
