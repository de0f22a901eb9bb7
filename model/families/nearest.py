"""Finds the family of a model that is known only by what it computes, and says where two models differ."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import ValidationError

from hloserve.model.errors import InputError
from hloserve.model.families import families
from hloserve.model.families.family import Family
from hloserve.model.families.llama import Llama
from hloserve.model.rope import frequencies
from hloserve.model.spec import LayerSpec, ModelSpec, Rope

Item = TypeVar("Item", bound=Hashable)


def majority(items: Iterable[Item]) -> Item:
    return Counter(items).most_common(1)[0][0]


class Difference(NamedTuple):
    layer: int | None
    field: str  # Of ModelSpec or LayerSpec.
    first: Any
    second: Any


def differences(first: ModelSpec, second: ModelSpec, tolerance: float = 1e-4, length: int = 0) -> list[Difference]:
    """The ways in which two models differ for a text of `length` tokens, beyond a relative tolerance."""

    def is_same(one: Any, other: Any) -> bool:
        if isinstance(one, Rope) and isinstance(other, Rope) and one.dims == other.dims:
            are_close = np.allclose(frequencies(one, length), frequencies(other, length), tolerance, 0)
            return are_close and is_same(float(one.scale), float(other.scale))
        are_numbers = None not in (one, other) and float in (type(one), type(other))
        return math.isclose(one, other, rel_tol=tolerance) if are_numbers else one == other

    counts = [Difference(None, "layers", len(first.layers), len(second.layers))]
    pairs: list[tuple[int | None, Any, Any]] = [(None, first, second)]
    pairs += [(index, *each) for index, each in enumerate(zip(first.layers, second.layers, strict=False))]
    compared = counts + [
        Difference(layer, field.name, getattr(one, field.name), getattr(other, field.name))
        for layer, one, other in pairs
        for field in fields(one)
        if field.name not in ("layers", "max_positions")
    ]
    return [each for each in compared if not is_same(each.first, each.second)]


def nearest_family(model: ModelSpec) -> type[Family]:
    """The family that is nearest to a model. A tie goes to Llama, or else to the one with the fewest options."""
    ranks = {}
    for family in dict.fromkeys(families().values()):
        try:
            unlike = differences(model, nearest_spec(family, model), 0.01)
        except (InputError, ValidationError):
            continue
        ranks[family] = len({each.field for each in unlike}), len(unlike), family is not Llama, len(family.model_fields)
    return min(ranks, key=ranks.__getitem__, default=Llama)


def nearest_spec(family: type[Family], model: ModelSpec) -> ModelSpec:
    """The member of a family that is most like `model`. What its layers must share is taken from most of them."""
    config = {key: value for key, value in _config(family, model).items() if key in family.model_fields}
    try:
        spec = family.model_validate(config).spec()
    except ValidationError as error:  # The family has such a key only to refuse it.
        refused = {each["loc"][0] for each in error.errors()}
        spec = family.model_validate({key: config[key] for key in config.keys() - refused}).spec()
    layers = [
        replace(layer, rope=layer.rope and _rope(family, model, own, layer.rope))
        for layer, own in zip(spec.layers, model.layers, strict=True)
    ]
    return replace(spec, layers=tuple(layers))


def _config(family: type[Family], model: ModelSpec) -> dict[str, Any]:
    """The model under the keys of all families' configs."""
    layers = model.layers

    def usual(field: str, among: Iterable[LayerSpec] = layers) -> Any:
        return majority([getattr(layer, field) for layer in among] or [None])

    routed = [layer for layer in layers if layer.routing]
    may_alternate = family.slides is not Family.slides
    window = usual("window", (layer for layer in layers if layer.window or not may_alternate))
    types = ["sliding_attention" if layer.window else "full_attention" for layer in layers]
    config = {
        "num_hidden_layers": len(layers),
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "intermediate_size": usual("ffn_size", [layer for layer in layers if not layer.routing] or routed),
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tied_embeddings,
        "attention_bias": usual("output_bias"),
        "mlp_bias": usual("ffn_bias") and not routed,
        "clip_qkv": usual("qkv_clip"),
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "layer_types": types if may_alternate else None,
        "no_rope_layers": [bool(layer.rope) for layer in layers],
        "partial_rotary_factor": min(1, (rope.dims + 0.5) / model.head_dim) if (rope := usual("rope")) else 1,
        "attention_multiplier": usual("score_scale"),
        "query_pre_attn_scalar": usual("score_scale") ** -2,
        "attn_logit_softcapping": usual("score_cap"),
        "embedding_multiplier": model.embedding_scale,
        "residual_multiplier": usual("residual_scale"),
        "logits_scaling": 1 / model.logit_scale,
        "final_logit_softcapping": model.logit_cap,
        "mlp_only_layers": [index for index, layer in enumerate(layers) if not layer.routing],
    }
    if routing := usual("routing", routed):
        config |= {"num_local_experts": routing.experts, "num_experts_per_tok": routing.chosen}
        config |= {"norm_topk_prob": routing.renormalise, "moe_intermediate_size": usual("ffn_size", routed)}
    return config


def _rope(family: type[Family], model: ModelSpec, layer: LayerSpec, default: Rope) -> Rope:
    """The RoPE that the family would give this layer.

    Any base and any scaling will do, but layers share theirs, unless the family has one for its windows.
    """
    peers: Iterable[LayerSpec] = model.layers
    if "rope_local_base_freq" in family.model_fields:
        shows_windows = any(each.window for each in model.layers)
        peers = [each for each in model.layers if bool(each.window) == bool(layer.window)] if shows_windows else [layer]
    rope = majority([each.rope for each in peers if each.rope] or [default])
    return rope if rope.dims == default.dims else replace(default, theta=rope.theta)
