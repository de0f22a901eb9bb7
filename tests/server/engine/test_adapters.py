"""LoRA adapters, against PEFT."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from openai import OpenAI

from checkpoints.sources import open_adapter, open_checkpoint
from model.errors import InputError
from model.kernels.cpu import CpuKernels, instruction_sets
from model.kernels.xla import XlaKernels
from server import Engine
from tests import models
from tests.commands import hloserve, server_process

PROMPT = list(range(5, 45))  # Two whole pages, which the prefix cache must not share between adapters.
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
    assert len({round(each.tokens[0].logprob, 2) for each in completions}) == len(references)
    for completion, reference in zip(completions, references.values(), strict=True):
        assert completion.token_ids == reference.greedy(PROMPT, 6)
        logits = torch.tensor(reference.logits(PROMPT + completion.token_ids[:-1])[-6:])
        expected = logits.log_softmax(-1).max(-1).values
        np.testing.assert_allclose([token.logprob for token in completion.tokens], expected, atol=1e-3)


@pytest.mark.parametrize("kernels", [*instruction_sets(), "xla"])
def test_adapters_and_the_base_share_a_batch(tiny, adapters, kernels, monkeypatch):
    chosen = XlaKernels() if kernels == "xla" else CpuKernels(kernels, 2)
    monkeypatch.setattr("server.engine.startup.choose_kernels", lambda *_: chosen)
    with Engine(tiny.folder, lora=sources(adapters), max_batch=4) as engine:
        assert engine.facts.kernels == chosen.name
        for _ in range(2):  # The second time from the prefix cache.
            assert_gives_what_peft_does(engine, tiny, adapters)
        with pytest.raises(InputError, match="no adapter named 'other'; there is all, patterns, tables"):
            engine.generate(PROMPT, adapter="other")


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.5}, {"tensor_parallel": 2}),
        ("gemma2", {"head_dim": 24, "intermediate_size": 70}, {}),
    ],
)
def test_fused_matrices_tied_tables_and_several_devices(tmp_path, kind, settings, options):
    base = models.save_tiny(tmp_path / "base", kind, **settings)
    adapters = save_all(base, tmp_path)
    with Engine(base.folder, lora=sources(adapters), max_batch=4, **options) as engine:
        assert_gives_what_peft_does(engine, base, adapters)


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
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 8}))
    with pytest.raises(InputError, match="of rank 8"):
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
        texts = [
            client.completions.create(model=x, prompt=prompt, max_tokens=4, temperature=0) for x in ("mine", "other")
        ]
        assert [each.choices[0].text == reply["generated_text"] for each in texts] == [True, False]
