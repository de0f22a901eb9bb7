"""Whole Core ML programs: read, verified, run and served."""

import json
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors
from coremltools.libmilstoragepython import _BlobStorageWriter

from hlo.formats.sources import open_program
from hlo.verify.source import open_source
from hlo.verify.verifier import verify_file
from hloserve.model.errors import InputError
from server import Engine
from server.engine.scheduling.scheduler import Chunk, Sequence
from tests import models
from tests.commands import hloserve, run_module
from tests.hlo.coreml import programs

TOKENS = [5, 9, 200, 31, 7]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return programs.write_llama(tmp_path_factory.mktemp("coreml"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved.folder.parent / "llama.mlmodelc", tmp_path / "llama.mlmodelc")


def edit(file, pattern, replacement, occurrence=-1):
    """Returns the line of the edit."""
    text = file.read_text()
    match = list(re.finditer(pattern, text))[occurrence]
    file.write_text(text[: match.start()] + match.expand(replacement) + text[match.end() :])
    return text.count("\n", 0, match.start()) + 1


def test_state_goes_from_one_run_to_the_next(saved, folder, tmp_path):
    first = run_module(folder, folder=tmp_path, **programs.llama_inputs(TOKENS[:3]))
    states = {name: first[name] for name in ("keys", "values")}
    second = run_module(folder, folder=tmp_path, **programs.llama_inputs(TOKENS[3:], past=3), **states)
    np.testing.assert_allclose(np.hstack([first["output_0"], second["output_0"]])[0], saved.logits(TOKENS), atol=0.03)
    with pytest.raises(InputError, match="size of 41, outside the program's range of 1 to 40"):
        run_module(folder, folder=tmp_path, **programs.llama_inputs([1], past=40))


def test_what_the_weight_file_holds_is_assumed_without_it_and_checked_with_it(saved, folder):
    report = verify_file(folder, weights=str(saved.folder))
    assert (report.verdict, report.config["rope_theta"], report.config["layers"]) == ("match", 10000, 2)
    assert any("biases" in each for each in report.settled)

    text = (folder / "model.mil").read_text()
    offset = int(re.search(r"gate0_bias_\d+ = const.*uint64\((\d+)\)", text)[1])
    with (folder / "weights/weight.bin").open("r+b") as file:
        file.seek(offset + 64)
        file.write(np.float16(0.5).tobytes())
    finding = verify_file(folder).first_mismatch
    assert (finding.layer, finding.part, "not zero" in finding.message) == (0, "feed-forward", True)

    shutil.rmtree(folder / "weights")
    (folder / "model.mil").write_bytes(b"\xef\xbb\xbf" + f"My model\n\n{text}".replace("\n", "\r\n").encode())
    report = verify_file(folder / "model.mil")
    assert (report.verdict, "zeros" in [each.role for each in report.assumed]) == ("match", True)
    with pytest.raises(InputError, match=r"weight\.bin, are missing"):
        hloserve("run", folder, "--random-inputs")


@pytest.mark.parametrize(
    ("pattern", "replacement", "layer", "part"),
    [
        (r"activation1 = silu", "activation1 = tanh", 1, "feed-forward"),
        (r"fp16\(-0x1\.0+p\+0\)", "fp16(0x1p+0)", 1, "RoPE"),
        (r", attn_mask = mask", "", 1, "softmax"),
    ],
)
def test_a_faulty_edit_is_found_and_placed(folder, pattern, replacement, layer, part):
    line = edit(folder / "model.mil", pattern, replacement)
    finding = verify_file(folder).first_mismatch
    assert (finding.layer, finding.part, finding.line in (line, line + 1)) == (layer, part, True)


def test_weights_that_share_their_scales_or_belie_their_names_are_a_mismatch(folder):
    file = folder / "model.mil"
    text = file.read_text()
    weight = re.search(r"q1 = linear\(.*weight = (\w+)", text)[1]
    file.write_text(re.sub(rf"\b{weight}\b", "model_layers_1_self_attn_k_proj_weight", text))
    assert verify_file(folder).first_mismatch.message.endswith("k_proj_weight is used as layers.1.wq")
    first, second = re.findall(r"64, 64\]> \w+ = constexpr.*(scale = \w+)", text)[:2]
    file.write_text(text.replace(second, first))
    assert "shares its codes or its scales" in verify_file(folder).first_mismatch.message


def test_a_number_in_place_of_a_size_is_no_match_and_an_open_range_is_no_fault(folder):
    edit(folder / "model.mil", r"\[1, 40\], \[1, 40\]", "[1, -1], [1, -1]")
    assert verify_file(folder).verdict == "match"
    edit(folder / "model.mil", r"(= sub\(x = \w+, y = )\w+", r"\1int32(7)")
    assert verify_file(folder).verdict == "error"


@pytest.mark.slow
def test_without_a_state_the_context_is_the_declared_range(tmp_path):
    saved = programs.write_llama(tmp_path, has_state=False)
    checkpoint, tokens = open_source(tmp_path / "llama.mlmodelc"), TOKENS * 8
    assert checkpoint.spec.max_positions == 40
    np.testing.assert_allclose(models.dense_logits(checkpoint, tokens), saved.logits(tokens), atol=0.03)


def test_a_name_goes_before_a_place(tmp_path):
    specs = {name: programs.mb.TensorSpec((2,), programs.types.fp32) for name in ("input_1", "input_2")}
    function = programs.build(lambda x, y: programs.mb.sub(x=x, y=y), **specs)
    folder = programs.write_program(tmp_path / "m.mlmodelc", {"main": function})
    outputs = run_module(folder, folder=tmp_path, input_1=np.float32([5, 7]), input_2=np.float32([1, 2]))
    assert outputs["output_0"].tolist() == [4, 5]


@pytest.mark.parametrize(("operation", "occurrence"), [("slice_by_index", 0), ("slice_update", 1)])
def test_a_stale_state_is_a_mismatch_in_its_layer(folder, operation, occurrence):
    """Layer 0 attends to the keys from before its write, or layer 1 writes over that write."""
    reads = re.findall(r"(\w+) = read_state\(input = keys\)", (folder / "model.mil").read_text())
    edit(folder / "model.mil", rf"(= {operation}\(x = )({'|'.join(reads)})\b", rf"\g<1>{reads[0]}", occurrence)
    assert verify_file(folder).first_mismatch.layer == 0


def test_a_cache_that_is_not_written_back_is_a_mismatch(folder):
    edit(folder / "model.mil", r"write_state\(.*input = values.*", "")
    assert verify_file(folder).first_mismatch.layer == 1


def test_states_that_change_places_after_the_last_layer_are_a_mismatch(folder):
    assert "results" not in [each.role for each in verify_file(folder).assumed]
    written = re.findall(r"write_state\(data = (\w+), input = (\w+)", (folder / "model.mil").read_text())
    last = {state: data for data, state in written}
    swap = f"write_state(data = {last['values']}, input = keys);\nwrite_state(data = {last['keys']}, input = values);\n"
    line = edit(folder / "model.mil", r"\} -> ", rf"{swap}\g<0>")
    finding = verify_file(folder).first_mismatch
    assert (finding.layer, finding.part, finding.line) == (0, "cache write", line)


@pytest.mark.parametrize("element", ["int8", "fp32"])
def test_a_state_of_another_type_than_its_values_is_refused(folder, element):
    edit(folder / "model.mil", r"state<tensor<fp16", f"state<tensor<{element}")
    assert verify_file(folder).verdict == "error"
    with pytest.raises(InputError, match="does not have the element type of values"):
        hloserve("run", folder, "--random-inputs")


def test_a_state_rounds_what_is_written_to_it(tmp_path):
    (tmp_path / "model.mil").write_text("""program(1.3) {
        func main<ios18>(tensor<fp32, [1]> x, state<tensor<fp16, [1]>> kept) {
            tensor<fp16, [1]> half = cast(x = x, dtype = string("fp16"));
            write_state(data = half, input = kept);
            tensor<fp16, [1]> read = read_state(input = kept);
            tensor<fp32, [1]> y = cast(x = read, dtype = string("fp32"));
        } -> (y); }""")
    assert run_module(tmp_path / "model.mil", folder=tmp_path, x=np.float32([1.0001]))["output_0"].tolist() == [1]


def test_weights_in_other_blocks_are_held_to_their_own_precision(tmp_path):
    saved = programs.write_llama(tmp_path, block=16)
    assert verify_file(tmp_path / "llama.mlmodelc", weights=str(saved.folder)).verdict == "match"
    saved.reference.model.layers[1].mlp.up_proj.weight.data = saved.reference.model.layers[0].mlp.up_proj.weight.clone()
    saved.reference.save_pretrained(saved.folder)
    finding = verify_file(tmp_path / "llama.mlmodelc", weights=str(saved.folder)).first_mismatch
    assert (finding.layer, finding.part) == (1, "weights")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"= silu\(", "= gelu(", "the Core ML operation gelu is not supported"),
        (r"= silu\(x = \w+", "= silu(x = nothing", "nothing is not defined"),
        (r"= silu\(x =", "= silu(z =", "silu: .*argument"),
        (r"(= cast\(.*dtype = )\w+", r'\1string("bool")', "cast: its dtype is not fp16"),
        (r"= silu\(", "= silu((", "'\\(' was not expected"),
        (r"96\]> activation1", "97]> activation1", r"silu: it gives \[1, 1, 96\]"),
        (r"@model_path/weights", "@model_path/../weights", ".* is not inside the model's folder"),
        (r"uint64\(\d+\)", "uint64(0)", ".*is it another model's"),
        (r"uint64\(\d+\)", "uint64(99999999999)", ".*is it cut off"),
    ],
)
def test_bad_programs_are_refused_by_line(folder, pattern, replacement, message):
    line = edit(folder / "model.mil", pattern, replacement)
    with pytest.raises(InputError, match=f"line {line}: {message}"):
        hloserve("inspect", folder)


