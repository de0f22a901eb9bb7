"""Length buckets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from hlo.compile.weight_store import WeightStore
from hlo.formats.sources import open_program
from hlo.run.executable import Executable
from hlo.run.model import Model, entry_functions
from hloserve.model.errors import InputError
from tests.hlo import encoders


def open_model(path):
    store = WeightStore(jax.devices()[0])
    return Model([Executable(each, store) for each in entry_functions(open_program(path))]), store


def test_a_palettised_encoder_is_one_model_and_its_weights_stay_two_bits(tmp_path):
    indices = encoders.random_indices(layers=16)
    (tmp_path / "encoder.mlir").write_text(encoders.palettised_module(indices))
    model, store = open_model(tmp_path / "encoder.mlir")
    ids = np.random.default_rng(1).standard_normal((1, 257, encoders.WIDTH)).astype(np.float16)
    for length, bucket in ((1, 8), (8, 8), (9, 16), (32, 32), (33, 64), (200, 256)):
        given = {"input_0": ids[:, :length]}
        assert model.job(given).executable.function.name == f"L{bucket}"
        actual = model(given).outputs["output_0"]
        np.testing.assert_allclose(actual, encoders.reference(indices, ids[:, :length]), rtol=0, atol=4e-3)

    masked = model({"input_0": ids[:, :5], "input_1": np.float16([[1, 1, 1, 0, 0]])}).outputs["output_0"]
    np.testing.assert_allclose(masked[:, :3], encoders.reference(indices, ids[:, :3]), rtol=0, atol=4e-3)
    assert sorted((each.dtype.name, each.shape) for each in store.arrays.values()) == sorted(
        ("uint2", each.shape) for each in indices.values()
    )
    with pytest.raises(InputError, match="length 257, and the module takes 1 to 256"):
        model({"input_0": ids})
    with pytest.raises(InputError, match=r"one length, not \[2, 5\]"):
        model({"input_0": ids[:, :5], "input_1": np.ones((1, 2), np.float16)})


@pytest.mark.parametrize("lengths", [(8, 16, 32), pytest.param(encoders.LENGTHS, marks=pytest.mark.slow)])
def test_minilm_gives_the_embeddings_of_pytorch_at_every_length(tmp_path, lengths):
    reference = encoders.export_minilm(tmp_path, lengths)
    model, _ = open_model(tmp_path)
    ids = np.random.default_rng(0).integers(1000, 20000, (1, max(lengths)), np.int32)
    for length in range(1, max(lengths) + 1):
        with torch.no_grad():
            expected = reference(torch.tensor(ids[:, :length])).last_hidden_state
        tokens, mean = model({"input_ids": ids[:, :length]}).outputs.values()
        np.testing.assert_allclose(tokens, expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(mean, expected.mean(1), rtol=0, atol=1e-4)


def pooling(tmp_path, weigh):
    def pool(_, x, mask):
        return x - (x * weigh(mask)).sum() / weigh(mask).sum()

    inputs = {f"n{n}": dict.fromkeys(["x", "extra"], np.ones((1, n), np.float32)) for n in (4, 8)}
    return open_model(encoders.write_buckets(tmp_path, pool, {}, inputs))[0]


@pytest.mark.parametrize("weigh", [lambda mask: mask, jnp.exp, lambda mask: 1 - mask], ids=["factor", "term", "flag"])
def test_the_mask_is_found_whatever_its_convention(tmp_path, weigh):
    outputs = pooling(tmp_path, weigh)({"x": np.float32([[1, 2, 3, 4, 5]])}).outputs
    assert outputs["output_0"].tolist() == [[-2, -1, 0, 1, 2]]


def test_functions_that_padding_would_change_are_not_padded(tmp_path):
    with pytest.raises(InputError, match="no input acts as a mask"):
        pooling(tmp_path, jnp.ones_like).warm_up()


def applying(folder, **functions):
    """Each function is a length, and an operation on a vector of it."""
    text = "\n".join(
        f"func.func @{name}(%x: tensor<{n}xf32>) -> tensor<{n}xf32> {{"
        f" %y = stablehlo.{operation} : tensor<{n}xf32> return %y : tensor<{n}xf32> }}"
        for name, (n, operation) in functions.items()
    )
    (folder / "m.mlir").write_text(text)
    return open_model(folder / "m.mlir")[0]


def test_every_bucket_must_be_the_same_model(tmp_path):
    model = applying(tmp_path, L2=(2, "negate %x"), L4=(4, "negate %x"), L8=(8, "reverse %x, dims = [0]"))
    with pytest.raises(InputError, match="not one model"):
        model({"input_0": np.ones(5, np.float32)})


def test_main_is_not_a_bucket_of_the_functions_beside_it(tmp_path):
    model = applying(tmp_path, main=(2, "negate %x"), helper=(4, "abs %x"))
    assert model({"input_0": np.float32([1, 2])}).outputs["output_0"].tolist() == [-1, -2]
