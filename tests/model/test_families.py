"""Every family against transformers, from its checkpoint to its tokens."""

import gc
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.formats.orbax_folder import write_orbax
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import instruction_sets
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.formats import FORMATS
from server import Engine
from tests import models
from tests.commands import hloserve, run_module, server_process
from tests.families import (
    FAMILIES,
    LONG_PROMPT,
    PROMPT,
    ROUTED,
    errors_beside_transformers,
    log_probabilities,
    rewrite_as_transformers_4,
    save_random,
)
from tests.hlo.test_export import logits_by_iree
from tests.server.engine import test_accelerated
from tests.server.engine.test_engine import metric, requests, together

slow = pytest.mark.slow


def quick_for(*kinds):
    """Every family, with all but these in the slow suite."""
    return pytest.mark.parametrize(
        "kind", [pytest.param(each, marks=[slow] * (each not in kinds)) for each in FAMILIES]
    )


def assert_flax_agrees(checkpoint, saved):
    actual = log_probabilities(models.dense_logits(checkpoint, PROMPT))
    np.testing.assert_allclose(actual, log_probabilities(saved.logits(PROMPT)), rtol=0, atol=1e-3)


def assert_same_weights(first, second):
    assert first.spec == second.spec
    for name, stored in first.tensors.items():
        np.testing.assert_array_equal(second.tensors[name].floats(), stored.floats())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_flax_model_and_the_kernels_agree_with_transformers(kind, seed, tmp_path):
    saved = save_random(tmp_path, kind, seed)
    assert_flax_agrees(open_checkpoint(tmp_path), saved)
    with Engine(tmp_path) as engine:
        assert engine.facts.kernels.startswith(instruction_sets()[0])
        assert errors_beside_transformers(engine, saved, LONG_PROMPT).max() < 1e-3


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_config_of_transformers_4_means_the_same(kind, tmp_path):
    save_random(tmp_path, kind, seed=1)
    spec = open_checkpoint(tmp_path).spec
    rewrite_as_transformers_4(tmp_path)
    assert open_checkpoint(tmp_path).spec == spec


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_field_that_is_left_out_has_the_default_of_transformers(kind, tmp_path):
    sizes = {"model_type": kind, "num_hidden_layers": 12, "hidden_size": 256, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"intermediate_size": 8, "vocab_size": 200000}))
    bare = open_checkpoint(tmp_path, needs_weights=False).spec
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert bare == open_checkpoint(tmp_path, needs_weights=False).spec


@pytest.mark.parametrize("kind", ROUTED)
def test_experts_load_from_both_layouts(kind, tmp_path):
    saved = save_random(tmp_path / "released", kind)
    saved.reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    names = [load_file(tmp_path / folder / "model.safetensors").keys() for folder in ("released", "stacked")]
    assert [any(name.endswith("gate_up_proj") for name in each) for each in names] == [False, True]
    assert_same_weights(open_checkpoint(tmp_path / "released"), open_checkpoint(tmp_path / "stacked"))


@pytest.mark.parametrize("is_original", [True, False])
def test_the_text_tower_of_gemma3(tmp_path, is_original):
    text = save_random(tmp_path, "gemma3_text", tie_word_embeddings=True, final_logit_softcapping=None).reference
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=is_original)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_flax_agrees(open_checkpoint(tmp_path), models.Saved(tmp_path, whole))


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mixtral", {"num_experts_per_tok": 9}, "cannot choose 9 of"),
        ("olmo2", {"clip_qkv": 8}, "clip_qkv"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}}, "factors"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 1}}, "llama_4_scaling_beta"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_what_a_family_does_not_implement_is_refused_by_name(kind, change, named, tmp_path):
    config = transformers.AutoConfig.for_model(kind).to_dict() | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=named):
        open_checkpoint(tmp_path, needs_weights=False)


def test_longrope_changes_its_factors_when_a_text_outgrows_the_trained_context(tmp_path):
    """Each token is scored as transformers scores the text up to it. Shorter texts must not share its pages."""
    saved = save_random(tmp_path, "phi3")
    with Engine(tmp_path) as engine:
        for prompt in (PROMPT[:60], PROMPT[:100], PROMPT[:40]):
            text = list(prompt)
            for token in engine.generate(prompt, max_new_tokens=9, ignore_eos=True).tokens:
                assert token.logprob == pytest.approx(log_probabilities(saved.logits(text))[-1, token.id], abs=1e-3)
                text.append(token.id)


@quick_for("qwen3_moe")
def test_tokens_are_the_same_alone_and_in_any_batch(kind, tmp_path):
    save_random(tmp_path, kind)
    settings = requests(8)
    with Engine(tmp_path, quant="q4_0", max_batch=1, max_context=240, speculate=False, threads=1) as engine:
        alone = [engine.generate(**each) for each in settings]
    with Engine(tmp_path, quant="q4_0", max_batch=6) as engine:
        engine.loop.scheduler.pool.__init__(18)
        assert together(engine, settings) == alone  # The log-probabilities too, to the last bit.
        assert metric(engine, "preemptions_total") > 0


@quick_for("olmoe")
def test_two_devices_agree_with_transformers(kind, tmp_path):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 72, "head_dim": 12}
    rope = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}} if kind == "phi3" else {}
    biases = {"attention_bias": True, "mlp_bias": True} if kind == "granite" else {}
    saved = save_random(tmp_path, kind, **heads | rope | biases, intermediate_size=67)
    with Engine(tmp_path, tensor_parallel=2) as engine:
        assert errors_beside_transformers(engine, saved, LONG_PROMPT).max() < 1e-3


@slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_plain_xla_agrees_with_transformers(kind, tmp_path):
    saved = save_random(tmp_path, kind, seed=2)
    with test_accelerated.start(tmp_path, XlaKernels()) as engine:
        assert errors_beside_transformers(engine, saved).max() < 1e-3


@quick_for("granitemoe")
@pytest.mark.parametrize(("format", "tolerance"), [pytest.param("bfloat16", 0.05, marks=slow), ("q8_0", 0.15)])
def test_a_converted_checkpoint_is_served_in_its_format(kind, format, tolerance, tmp_path):
    saved = save_random(tmp_path / "source", kind)
    write_orbax(open_checkpoint(saved.folder), tmp_path / "out", FORMATS[format])
    assert open_checkpoint(tmp_path / "out").spec == open_checkpoint(saved.folder).spec
    with Engine(tmp_path / "out") as engine:
        assert (engine.facts.dtype, engine.facts.kernels.split()[0]) == (format, instruction_sets()[0])
        if re.search("amx|bf16", instruction_sets()[0]):  # Activations are rounded too. PyTorch then errs by 0.08.
            tolerance = 0.15
        # The median, since rounding may tip a router's choice for a token.
        assert np.median(errors_beside_transformers(engine, saved)) < tolerance


@quick_for("qwen3_moe")
def test_an_export_agrees_with_transformers(kind, tmp_path):
    saved = save_random(tmp_path / "source", kind)
    hloserve("export", saved.folder, tmp_path / "out", "--length", 80, "--max-context", 96)
    spec = open_checkpoint(saved.folder).spec
    empty = np.zeros((1, 96, spec.kv_heads, spec.head_dim), np.float32)
    caches = {f"layers.{layer}.{role}": empty for layer in range(len(spec.layers)) for role in ("keys", "values")}
    outputs = run_module(
        tmp_path / "out", folder=tmp_path, tokens=np.int32([PROMPT[:80]]), start=np.int32([0]), **caches
    )
    np.testing.assert_allclose(outputs["output_0"][0], saved.logits(PROMPT[:80]), rtol=0, atol=1e-3)


@slow
def test_an_exported_mixture_runs_in_iree_and_generates_by_itself(tmp_path):
    saved = save_random(tmp_path / "source", "qwen3_moe")
    hloserve("export", saved.folder, out := tmp_path / "out", "--length", 8, "--max-context", 32)
    np.testing.assert_allclose(logits_by_iree(out, PROMPT[:10]), saved.logits(PROMPT[:10]), rtol=0, atol=1e-3)
    body = {"inputs": PROMPT[:4], "parameters": {"max_new_tokens": 3, "details": True}}
    with server_process(out, "--execute-module") as server, server.client() as http:
        tokens = http.post("/generate", json=body).json()["details"]["tokens"]
    assert [token["id"] for token in tokens] == saved.greedy(PROMPT[:4], 3)


def test_the_verifier_does_not_take_another_familys_weights_for_a_llamas(tiny, tmp_path):
    """Granite's tensors have a Llama's names and shapes."""
    hloserve("export", tiny.folder, tmp_path / "out", "--length", 4, "--max-context", 8)
    models.save_tiny(tmp_path / "granite", "granite", attention_multiplier=0.25, residual_multiplier=0.5)
    with pytest.raises(InputError, match="residual_scale is 1 in the module, but"):
        Engine(tmp_path / "out", weights=tmp_path / "granite")


def test_an_expert_that_no_token_chooses_is_never_read(tmp_path):
    save_random(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in tensors:
        if name.endswith("moe.gate.weight"):
            tensors[name] = np.zeros_like(tensors[name])  # On a tie, the first experts are chosen.
        elif ".experts.2." in name or ".experts.3." in name:
            tensors[name] = np.full_like(tensors[name], np.nan)
    save_file(tensors, tmp_path / "model.safetensors")
    assert np.isfinite(models.dense_logits(open_checkpoint(tmp_path), PROMPT)).all()
    with Engine(tmp_path) as engine:
        assert np.isfinite([token.logprob for token in engine.generate(PROMPT, max_new_tokens=5).tokens]).all()


@slow
@pytest.mark.parametrize(
    "name",
    ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"],
)
def test_a_real_model_chats_with_its_own_template(name):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    reference = transformers.AutoTokenizer.from_pretrained(name)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    with Engine(name, max_context=512) as engine:
        text = render_chat(engine.tokenizer, messages, variables={"enable_thinking": False})
        assert engine.encode(text, is_templated=True) == expected
        assert all(engine.tokenizer.encode(each) == reference(each).input_ids for each in models.CORPUS)
        reply = engine.generate(expected, max_new_tokens=40)
    del engine  # Both models at once might not fit.
    gc.collect()
    assert ("Paris" in reply.text, reply.finish_reason) == (True, "eos_token")
    model = models.Saved(None, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    scores = log_probabilities(model.logits(expected + reply.token_ids))[len(expected) - 1 : -1]
    ours = [token.logprob for token in reply.tokens]  # With a float16 cache.
    np.testing.assert_allclose(ours, scores[range(len(ours)), reply.token_ids], rtol=0, atol=0.02)
