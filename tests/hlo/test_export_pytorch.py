"""Models of transformers that are no listed family: exported by a trace, and compared with transformers itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hlo
from benchmarks.architectures import judge, largest_error
from hlo.export import transformers_model
from hlo.export.cached import cached_bundle
from hlo.export.pytorch import text_model
from hlo.export.traced import Limits
from hlo.formats.bundle import read_manifest
from hlo.formats.sources import open_program
from hlo.verify.weights import own_tokenizer
from hloserve.model.errors import InputError
from tests import models
from tests.commands import hloserve, server_process
from tests.hlo.exporters.small_models import greedy, small_config

STORED = Path(__file__).parent / "stored"
TOKENS = np.random.default_rng(0).integers(0, 300, (3, 23))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A GPT-2 with tied embeddings, in bfloat16 and in shards."""
    folder = tmp_path_factory.mktemp("pytorch") / "gpt2"
    saved = models.save_tiny(folder, "gpt2", "40kB", torch.bfloat16, num_hidden_layers=1, max_position_embeddings=40)
    change_config(folder, dtype="bfloat16")
    transformers.GenerationConfig(do_sample=True, temperature=0.5, eos_token_id=[1, 7]).save_pretrained(folder)
    return saved


@pytest.fixture(scope="module")
def bundle(saved):
    return cached_bundle(str(saved.folder))


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved.folder, tmp_path / "copy")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def assert_same_logits(bundle, model, tokens=TOKENS):
    with torch.no_grad():
        expected = model(torch.tensor(tokens), use_cache=False).logits
    np.testing.assert_allclose(hlo.load(bundle, tune=False)(tokens=tokens)[0], expected, atol=2e-4)


def test_it_gives_the_logits_of_transformers_up_to_the_models_context(saved, bundle):
    assert_same_logits(bundle, saved.reference)
    assert open_program(bundle).function().ranges == {"tokens": [(1, -1), (1, 40)]}
    with pytest.raises(InputError, match="size of 41, outside the program's range of 1 to 40"):
        hlo.load(bundle, tune=False)(np.zeros((1, 41), np.int64))


def test_each_weight_is_stored_once_in_its_own_type(saved, bundle):
    weights = open_program(bundle).function().weights
    assert sum(each.type.nbytes for each in weights) == 2 * saved.reference.num_parameters()
    assert "transformer.h.0.attn.c_attn.weight" in {each.label for each in weights}


def test_it_has_the_tokenizer_and_the_defaults(saved, bundle):
    tokenizer = own_tokenizer(bundle)
    assert tokenizer.encode("the quick fox") == transformers.AutoTokenizer.from_pretrained(saved.folder).encode(
        "the quick fox"
    )
    assert (tokenizer.chat_template, tokenizer.end_ids) == (models.TEMPLATE, {1, 7})
    assert (tokenizer.generation_defaults.temperature, read_manifest(bundle).max_positions) == (0.5, 40)


def test_a_cached_bundle_needs_no_pytorch_and_a_changed_model_names_the_extra(saved, bundle, copy, monkeypatch):
    monkeypatch.setattr(transformers_model, "find_spec", lambda name: None)
    assert cached_bundle(str(saved.folder)) == bundle
    with pytest.raises(InputError, match=r"model_type is 'gpt2'.*\.\[torch\].* in its clone"):
        cached_bundle(str(copy))


