"""The configs that transformers' models of other families than a plain Llama were exported with, by dump."""

SIZES = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 3, "vocab_size": 90, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}

GEMMA2 = {"sliding_window": 4, "query_pre_attn_scalar": 12}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 6.0,
}
CONFIGS = {
    "hf_all_biases": ("llama", {"attention_bias": True}),
    "hf_yarn": ("llama", {"rope_scaling": YARN}),
    "hf_mistral_window": ("mistral", {"sliding_window": 4}),
    "hf_mistral_wide_window": ("mistral", {"sliding_window": 16}),
    "hf_qwen3": ("qwen3", {}),
    "hf_phi3_partial": ("phi3", {"partial_rotary_factor": 0.75}),
    "hf_olmo2": ("olmo2", {}),
    "hf_smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "hf_gemma": ("gemma", {}),
    "hf_gemma2": ("gemma2", GEMMA2),
    "hf_gemma3": (
        "gemma3_text",
        GEMMA2 | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "hf_granite": ("granite", GRANITE),
}