def test_a_program_that_is_cut_off_says_so(folder):
    edit(folder / "model.mil", r"(?s) = silu.*", "")
    with pytest.raises(InputError, match="cut off"):
        open_program(folder)


@pytest.mark.slow
def test_the_real_program_matches_without_its_weights(shared):
    report = verify_file(shared / "specs/smollm2_1.7b_int4.mil")
    sizes = [report.config[key] for key in ("layers", "hidden_size", "heads", "ffn_size", "vocab_size")]
    assert (report.verdict, sizes) == ("match", [24, 2048, 32, 8192, 49152])
    assert {"rope_frequencies", "zeros"} <= {each.role for each in report.assumed}


@pytest.mark.slow
def test_a_faulty_edit_of_the_real_program(shared, tmp_path):
    (file := tmp_path / "model.mil").write_text((shared / "specs/smollm2_1.7b_int4.mil").read_text())
    line = edit(file, r"fp16\(0x1\.5p-17\)", "fp16(0x1.5p-14)", occurrence=2 * 11 + 1)
    finding = verify_file(file).first_mismatch
    assert (finding.layer, finding.part, finding.line) == (11, "norm", line + 1)


def test_the_real_metadata(shared):
    summary = json.loads(hloserve("inspect", shared / "specs/enc25m_metadata.json", "--json").stdout)
    last = summary["functions"][-1]
    assert (summary["lengths"], last["operations"]["constexpr_lut_to_dense"]) == ([8, 16, 32, 64, 256], 98)
    assert last["outputs"] == [{"name": "logits", "type": "float16[1, 256, 8342]"}]
    assert "not supported" not in last["obstacle"]


