"""A dump beside real values: --weights, --emit, bundles, and serving."""

import json

import gguf
import jax
import numpy as np
import pytest
from jax.extend.backend import get_compile_options
from jaxlib.mlir.dialects import stablehlo

from hlo.verify.compare.stored import StoredWeight, is_same_weight
from hlo.verify.verifier import verify_file
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from server import Engine
from tests import models
from tests.hlo.mutations import dump_text, verify_text

SIZES = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 3, "vocab_size": 90, "rms_norm_eps": 1e-5}
PROMPT = list(range(3, 60))


def execute(text, arrays):
    device = jax.devices("cpu")[0]
    with jax.enable_x64(True):
        program = device.client.compile_and_load(text, [device], get_compile_options(1, 1))
        return [np.asarray(output) for output in program.execute([jax.device_put(array) for array in arrays])]


def emitted(report):
    return report.binding.plain.lower(report.binding.signature)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 777.0}
    return models.save_tiny(tmp_path_factory.mktemp("weights"), **SIZES, rope_parameters=rope)


@pytest.fixture(scope="module")
def arguments(saved):
    """The values of xla_prefill's arguments, by name, for the saved model."""
    values = {name: stored.floats() for name, stored in open_checkpoint(saved.folder).tensors.items()}
    values["rope_table"] = np.exp(1j * np.outer(np.arange(40), 777.0 ** -np.arange(0, 1, 0.25))).astype(np.complex64)
    values["mask"] = np.triu(np.full((1, 1, 20, 20), -np.inf, np.float32), 1)
    values |= {"tokens": np.arange(12).reshape(2, 6), "positions": np.arange(6)}
    ports = verify_text(dump_text("xla_prefill")).binding.signature.arguments
    return {port.name: values.get(port.name, np.zeros(*port.type)) for port in ports}


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "dump.mlir").write_text(dump_text("xla_prefill"))
    return tmp_path / "dump.mlir"


def write_bundle(folder, values):
    for part in ("functions", "data"):
        (folder / part).mkdir(parents=True)
    bytecode = stablehlo.serialize_portable_artifact_str(dump_text("xla_prefill"), stablehlo.get_current_version())
    (folder / "functions/forward.bytecode").write_bytes(bytecode)
    locations = []
    for name, value in values.items():
        position = {"tokens": 0, "positions": 1}.get(name, -1)
        locations.append({"type_": "parameter" if position < 0 else "input_arg", "position": position, "name": name})
        with (folder / "data" / name).open("wb") as file:
            np.save(file, value)
    (folder / "functions/forward.meta").write_text(json.dumps({"input_locations": locations}))
    return folder


def test_the_dump_and_the_emitted_module_give_the_logits_of_transformers(saved, dump, arguments):
    expected = np.stack([saved.logits(row.tolist()) for row in arguments["tokens"]])
    for text in (dump.read_text(), emitted(verify_file(dump))):
        np.testing.assert_allclose(execute(text, arguments.values())[0], expected, atol=1e-4)


def test_weights_settle_what_was_assumed(saved, dump):
    assert any("RoPE" in str(each) for each in verify_file(dump).assumed)
    report = verify_file(dump, weights=str(saved.folder), full=True)
    assert (report.verdict, report.config["rope_theta"], len(report.end_to_end)) == ("match", 777, 8)
    assert not any("RoPE" in str(each) for each in report.assumed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 64}, "ffn_size is 56 in the module, but 64"),
        ({"rms_norm_eps": 1e-6}, "norm_eps is 1e-05 in the module, but 1e-06"),
        ({"num_hidden_layers": 4}, "layers is 3 in the module, but 4"),
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, "heads is 4 in the module, but 2"),
    ],
)
def test_weights_that_do_not_fit_are_not_served(dump, tmp_path, change, message):
    models.save_tiny(tmp_path / "other", **SIZES | change)
    with pytest.raises(InputError, match=message):
        Engine(dump, weights=tmp_path / "other")


def test_a_dump_is_served_past_its_own_sizes_unless_it_mismatches(saved, dump):
    with Engine(dump, weights=saved.folder) as engine:
        assert engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True).token_ids == saved.greedy(PROMPT, 8)
    dump.write_text(dump.read_text().replace("stablehlo.logistic", "stablehlo.tanh"))
    with pytest.raises(InputError, match=r"did not verify.*MISMATCH"):
        Engine(dump, weights=saved.folder)


def test_a_bundle_is_served_with_its_own_rope_table_and_no_tokenizer(saved, arguments, tmp_path):
    with Engine(write_bundle(tmp_path, arguments), max_context=128) as engine:
        completion = engine.generate(PROMPT, max_new_tokens=8)
        assert (completion.token_ids, completion.text) == (saved.greedy(PROMPT, 8), "")
        with pytest.raises(InputError, match="no tokenizer"):
            engine.generate("text")


@pytest.mark.parametrize(
    ("name", "change"), [("mask", np.zeros_like), ("rope_table", np.conj), ("rope_table", lambda x: x * 1.01)]
)
def test_a_bundle_that_breaks_an_assumption_is_a_mismatch(arguments, tmp_path, name, change):
    finding = verify_file(write_bundle(tmp_path, arguments | {name: change(arguments[name])})).first_mismatch
    assert "breaks this: the " + ("mask" if name == "mask" else "RoPE") in finding.message


def test_a_bundle_with_two_weights_swapped_differs_from_the_checkpoint(saved, arguments, tmp_path):
    swapped = arguments | {"layers.2.wk": arguments["layers.2.wv"], "layers.2.wv": arguments["layers.2.wk"]}
    assert verify_file(write_bundle(tmp_path, swapped), weights=str(saved.folder)).first_mismatch.layer == 2


def test_only_the_rounding_of_the_stored_types_is_allowed(saved, arguments, tmp_path):
    scaled = write_bundle(tmp_path, arguments | {"layers.1.w_up": arguments["layers.1.w_up"] * np.float32(1.005)})
    assert "layers.1.w_up" in verify_file(scaled, weights=str(saved.folder)).first_mismatch.message
    weight = arguments["layers.1.w_up"]
    wide = StoredWeight(weight, weight.dtype, 32)
    for dtype in map(np.dtype, (np.float16, jax.numpy.bfloat16)):
        narrow = [StoredWeight((weight * gain).astype(dtype).astype(np.float32), dtype, 16) for gain in (1, 1.005)]
        assert [is_same_weight(wide, each) for each in narrow] == [True, False]
    large = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    q8 = gguf.GGMLQuantizationType.Q8_0
    quantised = StoredWeight(gguf.dequantize(gguf.quantize(large, q8), q8), large.dtype, 8)
    assert [is_same_weight(StoredWeight(large * gain, large.dtype, 32), quantised) for gain in (1, 1.005)] == [
        True,
        False,
    ]


def test_against_compares_the_weights_of_two_bundles(saved, arguments, dump, tmp_path):
    bundle = write_bundle(tmp_path / "a", arguments)
    transposed = write_bundle(tmp_path / "b", arguments | {"layers.1.wo": arguments["layers.1.wo"].T.copy()})
    assert "layers.1.wo has other values" in verify_file(bundle, against=transposed).first_mismatch.message
    assert verify_file(bundle, against=write_bundle(tmp_path / "c", arguments)).verdict == "match"
    assert verify_file(dump, weights=str(saved.folder), against=dump).verdict == "match"