@pytest.mark.slow
def test_a_model_of_no_family_is_served_under_its_own_name_with_the_given_template(saved, bundle, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_bytes("\N{BOM}{% for each in messages %}\r\nthe {{ each.content }}{% endfor %}\r\n".encode())
    options = "--chat-template", template, "--dtype", "float32"
    with server_process(saved.folder, *options) as server, server.client() as http:
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == [str(saved.folder)]
        chat = {"messages": [{"role": "user", "content": "fox"}], "max_tokens": 1}
        usage = http.post("/v1/chat/completions", json=chat).json()["usage"]
        body = {"inputs": [5, 6, 7], "parameters": {"max_new_tokens": 1, "details": True}}
        (token,) = http.post("/generate", json=body).json()["details"]["tokens"]
    assert usage["prompt_tokens"] == len(own_tokenizer(bundle).backend.encode("the fox", add_special_tokens=False))
    assert [token["id"]] == saved.greedy([5, 6, 7], 1)


@pytest.mark.parametrize(("text", "reason"), [("\n", "is empty"), ("a\n{% if %}", "line 2")])
def test_a_chat_template_that_is_none_stops_the_start(text, reason, tmp_path):
    (tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(InputError, match=reason):
        hloserve("serve", tmp_path, "--chat-template", tmp_path / "chat.jinja")


def test_the_cache_command_lists_and_clears_bundles(bundle, tmp_path, monkeypatch):
    moved = shutil.copytree(bundle.parent, tmp_path / "tuned" / bundle.parent.name)
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path))
    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    assert json.loads(hloserve("cache", "--json").stdout)["bundles"] == [{"folder": str(moved / "gpt2"), "bytes": size}]
    hloserve("cache", "--clear")
    assert not moved.exists()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, [], "repository is never run"),
        ({"transformers_weights": "adapter_model.bin"}, [], "names a file of weights"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quantised with awq"),
        ({"n_layer": 2}, [], "lacks 12 of the weights"),
        ({"n_head": "many"}, [], "transformers cannot load it"),
        ({}, ["--max-context", 41], "at most 40 positions"),
        ({}, ["--batch", 2], "takes any batch and length"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(copy, tmp_path, changes, options, message):
    change_config(copy, **changes)
    with pytest.raises(InputError, match=message):
        hloserve("export", copy, tmp_path / "out", *options)
    assert list(tmp_path.iterdir()) == [copy]


def test_pickled_weights_are_refused(saved, copy, tmp_path):
    torch.save(saved.reference.state_dict(), copy / "pytorch_model.bin")
    index = copy / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(saved.reference.state_dict(), "pytorch_model.bin")}))
    for _ in range(2):  # With an index that names them, and without one.
        with pytest.raises(InputError, match=r"pickled .*weights are not read"):
            hloserve("export", copy, tmp_path / "out")
        index.unlink(missing_ok=True)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    models.save_tiny(tmp_path / "model", "electra", num_hidden_layers=1, is_decoder=False)
    with pytest.raises(InputError, match="not causal"):
        hloserve("export", tmp_path / "model", tmp_path / "out")


def test_format_version_2_still_opens():
    """The expected values are transformers', for the model that the bundle was exported from."""
    assert largest_error(STORED / "version_2", json.loads((STORED / "version_2.json").read_text())) < 1e-4


@pytest.mark.slow
def test_a_bundle_runs_without_importing_pytorch(bundle):
    code = "import sys, hlo, numpy; hlo.load(sys.argv[1])(numpy.ones((1, 4), int)); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, bundle], text=True) == "False\n"


