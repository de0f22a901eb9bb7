"""A GGUF file's metadata as a `ModelSpec`. Its keys are put in config.json's words, for the model's family to read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.checkpoints.matching import names_in_file
from hloserve.model.errors import InputError
from hloserve.model.families import families
from hloserve.model.families.family import Family, WeightNames
from hloserve.model.spec import MAX_LAYERS, ModelSpec, Rope


def _in_block(**names: str) -> WeightNames:
    return {role: tuple(f"blk.{{layer}}.{name}" for name in options.split()) for role, options in names.items()}


# Unlike Hugging Face's, these are the same in every family.
WEIGHT_NAMES: WeightNames = {
    "embedding": ("token_embd.weight",),
    "final_norm": ("output_norm.weight",),
    "head": ("output.weight",),
    **_in_block(
        attention_norm="attn_norm.weight",
        **{f"w{part}": f"attn_{part}.weight attn_qkv.weight" for part in "qkv"},
        **{f"b{part}": f"attn_{part}.bias attn_qkv.bias" for part in "qkv"},
        q_norm="attn_q_norm.weight",
        k_norm="attn_k_norm.weight",
        wo="attn_output.weight",
        bo="attn_output.bias",
        attention_post_norm="post_attention_norm.weight",
        ffn_norm="ffn_norm.weight",
        w_gate="ffn_gate.weight ffn_up.weight",
        w_up="ffn_up.weight",
        w_down="ffn_down.weight",
        **{f"b_{part}": f"ffn_{part}.bias" for part in ("gate", "up", "down")},
        router="ffn_gate_inp.weight",
        expert_gate="ffn_gate_exps.weight ffn_gate_up_exps.weight ffn_gate.{expert}.weight",
        expert_up="ffn_up_exps.weight ffn_gate_up_exps.weight ffn_up.{expert}.weight",
        expert_down="ffn_down_exps.weight ffn_down.{expert}.weight",
        ffn_post_norm="post_ffw_norm.weight",
    ),
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
# Keys that only some families read. A value of 0 means that the model has no such thing.
_OPTIONS = {
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
}
# Keys that are not read, and the values under which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_scale": (0, 1),
}
_INFORMATIVE = (
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",  # Every family's norms are RMS norms, whose epsilon has another key.
    # llama.cpp reads these for none of the families. Its converter fills the first from either of a config's
    # attn_factor and attention_factor, which mean different things, so the file does not tell the scale.
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_ext_factor",
)


class _Keys:
    """The architecture's own metadata. Each key is taken once, and any that is left over is refused."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.left = {
            key.removeprefix(self.prefix): each for key, each in metadata.items() if key.startswith(self.prefix)
        }

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.left.pop(key, default)
        if not isinstance(value, int | float):
            raise InputError(f"{self.prefix}{key} is {'missing' if value is None else 'not one number'}")
        return value

    def refusal(self, key: str, value: object) -> InputError:
        return InputError(f"{self.prefix}{key} is {value!r:.80}, which is not implemented")


def families_of(architecture: object) -> list[type[Family]]:
    """The families that llama.cpp files under this architecture, the one with the fewest options first."""
    if not (found := [each for each in families().values() if each.gguf_architecture == architecture]):
        known = ", ".join(sorted({each.gguf_architecture for each in families().values()}))
        raise InputError(f"general.architecture is {architecture!r:.80}; the ones that hloserve runs are {known}")
    return sorted(found, key=lambda family: len(family.model_fields))


def read_spec(metadata: Mapping[str, Any], found: dict[str, StoredTensor]) -> tuple[type[Family], ModelSpec]:
    """Takes the tensors that hold RoPE's factors out of `found`."""
    candidates = families_of(metadata.get("general.architecture"))
    keys = _Keys(metadata, candidates[0].gguf_architecture)
    options = {key: value for key in _OPTIONS if key in keys.left and ((value := keys.number(key)) or value is False)}
    unread = {each: [key for key in options if _OPTIONS[key] not in each.model_fields] for each in candidates}
    family = min(candidates, key=lambda each: len(unread[each]))
    for key in unread[family]:
        raise keys.refusal(key, options[key])

    config = _sizes(keys, found) | {"sliding_window": None} | {_OPTIONS[key]: each for key, each in options.items()}
    config |= _windows(keys, config) | _rope(keys, config, found, "partial_rotary_factor" in family.model_fields)
    config |= _rope_layers(keys, config, "no_rope_layers" in family.model_fields)
    rope_scale = keys.number("rope.scaling.attn_factor", 1.0)
    if "use_sliding_window" in family.model_fields:
        config["use_sliding_window"] = bool(config["sliding_window"])
    neutral = _NEUTRAL | {"attention.value_length": (config["head_dim"],)}
    for key, value in keys.left.items():
        if key not in _INFORMATIVE and value not in neutral.get(key, ()):
            raise keys.refusal(key, value)
    return family, _as_stored(family.model_validate(family.gguf_config(config)).spec(), found, rope_scale)


