"""The sizes and constants that define a Llama, and the weights that follow from them."""

from dataclasses import dataclass

from model.errors import InputError

Shape = tuple[int, ...]


def split_name(name: str) -> tuple[str, int | None]:
    """The role and the layer of a weight."""
    *prefix, role = name.split(".")
    return role, int(prefix[1]) if prefix else None


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    vocab_size: int
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_stretch: tuple[float, ...] = ()  # If set, divides each pair's frequency, to reach a longer context.
    max_positions: int = 2048
    tied_embeddings: bool = False
    qkv_bias: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and not value > 0:
                raise InputError(f"{name} must be positive, not {value}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.rope_stretch and (len(self.rope_stretch) != self.head_dim // 2 or not min(self.rope_stretch) > 0):
            raise InputError(f"RoPE scaling needs {self.head_dim // 2} positive factors")
        if self.head_dim % 2:
            raise InputError(f"RoPE rotates pairs, so the head size must be even, not {self.head_dim}")

    def layer_shapes(self) -> dict[str, Shape]:
        """The weights of one layer. A matrix is [outputs, inputs]."""
        hidden, ffn = self.hidden_size, self.ffn_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        biases: dict[str, Shape] = {"bq": (queries,), "bk": (keys,), "bv": (keys,)} if self.qkv_bias else {}
        return {
            "attention_norm": (hidden,),
            "wq": (queries, hidden),
            "wk": (keys, hidden),
            "wv": (keys, hidden),
            **biases,
            "wo": (hidden, queries),
            "ffn_norm": (hidden,),
            "w_gate": (ffn, hidden),
            "w_up": (ffn, hidden),
            "w_down": (hidden, ffn),
        }

    def weight_shapes(self) -> dict[str, Shape]:
        """Every weight of the model, under the name that all loaders translate to."""
        table = (self.vocab_size, self.hidden_size)
        layer = self.layer_shapes()
        return {
            "embedding": table,
            **{f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()},
            "final_norm": (self.hidden_size,),
            **({} if self.tied_embeddings else {"head": table}),
        }
