"""What all families share: the usual fields of config.json, the usual layer, and the usual names of the weights."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from hloserve.model.errors import InputError
from hloserve.model.families.rope_config import RopeConfig
from hloserve.model.spec import MAX_LAYERS, GateActivation, LayerSpec, ModelSpec, Rope, usual_score_scale

# For each role, what a file may call it; the first name that the file has is taken. Roles that come to the same name
# are rows of one fused tensor, in the spec's order. A name with {expert} stands for a tensor for each expert.
WeightNames = dict[str, tuple[str, ...]]
ActivationName = Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"]

ACTIVATIONS: dict[ActivationName, GateActivation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Keys that change the mathematics, with the values, beside null, at which they do not. A family that has no field
# for one of them refuses it.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias", "use_qk_norm"), (False,)),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "use_mrope"), (False,)),
    **dict.fromkeys(("use_sliding_window", "use_bidirectional_attention"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "partial_rotary_factor"), (1,)),
    **dict.fromkeys(("num_local_experts", "num_experts", "num_experts_per_tok", "shared_intermediate_size"), (0,)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "clip_qkv"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), ()),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "dual_chunk_attention_config", "no_rope_layers"), ()),
    **dict.fromkeys(("quantization_config", "auto_map"), ()),
    "per_layer_config": ({},),
    "norm_topk_prob": (True,),
    "is_causal": (True,),
}


def in_layer(**names: str | tuple[str, ...]) -> WeightNames:
    """Names of a layer's weights, from what follows the layer's own prefix."""
    options = {role: (name,) if isinstance(name, str) else name for role, name in names.items()}
    return {role: tuple(f"model.layers.{{layer}}.{name}" for name in each) for role, each in options.items()}


class Family(BaseModel):
    """A family's config.json. Subclasses add the fields that transformers reads for it, with transformers' defaults."""

    model_config = ConfigDict(extra="allow", defer_build=True)  # A start needs the validator of one family.

    model_type: ClassVar[str]
    wrapper_types: ClassVar[tuple[str, ...]] = ()  # Of multimodal checkpoints that have this as their text model.
    gguf_architecture: ClassVar[str]
    gguf_rotates_pairs: ClassVar[bool] = False  # Whether llama.cpp's converter has reordered the rows of q and k.
    weight_names: ClassVar[WeightNames] = {
        "embedding": ("model.embed_tokens.weight",),
        "final_norm": ("model.norm.weight",),
        "head": ("lm_head.weight",),
        **in_layer(
            attention_norm="input_layernorm.weight",
            **{f"w{part}": f"self_attn.{part}_proj.weight" for part in "qkvo"},
            **{f"b{part}": f"self_attn.{part}_proj.bias" for part in "qkvo"},
            q_norm="self_attn.q_norm.weight",
            k_norm="self_attn.k_norm.weight",
            ffn_norm="post_attention_layernorm.weight",
            **{f"w_{part}": f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
            **{f"b_{part}": f"mlp.{part}_proj.bias" for part in ("gate", "up", "down")},
            router="mlp.gate.weight",
            expert_gate=("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.gate_up_proj"),
            expert_up=("mlp.experts.{expert}.up_proj.weight", "mlp.experts.gate_up_proj"),
            expert_down=("mlp.experts.{expert}.down_proj.weight", "mlp.experts.down_proj"),
        ),
    }

    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    vocab_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: int | None = Field(None, gt=0, le=4096)
    hidden_act: ActivationName = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # transformers 4 writes rope_theta and rope_scaling. Version 5 puts both in rope_parameters.
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None
    original_max_position_embeddings: PositiveInt | None = None
    eos_token_id: int | list[int] | None = None
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))

    def spec(self) -> ModelSpec:
        self._refuse_what_is_not_read()
        ropes = filter(None, (self.rope_scaling, self.rope_parameters))
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            max_positions=max([self.max_position_embeddings, *(rope.reach() for rope in ropes)]),
            norm_eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
        )

    def layer(self, index: int) -> LayerSpec:
        is_sliding = self.layer_types[index] == "sliding_attention" if self.layer_types else self.slides(index)
        if is_sliding and self.layer_types and not self.window():
            raise InputError("layer_types has 'sliding_attention', but no sliding window is in use")
        window = self.window() if is_sliding else None
        return LayerSpec(
            rope=self.rope(is_sliding=bool(window)),
            window=window,
            score_scale=usual_score_scale(self.head_size),
            ffn_size=self.intermediate_size,
            activation=ACTIVATIONS[self.hidden_act],
        )

    def window(self) -> int | None:
        """The size of the sliding window, in the layers that have one."""
        return None

    def slides(self, index: int) -> bool:
        """Whether a layer has the sliding window, if `layer_types` does not say."""
        return True

    def rope(self, *, is_sliding: bool) -> Rope:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        own_theta = self.rope_parameters and self.rope_parameters.rope_theta
        return self.rope_from(key, self.rope_scaling or self.rope_parameters, own_theta or self.rope_theta)

    def rope_from(self, key: str, config: RopeConfig | None, theta: float) -> Rope:
        config = config or RopeConfig()
        trained = self.original_max_position_embeddings or config.original_max_position_embeddings
        positions = self.max_position_embeddings
        return config.rope(key, self.rotated_dims(config), theta, trained or positions, positions)

    def rotated_dims(self, config: RopeConfig) -> int:
        if config.partial_rotary_factor not in (None, 1):
            raise InputError(
                f"partial_rotary_factor is {config.partial_rotary_factor}, which this family does not have"
            )
        return self.head_size

    @property
    def head_size(self) -> int:
        if not 0 < (size := self.head_dim or self.hidden_size // self.num_attention_heads) <= 4096:
            raise InputError(f"hidden_size and num_attention_heads give heads of {size}; 1 to 4096 are implemented")
        return size

    @classmethod
    def weight_name(cls, stored_name: str) -> str | None:
        """A stored tensor's name as `weight_names` has it, or None if the tensor is of no use."""
        return None if stored_name.endswith("rotary_emb.inv_freq") else stored_name  # It follows from the config.

    @classmethod
    def gguf_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Adds to a config that was translated from GGUF what llama.cpp takes for granted in this architecture."""
        return config

    def _refuse_what_is_not_read(self) -> None:
        aliases = [field.validation_alias for field in type(self).model_fields.values()]
        read = [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
        for key, value in (self.model_extra or {}).items():
            if key in NEUTRAL_VALUES and key not in read and value not in (None, *NEUTRAL_VALUES[key]):
                raise InputError(f"{key} is {value!r:.80}, which is not implemented for {self.model_type}")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise InputError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
