"""LoRA adapters, against PEFT."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import peft
import pytest
import torch
import transformers
from openai import NotFoundError, OpenAI
from safetensors.numpy import load_file, save_file

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.checkpoints.formats.orbax_folder import write_orbax
from hloserve.checkpoints.formats.peft_copies import difference
from hloserve.checkpoints.matching import name_in_file
from hloserve.checkpoints.sources import open_adapter, open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.families.family import Family
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.formats import FORMATS, Tensor
from server import Engine
from tests import models
from tests.commands import hloserve, server_process

PROMPT = list(range(5, 45))  # Two whole pages, which the prefix cache must not share between adapters.
PHI3 = {"pad_token_id": 0, "partial_rotary_factor": 0.5}
CONFIGS = {
    "all": {"r": 9, "lora_alpha": 12, "target_modules": "all-linear"},
    "patterns": {
        "r": 4,
        "use_rslora": True,
        "target_modules": r".*\.(q|v|qkv|down)_proj",
        "rank_pattern": {"down_proj": 17},
        "alpha_pattern": {r"layers\.1\.self_attn\.\w+": 3},
    },
    "tables": {"r": 2, "lora_alpha": 2, "target_modules": ["embed_tokens", "lm_head"]},
}


def save_adapter(base, folder, **config):
    model = peft.get_peft_model(copy.deepcopy(base.reference), peft.LoraConfig(**config))
    with torch.no_grad():  # PEFT starts one factor at zero.
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.7 * weight.shape[-1] ** -0.5 if "embedding" not in name else 0.2)
    model.save_pretrained(folder)
    return models.Saved(folder, model.eval())


def save_all(base, folder):
    return {name: save_adapter(base, folder / name, **config) for name, config in CONFIGS.items()}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return save_all(tiny, tmp_path_factory.mktemp("adapters"))


def sources(adapters):
    return {name: saved.folder for name, saved in adapters.items()}


def generate_together(engine, names):
    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(lambda x: engine.generate(PROMPT, max_new_tokens=6, ignore_eos=True, adapter=x), names))


def assert_gives_what_peft_does(engine, base, adapters):
    references = {None: base} | adapters
    completions = generate_together(engine, list(references))
    assert len({tuple(round(x.logprob, 2) for x in each.tokens) for each in completions}) == len(references)
    for completion, reference in zip(completions, references.values(), strict=True):
        assert completion.token_ids == reference.greedy(PROMPT, 6)
        logits = torch.tensor(reference.logits(PROMPT + completion.token_ids[:-1])[-6:])
        expected = logits.log_softmax(-1).max(-1).values
        np.testing.assert_allclose([token.logprob for token in completion.tokens], expected, atol=1e-3)


@pytest.mark.parametrize("kernels", [*instruction_sets(), "xla"])
def test_adapters_and_the_base_share_a_batch(tiny, adapters, kernels, monkeypatch):
    chosen = XlaKernels() if kernels == "xla" else CpuKernels(kernels, 2)
    monkeypatch.setattr("server.engine.startup.start.choose_kernels", lambda *_: chosen)
    with Engine(tiny.folder, lora=sources(adapters), max_batch=4) as engine:
        assert engine.facts.kernels == chosen.name
        for _ in range(2):  # The second time from the prefix cache.
            assert_gives_what_peft_does(engine, tiny, adapters)
        with pytest.raises(InputError, match="no adapter named 'other'; there is all, patterns, tables"):
            engine.generate(PROMPT, adapter="other")


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("phi3", PHI3, {"tensor_parallel": 2}),
        ("gemma2", {"head_dim": 24, "intermediate_size": 70}, {}),
    ],
)
def test_fused_matrices_tied_tables_and_several_devices(tmp_path, kind, settings, options):
    base = models.save_tiny(tmp_path / "base", kind, **settings)
    adapters = save_all(base, tmp_path)
    with Engine(base.folder, lora=sources(adapters), max_batch=4, **options) as engine:
        assert_gives_what_peft_does(engine, base, adapters)


def edited(base, adapter, folder, rows=None, **settings):
    """A copy of the adapter with other settings, and with these rows of these weights drawn anew, as PEFT loads it."""
    shutil.copytree(adapter.folder, folder)
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    tensors, rng = load_file(file), np.random.default_rng(0)
    for name, index in (rows or {}).items():
        weight = base.reference.get_parameter(name.replace(".base_layer", "")).detach().numpy().copy()
        weight[index] = rng.normal(0, 0.2, weight[index].shape)
        tensors[f"base_model.model.{name}"] = weight
    save_file(tensors, file)
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, attn_implementation="eager")
    return models.Saved(folder, peft.PeftModel.from_pretrained(model, folder).eval())


EMBEDDING, HEAD, FEW, ALL = "model.embed_tokens", "lm_head", [0, 7, 44, 299], slice(None)


@pytest.mark.parametrize(
    ("kind", "settings", "options", "attention"),
    [
        pytest.param("phi3", PHI3, {"tensor_parallel": 2}, "qkv_proj", marks=pytest.mark.slow),
        ("gemma2", {"head_dim": 24}, {}, "q_proj"),  # Its table is tied and scaled.
    ],
)
def test_saved_copies_of_the_bases_matrices_replace_them(tmp_path, kind, settings, options, attention):
    base = models.save_tiny(tmp_path / "base", kind, **settings)
    saved = save_all(base, tmp_path)
    cases = {
        "new tokens": ("tables", {f"{EMBEDDING}.base_layer.weight": FEW, f"{HEAD}.base_layer.weight": FEW}),
        "trained head": ("tables", {f"{HEAD}.base_layer.weight": ALL}),
        "no target": ("all", {f"{EMBEDDING}.weight": ALL}),
        "in a layer": ("patterns", {f"model.layers.1.self_attn.{attention}.base_layer.weight": slice(3, None, 7)}),
    }
    adapters = {name: edited(base, saved[source], tmp_path / name, rows) for name, (source, rows) in cases.items()}
    with Engine(base.folder, lora=sources(adapters), max_batch=4, **options) as engine:
        assert_gives_what_peft_does(engine, base, adapters)


@pytest.mark.parametrize("format", ["float32", "bfloat16", "float16", "q8_0", "q4_0"])
def test_a_copy_costs_a_rank_for_each_row_that_is_not_the_bases_in_its_format(tmp_path, format):
    base = models.save_tiny(tmp_path / "base", hidden_size=256)
    frozen = save_adapter(base, tmp_path / "frozen", **CONFIGS["tables"])
    assert f"base_model.model.{HEAD}.base_layer.weight" in load_file(frozen.folder / "adapter_model.safetensors")
    trained = edited(base, frozen, tmp_path / "trained", {f"{HEAD}.base_layer.weight": FEW})
    write_orbax(open_checkpoint(base.folder), tmp_path / "converted", FORMATS[format])
    for adapter, ranks in ((frozen, [2, 2]), (trained, [2, 2 + len(FEW)])):
        factors = open_adapter("mine", adapter.folder, open_checkpoint(tmp_path / "converted")).factors
        assert [len(factors[name].down) for name in ("embedding", "head")] == ranks


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k"])
def test_a_change_within_the_error_of_a_quantised_base_is_applied(format):
    rng, kind = np.random.default_rng(0), FORMATS[format].ggml_type
    original = rng.standard_normal((40, 1024), np.float32)
    if format.endswith("_k"):  # The gguf package only reads these. Bytes below 64 make finite scales.
        blocks = rng.integers(1, 64, gguf.quant_shape_to_byte_shape(original.shape, kind), np.uint8)
        original = gguf.dequantize(blocks, kind) * np.float32(1.0001)
    else:
        blocks = gguf.quantize(original, kind)
    base = StoredTensor("head", FORMATS[format], original.shape, lambda: Tensor(FORMATS[format], blocks))
    assert difference(original, base) is None

    trained, stored = original.copy(), gguf.dequantize(blocks, kind)
    size = 2.0 ** -FORMATS[format].bits * (1 if format.endswith("_k") else 0.25)
    trained[[3, 7]] += size * original[[3, 7]].std() * rng.standard_normal((2, 1024), np.float32)
    down, up = difference(trained, base)
    assert len(down) == 2
    np.testing.assert_allclose((stored + up @ down)[[3, 7]], trained[[3, 7]], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("copy_type", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("format", ["float32", "bfloat16", "float16", "q8_0", "q4_0"])
def test_two_roundings_of_one_frozen_table_do_not_differ(format, copy_type):
    original = 0.02 * np.random.default_rng(0).standard_normal((500, 256), np.float32)
    stored = Tensor.of_floats(original).convert(FORMATS[format])
    base = StoredTensor("head", stored.format, original.shape, lambda: stored)
    assert difference(original.astype(copy_type), base) is None


def test_the_least_change_to_a_copy_in_the_bases_own_type_is_applied(tiny, adapters, tmp_path):
    write_orbax(open_checkpoint(tiny.folder), tmp_path / "base", FORMATS["bfloat16"])
    file = shutil.copytree(adapters["tables"].folder, tmp_path / "copy") / "adapter_model.safetensors"
    tensors, key = load_file(file), f"base_model.model.{HEAD}.base_layer.weight"
    frozen = tensors[key].astype(ml_dtypes.bfloat16)
    (trained := frozen.copy()).view(np.uint16)[7, 3] += 1
    save_file(tensors | {key: trained}, file)
    down, up = open_adapter("mine", file, open_checkpoint(tmp_path / "base")).factors["head"]
    rank = CONFIGS["tables"]["r"]
    np.testing.assert_array_equal(up[:, rank:] @ down[rank:], trained.astype(np.float32) - frozen.astype(np.float32))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{HEAD}.base_layer.weight", np.zeros((301, 64)), r"has shape \[301, 64\], but this model's is \[300, 64\]"),
        (f"{HEAD}.base_layer.weight", np.full((300, 64), np.nan), "is not finite"),
        ("model.norm.weight", np.ones(64), "no such matrix"),
    ],
)
def test_a_saved_tensor_that_cannot_be_applied_is_refused_by_name(tiny, adapters, tmp_path, name, tensor, message):
    file = shutil.copytree(adapters["tables"].folder, tmp_path / "copy") / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": tensor.astype(np.float32)}, file)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        open_adapter("mine", file, open_checkpoint(tiny.folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "mlp.down_proj", "p_proj"]},
        {"target_modules": r".*\.0\.mlp\.(up|gate)_proj|v_proj"},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"target_modules": ["v_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": 0},
        {"target_modules": ["k_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    ],
)
@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_only_the_modules_that_the_config_targets_are_adapted(tiny, adapters, tmp_path, caplog, settings):
    narrowed = edited(tiny, adapters["all"], tmp_path / "narrowed", **settings)
    factors = open_adapter("mine", narrowed.folder, open_checkpoint(tiny.folder)).factors
    loaded = {f"{name}.weight" for name in narrowed.reference.targeted_module_names}
    assert {name_in_file(name, Family.weight_names) for name in factors} == loaded
    assert "do not fit the target_modules" in caplog.text


def test_on_a_quantised_base_a_request_is_the_same_in_any_batch(tiny, adapters):
    with Engine(tiny.folder, lora=sources(adapters), quant="q8_0", max_batch=4) as engine:
        together = generate_together(engine, names := [None, *adapters])
        assert together == [generate_together(engine, [name])[0] for name in names]
    for completion, reference in zip(together[1:], adapters.values(), strict=True):
        first = completion.tokens[0]
        expected = torch.tensor(reference.logits(PROMPT)[-1]).log_softmax(-1)[first.id]
        assert first.logprob == pytest.approx(float(expected), abs=0.2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora.*DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, None),
        ({"init_lora_weights": "olora"}, "olora.*changes the base"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, config, message):
    base = models.save_tiny(tmp_path / "base", attention_bias=True)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], **config)
    with pytest.raises(InputError, match=f"the adapter mine: .*{message or 'bias is no LoRA factor'}"):
        open_adapter("mine", adapter.folder, open_checkpoint(base.folder))


def test_an_adapter_that_does_not_fit_is_refused(tiny, adapters, tmp_path):
    for settings, message in (({"hidden_size": 32}, "this model's is"), ({"num_hidden_layers": 1}, "no such matrix")):
        other = models.save_tiny(tmp_path / next(iter(settings)), **settings)
        with pytest.raises(InputError, match=message):
            open_adapter("all", adapters["all"].folder, open_checkpoint(other.folder))
    config = shutil.copytree(adapters["all"].folder, tmp_path / "copy") / "adapter_config.json"
    saved = json.loads(config.read_text())
    for settings, message in (({"r": 8}, "of rank 8"), ({"kasa_config": {}}, "kasa_config")):
        config.write_text(json.dumps(saved | settings))
        with pytest.raises(InputError, match=message):
            open_adapter("all", config.parent, open_checkpoint(tiny.folder))
    for options, message in ((["all"], "NAME=SOURCE"), (["a=x", "a=y"], "twice")):
        with pytest.raises(InputError, match=message):
            hloserve("serve", tiny.folder, *(f"--lora={each}" for each in options))


def test_a_request_picks_an_adapter_by_its_model(tiny, adapters):
    with server_process(tiny.folder, "--lora", f"mine={adapters['all'].folder}") as server, server.client() as http:
        client = OpenAI(base_url=str(http.base_url.join("/v1")), api_key="unused")
        assert [each.id for each in client.models.list()] == [str(tiny.folder), "mine"]
        body = {"inputs": "The quick", "parameters": {"max_new_tokens": 4, "details": True, "adapter_id": "mine"}}
        reply = http.post("/generate", json=body).json()
        prompt = models.train_tokenizer().encode("The quick")
        assert [token["id"] for token in reply["details"]["tokens"]] == adapters["all"].greedy(prompt, 4)
        names = "mine", str(tiny.folder)
        texts = [client.completions.create(model=x, prompt=prompt, max_tokens=4, temperature=0) for x in names]
        assert [each.choices[0].text == reply["generated_text"] for each in texts] == [True, False]
        with pytest.raises(NotFoundError, match="mine"):
            client.completions.create(model="other", prompt=prompt)