@pytest.mark.slow
def test_the_command_traces_a_listed_family_on_request_and_runs_none_of_its_code(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    saved = models.save_tiny(tmp_path / "model", num_hidden_layers=1, rope_parameters=rope)
    (saved.folder / "mine.py").write_text("raise SystemExit('it was run')")
    change_config(saved.folder, auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"})
    result = hloserve("export", saved.folder, tmp_path / "out", "--from-pytorch", "--max-context", 100)
    assert "tokens [1, 70]: logits has error" in result.stdout
    assert read_manifest(tmp_path / "out").max_positions == 100
    assert_same_logits(tmp_path / "out", saved.reference)


@pytest.mark.parametrize(
    ("window", "context", "vocabulary", "expected"),
    [(100, 512, 300, 116), (100, 105, 300, 105), (100, 100, 300, None), (8, 512, 300, None), (100, 512, 10**12, None)],
)
def test_a_check_passes_a_window_that_is_within_reach(window, context, vocabulary, expected):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 300}
    model = transformers.MistralForCausalLM(transformers.MistralConfig(sliding_window=window, **sizes))
    assert text_model._length_past_windows(model, Limits(most=context), 70, vocabulary) == expected


@pytest.mark.slow
def test_a_trace_that_loses_a_long_window_is_not_written(tmp_path, monkeypatch):
    saved = models.save_tiny(tmp_path / "model", "mistral", num_hidden_layers=1, sliding_window=100)
    result = hloserve("export", saved.folder, tmp_path / "right", "--from-pytorch")
    assert "tokens [1, 116]: logits has error" in result.stdout

    def export_without_window(module, *arguments, export=text_model.export_module):
        with monkeypatch.context() as patch:
            patch.setattr(module.model.config, "sliding_window", None)
            return export(module, *arguments)

    monkeypatch.setattr(text_model, "export_module", export_without_window)
    with pytest.raises(InputError, match=r"differs from the model.*\[1, 116\]"):
        hloserve("export", saved.folder, tmp_path / "wrong", "--from-pytorch")


@pytest.mark.slow
def test_the_context_ends_where_longrope_would_turn_earlier_tokens_anew(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    settings = {
        "num_hidden_layers": 1,
        "pad_token_id": 0,
        "original_max_position_embeddings": 32,
        "rope_parameters": rope,
    }
    saved = models.save_tiny(tmp_path / "model", "phi3", **settings)
    hloserve("export", saved.folder, tmp_path / "out", "--from-pytorch")
    assert read_manifest(tmp_path / "out").max_positions == 32
    assert_same_logits(tmp_path / "out", saved.reference)


@pytest.mark.slow
def test_the_context_of_roberta_leaves_out_the_positions_that_it_skips(tmp_path):
    settings = {"num_hidden_layers": 1, "is_decoder": True, "pad_token_id": 1, "max_position_embeddings": 34}
    saved = models.save_tiny(tmp_path / "model", "roberta", **settings)
    hloserve("export", saved.folder, tmp_path / "out", "--from-pytorch")
    assert read_manifest(tmp_path / "out").max_positions == 32
    assert_same_logits(tmp_path / "out", saved.reference, np.full((1, 32), 9))


@pytest.mark.slow
def test_weights_in_fp8_are_expanded(tmp_path):
    saved = models.save_tiny(tmp_path / "model", num_hidden_layers=1)
    tensors = load_file(saved.folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 1 / 64)
        saved.reference.get_parameter(name).data = tensors[name].float() / 64
    save_file(tensors, saved.folder / "model.safetensors", {"format": "pt"})
    change_config(saved.folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    hloserve("export", saved.folder, tmp_path / "out")
    assert_same_logits(tmp_path / "out", saved.reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "operation"),
    [
        *((each, "while") for each in ("mamba", "mamba2", "qwen3_next", "qwen3_5_text", "kimi_linear", "nemotron_h")),
        *((each, "sort") for each in ("gpt_oss", "deepseek_v3", "gemma4_text", "granitemoehybrid")),
        ("lfm2", "convolution"),
    ],
)
def test_recurrences_and_experts_become_plain_operations(tmp_path, model_type, operation):
    assert judge(model_type, tmp_path)[0] == "right"
    (function,) = hlo.load(tmp_path / model_type).inspect()["functions"]
    assert operation in function["operations"]
    assert set(function["custom_calls"]) == {"shape_assertion"}


@pytest.mark.slow
def test_a_model_on_the_hub_is_exported_by_its_id():
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        each.from_pretrained(name) for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = own_tokenizer(bundle := cached_bundle(name)).encode("The capital of France is")
    assert prompt == tokenizer.encode("The capital of France is")
    assert largest_error(bundle, [greedy(model, prompt, 4)]) < 1e-3


@pytest.mark.slow
def test_the_text_part_of_a_hybrid_that_also_sees_is_exported_from_bfloat16(tmp_path):
    config = small_config("qwen3_5_moe")
    config.vision_config.depth = 1
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path / "model")
    hloserve("export", tmp_path / "model", tmp_path / "out")
    assert not list((tmp_path / "out/data").glob("*visual*"))
    wide = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert_same_logits(tmp_path / "out", wide)


@pytest.mark.slow
def test_experts_in_mxfp4_are_expanded(tmp_path):
    """The codes stand for the values of E2M1, two to a byte, and each block of 32 has a power of two as its scale."""
    config = small_config("gpt_oss")
    config.intermediate_size = 64
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path / "model")
    tensors, values = load_file(tmp_path / "model/model.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    wide = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes = torch.randint(16, tensors.pop(name).mT.shape)
        wide.get_parameter(name).data = (torch.cat([values, -values])[codes] / 32).mT.contiguous()
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = torch.full(tensors[f"{name}_blocks"].shape[:-1], 127 - 5, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})
    change_config(tmp_path / "model", quantization_config={"quant_method": "mxfp4"})
    hloserve("export", tmp_path / "model", tmp_path / "out")
    assert_same_logits(tmp_path / "out", wide)
