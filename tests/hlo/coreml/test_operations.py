"""Each operation, against the value that coremltools folds it to."""

import numpy as np
import pytest
import torch

from tests.commands import run_module
from tests.hlo.coreml.programs import build, mb, narrow, types, write_program

RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 2, (2, 4, 6)).astype(np.float32)


def floats(*shape):
    return RNG.uniform(0.5, 2, shape).astype(np.float32)


def codes(element, low, high, *shape):
    return narrow(RNG.integers(low, high, shape), element)


BOUNDS = {"begin": [1, -1, 4], "end": [0, 0, 0], "stride": [1, -2, 1], "end_mask": [False, False, True]}
CASES = [
    *((name, "x", {}) for name in ("cos", "sin", "tanh", "softmax", "reduce_mean", "rsqrt", "shape")),
    *((name, "x", {"y": floats(4, 1)}) for name in ("add", "sub", "mul", "pow")),
    ("rsqrt", "x", {"epsilon": 0.5}),
    ("softmax", "x", {"axis": 1}),
    ("reduce_mean", "x", {"axes": [0, -1], "keep_dims": True}),
    ("cast", "x", {"dtype": "int32"}),
    ("expand_dims", "x", {"axes": [-1, 1]}),
    ("reshape", "x", {"shape": [0, -1, 2, 0]}),
    ("transpose", "x", {"perm": [-1, 0, 1]}),
    ("tile", "x", {"reps": [2, 1, 3]}),
    ("gather", "x", {"indices": [[5, 0], [1, 1]], "axis": -1}),
    ("gather", "x", {"indices": [[3, 0], [1, 2]], "axis": 1, "batch_dims": 1}),
    ("linear", "x", {"weight": floats(5, 6), "bias": floats(5)}),
    ("matmul", "x", {"y": floats(3, 4), "transpose_x": True, "transpose_y": True}),
    ("scaled_dot_product_attention", "query", {"key": floats(2, 3, 6), "value": floats(2, 3, 5)}),
    ("scaled_dot_product_attention", "query", {"key": X, "value": X, "attn_mask": np.tri(4, dtype=bool)}),
    ("slice_by_index", "x", BOUNDS | {"squeeze_mask": [True, False, False]}),
    ("slice_by_index", "x", BOUNDS | {"begin_mask": [True, False, True], "end": [2, 0, 0]}),
    ("slice_update", "x", BOUNDS | {"squeeze_mask": [True, False, False], "update": floats(2, 2)}),
    ("slice_update", "x", {"begin": [0, 1, 2], "end": [2, 3, -1], "update": floats(2, 2, 3)}),
    ("concat", "values", {"axis": 1, "interleave": False}),
]
WEIGHTS = [
    ("blockwise_shift_scale", {"data": codes("int4", -8, 8, 4, 6), "scale": floats(4, 2)}),
    ("blockwise_shift_scale", {"data": codes("int8", -128, 128, 4, 6), "scale": floats(1, 1)}),
    (
        "blockwise_shift_scale",
        {"data": codes("uint4", 0, 16, 4, 6), "scale": floats(2, 3), "offset": codes("uint4", 0, 16, 2, 3)},
    ),
    *(
        ("lut_to_dense", {"indices": codes(f"uint{n}", 0, 2**n, 4, 6), "lut": floats(2, 1, 2**n, 1)})
        for n in (1, 2, 3, 4, 6, 8)
    ),
    ("lut_to_dense", {"indices": codes("uint2", 0, 4, 2, 6), "lut": floats(1, 3, 4, 2), "vector_axis": 0}),
]


def check(body, expected, tmp_path):
    folder = write_program(tmp_path / "m.mlmodelc", {"main": build(body, given=mb.TensorSpec(X.shape, types.fp32))})
    np.testing.assert_allclose(run_module(folder, X, folder=tmp_path)["output_0"], expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "first", "rest"), CASES, ids=[case[0] for case in CASES])
def test_operations(name, first, rest, tmp_path):
    def apply(x):
        return getattr(mb, name)(**{first: [x, X + 1] if name == "concat" else x}, **rest)

    check(apply, build(lambda: apply(X)).outputs[0].val, tmp_path)


def test_silu(tmp_path):
    """coremltools does not fold it."""
    check(lambda x: mb.silu(x=x), torch.nn.functional.silu(torch.tensor(X)), tmp_path)


def test_interleaving(tmp_path):
    """coremltools folds this as a plain concatenation, so the expected value is from its documentation."""
    expected = np.repeat(X, 2, axis=1)
    expected[:, 1::2] += 1
    check(lambda x: mb.concat(values=[x, X + 1], axis=1, interleave=True), expected, tmp_path)


@pytest.mark.parametrize(("name", "arguments"), WEIGHTS, ids=[case[0] for case in WEIGHTS])
def test_compressed_weights(name, arguments, tmp_path):
    def weight():
        return getattr(mb, f"constexpr_{name}")(**arguments)

    check(lambda x: mb.mul(x=x, y=weight()), X * build(weight).outputs[0].op.materialized_val_inference(), tmp_path)
