"""A decoder as data: what each layer computes, and the weights that follow from that.

The Flax model, the loaders, the memory plan, sharding, export and the verifier all work from a `ModelSpec`.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from hloserve.model.errors import InputError

Shape = tuple[int, ...]
GateActivation = Literal["silu", "gelu_tanh"]

MAX_LAYERS = 1024


def _require_positive(spec: Any, *, but: tuple[str, ...] = ()) -> None:
    for field in fields(spec):
        value = getattr(spec, field.name)
        if type(value) in (int, float) and field.name not in but and not 0 < value < math.inf:
            raise InputError(f"{field.name} must be positive, not {value}")


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embedding of q and k."""

    dims: int  # The leading elements of a head that turn, in adjacent pairs. The others pass unchanged.
    theta: float = 10000.0
    stretch: tuple[float, ...] = ()  # If set, divides each pair's frequency, to reach a longer context.
    scale: float = 1.0  # Multiplies the elements that turn, as YaRN and LongRoPE do.
    # LongRoPE: a text of more than `long_after` tokens has `long_stretch` in place of `stretch`, from its start.
    long_after: int | None = None
    long_stretch: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        _require_positive(self)
        if self.dims % 2:
            raise InputError(f"RoPE rotates pairs, so the head size must be even, not {self.dims}")
        for stretch in filter(None, (self.stretch, self.long_stretch)):
            if len(stretch) != self.dims // 2 or not all(0 < factor < math.inf for factor in stretch):
                raise InputError(f"RoPE scaling needs {self.dims // 2} positive factors")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A mixture of experts. A router scores them, and each token goes through the best few."""

    experts: int
    chosen: int
    renormalise: bool = True  # Whether the softmax that weighs them is over the chosen experts, or over all.

    def __post_init__(self) -> None:
        _require_positive(self)
        if self.chosen > self.experts:
            raise InputError(f"a token cannot choose {self.chosen} of {self.experts} experts")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Attention and then a gated feed-forward, each of which adds its result to the residual stream."""

    norm_before: bool = True  # Of each block's input.
    norm_after: bool = False  # Of each block's result, before it is added.
    residual_scale: float = 1.0  # Multiplies what is added.

    qkv_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None  # Over each head of q and of k, or over all heads together.
    qkv_clip: float | None = None  # Bounds q, k and v, after that norm.
    rope: Rope | None
    window: int | None = None  # A token sees this many, itself included.
    score_scale: float
    score_cap: float | None = None  # Scores become cap * tanh(score / cap).
    output_bias: bool = False

    ffn_size: int  # Of each expert, if the layer is routed.
    activation: GateActivation = "silu"
    ffn_bias: bool = False
    routing: Routing | None = None

    def __post_init__(self) -> None:
        _require_positive(self)
        if (self.window or 0) >= 2**31:
            raise InputError(f"a window of {self.window} tokens is too wide")
        if self.routing and self.ffn_bias:
            raise InputError("experts with biases are not implemented")


class WeightSpec(NamedTuple):
    """One weight. A matrix is [outputs, inputs], and a layer's experts are stacked as [experts, outputs, inputs]."""

    shape: Shape
    sharded_axis: int | None = None  # Where tensor parallelism cuts it. If None, each device has all of it.
    rotated_dims: int = 0  # If not 0, its rows are those of q's or k's heads, and RoPE turns this many of each.
    is_exact: bool = False  # Kept in float32 whatever format is asked for.


def split_name(name: str) -> tuple[str, int | None]:
    """The role and the layer of a weight, from a name such as layers.3.wq."""
    *prefix, role = name.split(".")
    return role, int(prefix[1]) if prefix else None


