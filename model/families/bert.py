"""BERT, RoBERTa and XLM-RoBERTa: the encoders, which embed and rerank."""

import re
from typing import ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from hloserve.model.encoder_spec import EncoderActivation, EncoderSpec
from hloserve.model.spec import MAX_LAYERS

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")

_ACTIVATIONS: dict[str, EncoderActivation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}
_LAYER = "encoder.layer.{layer}"
# The PyTorch module that holds each weight and its bias.
_MODULES = {
    "embedding_norm": "embeddings.LayerNorm",
    "wq": f"{_LAYER}.attention.self.query",
    "wk": f"{_LAYER}.attention.self.key",
    "wv": f"{_LAYER}.attention.self.value",
    "wo": f"{_LAYER}.attention.output.dense",
    "attention_norm": f"{_LAYER}.attention.output.LayerNorm",
    "w_up": f"{_LAYER}.intermediate.dense",
    "w_down": f"{_LAYER}.output.dense",
    "ffn_norm": f"{_LAYER}.output.LayerNorm",
}


class Bert(BaseModel):
    """An encoder's config.json, with transformers' defaults."""

    weight_names: ClassVar[dict[str, tuple[str, ...]]] = {
        "tokens": ("embeddings.word_embeddings.weight",),
        "positions": ("embeddings.position_embeddings.weight",),
        "token_types": ("embeddings.token_type_embeddings.weight",),
        **{role: (f"{name}.weight",) for role, name in _MODULES.items()},
        **{f"{role}_bias": (f"{name}.bias",) for role, name in _MODULES.items()},
    }

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 768
    num_hidden_layers: int = Field(12, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"] = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt | None = None
    # Other values of these would change the mathematics.
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] | None = None
    is_causal: Literal[False] | None = None
    add_cross_attention: Literal[False] | None = None
    quantization_config: None = None
    auto_map: None = None

    def spec(self) -> EncoderSpec:
        padding_id = 1 if self.pad_token_id is None else self.pad_token_id
        return EncoderSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            layers=self.num_hidden_layers,
            ffn_size=self.intermediate_size,
            activation=_ACTIVATIONS.get(self.hidden_act, self.hidden_act),  # type: ignore[arg-type]
            norm_eps=self.layer_norm_eps,
            positions=self.max_position_embeddings,
            token_types=self.type_vocab_size,
            padding_id=None if self.model_type == "bert" else padding_id,
        )

    @property
    def classifier_modules(self) -> tuple[str, str]:
        """The dense layer with tanh that takes the first token's state, and the one that gives the scores."""
        return (
            ("pooler.dense", "classifier") if self.model_type == "bert" else ("classifier.dense", "classifier.out_proj")
        )

    @staticmethod
    def weight_name(stored_name: str) -> str | None:
        """A stored tensor's name as `weight_names` has it, or None if the tensor is of no use."""
        if stored_name.endswith("_ids"):  # Older files hold position_ids, which only counts.
            return None
        name = re.sub(r"^(bert|roberta)\.", "", stored_name)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
