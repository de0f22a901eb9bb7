"""Models of transformers with random weights, for speed alone: as checkpoints, and two of no family as GGUF too."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

_SHARED = {"vocab_size": 49152, "max_position_embeddings": 4096, "tie_word_embeddings": True, "dtype": "bfloat16"}
# The layers of Granite 4.0 H 1B, but 30 and not 40, and the shape of Granite 3.1 1B-A400M.
CONFIGS = {
    "hybrid": transformers.GraniteMoeHybridConfig(
        layer_types=["full_attention" if index % 10 == 5 else "linear_attention" for index in range(30)],
        num_hidden_layers=30,
        hidden_size=1536,
        num_attention_heads=12,
        num_key_value_heads=4,
        num_local_experts=0,
        shared_intermediate_size=4096,
        mamba_n_heads=48,
        mamba_d_state=128,
        position_embedding_type="nope",
        **_SHARED,
    ),
    "mixture": transformers.GraniteMoeSharedConfig(
        num_hidden_layers=24,
        hidden_size=1024,
        intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=1 / 64,
        **_SHARED,
    ),
}
# llama.cpp's name for each of a layer's weights. Two names share the rows of a fused one.
_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    **{f"self_attn.{own}_proj.weight": f"attn_{own}.weight" for own in "qkv"},
    "self_attn.o_proj.weight": "attn_output.weight",
    "shared_mlp.input_linear.weight": "ffn_gate.weight ffn_up.weight",
    "shared_mlp.output_linear.weight": "ffn_down.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    **{f"mamba.{own}_proj.weight": f"ssm_{own}.weight" for own in ("in", "out")},
    **{f"mamba.{own}": f"ssm_{own}" for own in ("conv1d.weight", "conv1d.bias", "norm.weight")},
    **{"mamba.dt_bias": "ssm_dt.bias", "mamba.A_log": "ssm_a", "mamba.D": "ssm_d"},
}
_LAYOUTS = {
    "ssm_conv1d.weight": np.squeeze,
    "ssm_norm.weight": np.atleast_2d,
    "ssm_a": lambda x: -np.exp(x)[:, None],
    "ssm_d": lambda x: x[:, None],
}


def write_checkpoint(folder: Path, config: transformers.PreTrainedConfig) -> int:
    """Writes a shard for each tensor, so that this process never holds the model. Returns their bytes."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    noise = (0.02 * torch.randn(2 * max(each.numel() for each in shapes.values()))).bfloat16()
    for name, shape in shapes.items():
        values = noise[torch.randint(len(noise) // 2, ()) :][: shape.numel()].view(shape)
        save_file({name: values if len(shape) > 1 else 1 + values}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 2 * sum(each.numel() for each in shapes.values())


def q8_0_writer(path: Path, folder: Path, config: transformers.PreTrainedConfig) -> gguf.GGUFWriter:
    """Has the checkpoint of one of `CONFIGS`, but no tokenizer yet. q and k are not reordered for RoPE."""
    is_hybrid = not config.num_local_experts
    writer = gguf.GGUFWriter(path, "granitehybrid" if is_hybrid else "granitemoe")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    if is_hybrid:
        writer.add_feed_forward_length(config.shared_intermediate_size)
        writer.add_head_count_kv([config.num_key_value_heads * (x == "full_attention") for x in config.layer_types])
        writer.add_rope_scaling_finetuned(False)
        writer.add_ssm_conv_kernel(config.mamba_d_conv)
        writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
        writer.add_ssm_state_size(config.mamba_d_state)
        writer.add_ssm_time_step_rank(config.mamba_n_heads)
        writer.add_ssm_group_count(config.mamba_n_groups)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    for name, array in _tensors(folder):
        if array.ndim == 1 or name.endswith((*_LAYOUTS, "ffn_gate_inp.weight")):
            writer.add_tensor(name, array)
        else:
            type = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(array, type), raw_dtype=type)
    return writer


def _tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for file in sorted(folder.glob("*.safetensors")):
        ((name, tensor),) = load_file(file).items()
        array = tensor.float().numpy()
        if not name.startswith("model.layers."):
            yield "token_embd.weight" if array.ndim == 2 else "output_norm.weight", array
            continue
        layer, own = name.removeprefix("model.layers.").split(".", 1)
        names = _NAMES[own].split()
        for each, part in zip(names, np.split(array, 2, -2) if len(names) == 2 else [array], strict=True):
            yield f"blk.{layer}.{each}", np.ascontiguousarray(_LAYOUTS.get(each, np.asarray)(part))