def _vector(size: int, *, is_sharded: bool = False, rotated_dims: int = 0) -> WeightSpec:
    return WeightSpec((size,), 0 if is_sharded else None, rotated_dims, is_exact=True)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A decoder: its sizes, the constants that all layers share, and a spec for each layer."""

    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    max_positions: int = 2048
    norm_eps: float = 1e-5
    norm_offset: float = 0.0  # Every norm is an RMS norm, which multiplies by its weight plus this.
    embedding_scale: float = 1.0
    tied_embeddings: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Logits become cap * tanh(logit / cap).

    def __post_init__(self) -> None:
        _require_positive(self, but=("norm_offset",))
        if not 0 < len(self.layers) <= MAX_LAYERS:
            raise InputError(f"a model has 1 to {MAX_LAYERS} layers, not {len(self.layers)}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if any(rope.dims > self.head_dim for rope in self.ropes):
            raise InputError(f"RoPE cannot turn more than the {self.head_dim} elements of a head")
        if len({rope.long_after for rope in self.ropes} - {None}) > 1:
            raise InputError("layers that switch to long RoPE factors at different lengths are not implemented")

    @property
    def ropes(self) -> list[Rope]:
        """The distinct RoPEs of its layers."""
        return list(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    @property
    def long_after(self) -> int | None:
        """The length past which a text has other RoPE frequencies, if there is one."""
        return next((rope.long_after for rope in self.ropes if rope.long_after), None)

    def with_layers(self, **changes: Any) -> Self:
        """The same model, with these fields changed in every layer."""
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """Every weight of the model, under the name that all loaders translate to."""
        table = WeightSpec((self.vocab_size, self.hidden_size), 0)
        return {
            "embedding": table,
            **{
                f"layers.{index}.{role}": weight
                for index, layer in enumerate(self.layers)
                for role, weight in (self.attention_weights(layer) | self.feed_forward_weights(layer)).items()
            },
            "final_norm": _vector(self.hidden_size),
            **({} if self.tied_embeddings else {"head": table}),
        }

    def attention_weights(self, layer: LayerSpec) -> dict[str, WeightSpec]:
        """The weights of a layer's attention block, by role."""
        hidden, turned = self.hidden_size, layer.rope.dims if layer.rope else 0
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q": (queries, turned), "k": (keys, turned), "v": (keys, 0)}
        weights = {"attention_norm": _vector(hidden)} if layer.norm_before else {}
        for part, (rows, dims) in parts.items():
            weights[f"w{part}"] = WeightSpec((rows, hidden), 0, dims)
        if layer.qkv_bias:
            for part, (rows, dims) in parts.items():
                weights[f"b{part}"] = _vector(rows, is_sharded=True, rotated_dims=dims)
        if layer.qk_norm:
            is_whole = layer.qk_norm == "whole"
            for role, rows in (("q_norm", queries), ("k_norm", keys)):
                weights[role] = _vector(rows if is_whole else self.head_dim, is_sharded=is_whole, rotated_dims=turned)
        weights["wo"] = WeightSpec((hidden, queries), 1)
        if layer.output_bias:
            weights["bo"] = _vector(hidden)
        if layer.norm_after:
            weights["attention_post_norm"] = _vector(hidden)
        return weights

    def feed_forward_weights(self, layer: LayerSpec) -> dict[str, WeightSpec]:
        """The weights of a layer's feed-forward block, by role."""
        hidden, width = self.hidden_size, layer.ffn_size
        weights = {"ffn_norm": _vector(hidden)} if layer.norm_before else {}
        if layer.routing:
            experts = layer.routing.experts
            # A router is small, and its rounding would change which experts are chosen.
            weights["router"] = WeightSpec((experts, hidden), is_exact=True)
            weights["expert_gate"] = weights["expert_up"] = WeightSpec((experts, width, hidden), 1)
            weights["expert_down"] = WeightSpec((experts, hidden, width), 2)
        else:
            weights["w_gate"] = weights["w_up"] = WeightSpec((width, hidden), 0)
            weights["w_down"] = WeightSpec((hidden, width), 1)
        if layer.ffn_bias:
            weights["b_gate"] = weights["b_up"] = _vector(width, is_sharded=True)
            weights["b_down"] = _vector(hidden)
        if layer.norm_after:
            weights["ffn_post_norm"] = _vector(hidden)
        return weights


def usual_score_scale(head_dim: int) -> float:
    """1 / sqrt(head_dim). The root is rounded to float32, as it was for the checkpoints of format version 1."""
    return 1 / float(np.float32(math.sqrt(head_dim)))


def plain_decoder(
    *,
    layers: int,
    head_dim: int,
    ffn_size: int,
    rope_theta: float = 10000.0,
    rope_stretch: tuple[float, ...] = (),
    qkv_bias: bool = False,
    **model: Any,
) -> ModelSpec:
    """A model whose layers are all alike, with norms before the blocks, RoPE on whole heads and SwiGLU."""
    if not 0 < layers <= MAX_LAYERS:
        raise InputError(f"a model has 1 to {MAX_LAYERS} layers, not {layers}")
    rope = Rope(dims=head_dim, theta=rope_theta, stretch=tuple(rope_stretch))
    layer = LayerSpec(rope=rope, score_scale=usual_score_scale(head_dim), ffn_size=ffn_size, qkv_bias=qkv_bias)
    return ModelSpec(layers=(layer,) * layers, head_dim=head_dim, **model)


def plain_arguments(spec: ModelSpec) -> dict[str, Any]:
    """The arguments with which `plain_decoder` comes nearest to this model."""
    first, rope = spec.layers[0], spec.layers[0].rope or Rope(dims=2)
    return {
        "layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "ffn_size": first.ffn_size,
        "vocab_size": spec.vocab_size,
        "norm_eps": spec.norm_eps,
        "rope_theta": rope.theta,
        "rope_stretch": rope.stretch if rope.dims == spec.head_dim else (),
        "max_positions": spec.max_positions,
        "tied_embeddings": spec.tied_embeddings,
        "qkv_bias": first.qkv_bias,
    }
