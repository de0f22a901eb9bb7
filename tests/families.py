"""Small models of every family, with sizes and options drawn at random, as transformers builds and saves them."""

import json
import random

import numpy as np
import torch

from hloserve.model.families import families
from tests import models

FAMILIES = [name for name, family in families().items() if name == family.model_type]
ROUTED = ["granitemoe", "mixtral", "olmoe", "qwen3_moe"]
LONG_PROMPT = random.Random(0).choices(range(2, 300), k=350)  # More than the longest step takes.
PROMPT = LONG_PROMPT[:170]


def _rope(rng, kind=None):
    trained = {"original_max_position_embeddings": rng.choice([48, 64])}
    scalings = {
        "default": {},
        "linear": {"factor": 3.0},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **trained},
        "yarn": {"factor": 4.0, **trained}
        | rng.choice(
            [
                {},
                {"beta_fast": 8.0, "beta_slow": 0.5, "truncate": False},
                {"attention_factor": 0.9},
                {"mscale": 1.5, "mscale_all_dim": 0.7},
            ]
        ),
    }
    kind = kind or rng.choice(list(scalings))
    return {"rope_type": kind, "rope_theta": rng.choice([500.0, 1e4, 1e6]), **scalings[kind]}


def draw_settings(kind, seed):
    """Windows are shorter than `PROMPT`, and hidden sizes are no multiple of any kernel's blocks."""
    rng = random.Random(f"{kind} {seed}")
    layers, kv_heads, sharing = rng.choice([2, 3, 4]), rng.choice([1, 2, 3]), rng.choice([1, 2, 3])
    head_dim, window, flip = rng.choice([8, 12, 20]), rng.randrange(3, 50), lambda: rng.random() < 0.5
    types = ["sliding_attention", "full_attention", *rng.choices(["sliding_attention", "full_attention"], k=layers - 2)]
    bias, experts = {"attention_bias": flip()}, rng.choice([3, 5, 8])
    chosen = {"num_experts_per_tok": rng.randrange(1, min(experts, 4) + 1)}
    qwen_window = {"use_sliding_window": True, "sliding_window": window}
    gemma2 = {"sliding_window": window, "query_pre_attn_scalar": rng.choice([7, 24]), "final_logit_softcapping": 4.0}
    gemma2 |= bias | rng.choice([{}, {"layer_types": types[::-1]}])
    granite = bias | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
    granite |= {"attention_multiplier": 0.15}
    pairs = head_dim // rng.choice([2, 4])
    factors = {name: [rng.uniform(1, 5) for _ in range(pairs)] for name in ("short_factor", "long_factor")}
    own = {
        "llama": bias | {"mlp_bias": flip()},
        "mistral": {"sliding_window": window},
        "mixtral": chosen | {"num_local_experts": experts, "sliding_window": rng.choice([None, window])},
        "qwen2": qwen_window | rng.choice([{"max_window_layers": 1}, {"layer_types": types}]),
        "qwen3": bias | rng.choice([{}, qwen_window | {"max_window_layers": 1}]),
        "qwen3_moe": bias
        | chosen
        | {"num_experts": experts, "moe_intermediate_size": 40, "norm_topk_prob": flip()}
        | rng.choice([{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
        | rng.choice([{}, qwen_window]),
        "phi3": {
            "hidden_size": kv_heads * sharing * head_dim,
            "sliding_window": rng.choice([None, window]),
            "original_max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 2 * pairs / head_dim, **factors},
        },
        "olmo2": bias,
        "olmoe": bias
        | chosen
        | {"num_experts": experts, "norm_topk_prob": flip(), "clip_qkv": rng.choice([None, 1.5])}
        | {"hidden_size": kv_heads * sharing * head_dim},
        "smollm3": bias | {"mlp_bias": flip(), "no_rope_layer_interval": 2} | rng.choice([{}, qwen_window]),
        "gemma": bias,
        "gemma2": gemma2 | {"attn_logit_softcapping": 2.0},
        "gemma3_text": {"sliding_window_pattern": 2, **gemma2}
        | {"rope_parameters": {"full_attention": _rope(rng, "linear"), "sliding_attention": _rope(rng, "default")}},
        "granite": granite | {"mlp_bias": flip()},
        "granitemoe": granite | chosen | {"num_local_experts": experts},
    }
    return {
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * sharing,
        "head_dim": head_dim,
        "hidden_size": rng.choice([36, 72]),
        "intermediate_size": rng.randrange(30, 100),
        "rms_norm_eps": rng.choice([1e-6, 1e-2]),
        "tie_word_embeddings": flip(),
        "rope_parameters": _rope(rng),
        "pad_token_id": None,
    } | own[kind]


def save_random(folder, kind, seed=0, **settings):
    return models.save_tiny(folder, kind, **draw_settings(kind, seed) | settings)


def rewrite_as_transformers_4(folder):
    """The same model's config.json, in the keys of the earlier version."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if local := rope.get("sliding_attention"):
        rope, config["rope_local_base_freq"] = rope["full_attention"], local["rope_theta"]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config["rope_scaling"] = None if (kind := rope.pop("rope_type")) == "default" else {"type": kind, **rope}
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))


def log_probabilities(logits):
    return torch.tensor(np.asarray(logits)).log_softmax(-1).numpy()


def errors_beside_transformers(engine, saved, prompt=PROMPT):
    """In the log-probabilities of 20 sampled tokens."""
    tokens = engine.generate(prompt, max_new_tokens=20, temperature=1, seed=1, ignore_eos=True).tokens
    ids = [token.id for token in tokens]
    expected = log_probabilities(saved.logits(prompt + ids))[len(prompt) - 1 : -1][range(20), ids]
    return np.abs([token.logprob for token in tokens] - expected)