def _has(found: Mapping[str, StoredTensor], name: str) -> bool:
    return any(each in found for each in names_in_file(name, WEIGHT_NAMES))


def _sizes(keys: _Keys, found: Mapping[str, StoredTensor]) -> dict[str, Any]:
    config = {field: keys.number(key) for key, field in _SIZES.items()}
    if not _has(found, "embedding"):
        raise InputError(f"the tensor {WEIGHT_NAMES['embedding'][0]} is missing")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = keys.number("attention.key_length", config["hidden_size"] // max(1, heads))
    if not (heads > 0 and head_dim > 0 and 0 < layers <= MAX_LAYERS):
        raise InputError(f"a model cannot have {layers} layers of {heads} heads of size {head_dim}")
    return config | {
        "num_key_value_heads": keys.number("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "vocab_size": found[WEIGHT_NAMES["embedding"][0]].shape[0],
        "tie_word_embeddings": not _has(found, "head"),
        "mlp_only_layers": [index for index in range(layers) if not _has(found, f"layers.{index}.router")],
    }


def _windows(keys: _Keys, config: Mapping[str, Any]) -> dict[str, Any]:
    """The pattern says of each layer whether it slides, or is a period whose last layer does not."""
    pattern = keys.left.pop("attention.sliding_window_pattern", None)
    if pattern is None or not config["sliding_window"]:
        return {}
    if isinstance(pattern, int):
        pattern = [not pattern or (index + 1) % pattern for index in range(config["num_hidden_layers"])]
    return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}


def _rope_layers(keys: _Keys, config: Mapping[str, Any], may_lack_rope: bool) -> dict[str, Any]:
    """The pattern says of each layer, or once of all, whether it has RoPE."""
    if (pattern := keys.left.pop("attention.rope_pattern", None)) is None:
        return {}
    has_rope = pattern if isinstance(pattern, list) else [pattern] * config["num_hidden_layers"]
    if len(has_rope) != config["num_hidden_layers"] or not (may_lack_rope or all(has_rope)):
        raise keys.refusal("attention.rope_pattern", pattern)
    return {"no_rope_layers": has_rope} if may_lack_rope else {}


def _rope(
    keys: _Keys, config: Mapping[str, Any], found: dict[str, StoredTensor], is_partial_allowed: bool
) -> dict[str, Any]:
    kind = keys.left.pop("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)) or 1.0
    trained = keys.number("rope.scaling.original_context_length", 0) or config["max_position_embeddings"]
    short, long = (found.pop(f"rope_factors_{name}.weight", None) for name in ("short", "long"))
    scaling: dict[str, Any] = {}
    if short and long:
        scaling = {"short_factor": short.floats().tolist(), "long_factor": long.floats().tolist()}
        scaling |= {"rope_type": "longrope", "attention_factor": 1.0}  # The file's attn_factor is all its scale.
    elif kind == "yarn":
        scaling = {field: keys.number(f"rope.scaling.yarn_{field}", 0) or None for field in ("beta_fast", "beta_slow")}
        scaling |= {"rope_type": "yarn", "factor": factor, "truncate": keys.number("rope.scaling.yarn_truncate", True)}
    elif kind not in ("none", "linear") or short or long:
        raise keys.refusal("rope.scaling.type", kind)
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    dims = keys.number("rope.dimension_count", config["head_dim"])
    if dims != config["head_dim"] and not is_partial_allowed:
        raise keys.refusal("rope.dimension_count", dims)
    return {
        "rope_scaling": scaling or None,
        "original_max_position_embeddings": trained,
        # Half an element more, because the count is got back from this by rounding down.
        "partial_rotary_factor": 1 if dims == config["head_dim"] else (dims + 0.5) / config["head_dim"],
        "rope_finetuned": keys.left.pop("rope.scaling.finetuned", None),
    }


def _as_stored(spec: ModelSpec, found: dict[str, StoredTensor], rope_scale: float) -> ModelSpec:
    """The spec with what no config says: the biases that are there, and factors that apply on top of any RoPE.

    Llama 3's scaling is stored as such factors. The converter has added any offset to the norms.
    """
    biases = {"qkv_bias": "bq", "output_bias": "bo", "ffn_bias": "b_up"}
    spec = spec.with_layers(**{field: _has(found, f"layers.0.{role}") for field, role in biases.items()})
    stored = found.pop("rope_freqs.weight", None)

    def adjusted(rope: Rope) -> Rope:
        if stored:
            rope = replace(rope, stretch=tuple((stored.floats() * np.array(rope.stretch or 1.0, ndmin=1)).tolist()))
        return replace(rope, scale=rope.scale * rope_scale)

    ropes: dict[Rope | None, Rope] = {rope: adjusted(rope) for rope in spec.ropes}
    spec = replace(spec, layers=tuple(replace(layer, rope=ropes.get(layer.rope)) for layer in spec.layers))
    return replace(spec, norm_offset=0.0)