def write_real_weights(text, file, checkpoint):
    """coremltools' writer, given the blobs in order, must arrive at the program's own offsets."""
    blobs = {}
    with safetensors.safe_open(checkpoint, "pt") as weights:
        names = {f"model_{key.replace('.', '_')}_to_fp16": key for key in weights.keys()}  # noqa: SIM118
        for shape, name, rest in re.findall(r"fp16, \[([\d, ]+)\]> (\w+) = (const.*BLOBFILE.*)", text):
            if key := names.get(name.removesuffix("_quantized")):
                value = weights.get_tensor(key).float().numpy()
            else:
                value = np.zeros(int(shape)) if "bias" in name else 130000 ** -np.arange(0, 1, 1 / 32)
            parts = programs.quantise(value) if value.ndim == 2 else [value.astype(np.float16)]
            blobs |= zip(map(int, re.findall(r"uint64\((\d+)\)", rest)), parts, strict=True)
    writer = _BlobStorageWriter(str(file))
    for offset, blob in sorted(blobs.items()):
        flat = blob.ravel()
        assert offset == (
            writer.write_int4_data(flat) if flat.dtype == np.int8 else writer.write_fp16_data(flat.view("u2"))
        )


@pytest.mark.slow
def test_the_real_program_on_the_real_weights(shared, tmp_path):
    source, folder = "HuggingFaceTB/SmolLM2-1.7B-Instruct", tmp_path / "smollm2.mlmodelc"
    (folder / "weights").mkdir(parents=True)
    (folder / "model.mil").write_text(text := (shared / "specs/smollm2_1.7b_int4.mil").read_text())
    write_real_weights(
        text, folder / "weights/weight.bin", huggingface_hub.hf_hub_download(source, "model.safetensors")
    )

    with Engine(folder, tokenizer=source, max_context=256) as engine:
        prompt = engine.encode("The capital of France is")
        assert engine.facts.dtype == "q4_0"
        assert engine.generate(prompt, max_new_tokens=4).text.startswith(" Paris")
    logits = run_module(folder, folder=tmp_path, **programs.llama_inputs(prompt, mask="causal_mask"))["output_0"][0]
    # The q4_0 kernels round activations to 8 bits, so the program is held against the same weights in 16.
    with Engine(folder, dtype="float16", max_context=256) as engine:
        chunk = Chunk(Sequence(prompt, pages=[0]), 0, prompt, len(prompt))
        served = engine.loop._runner.launch([chunk]).logits[: len(prompt)]
    np.testing.assert_allclose(logits, served, rtol=0, atol=4 * np.spacing(np.abs(logits).max()))
