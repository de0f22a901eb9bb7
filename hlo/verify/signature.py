"""What each argument and result of a Llama module means, and the conventions that it was written in."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from hlo.ir.tensors import TensorType
from model.spec import ModelSpec, split_name

# Roles that every layer may use. The others are the model's weights, and each layer's "keys" and "values".
ROPE_ROLES = ("rope_table", "rope_cos", "rope_sin", "rope_cos_sin", "rope_frequencies")
SCALAR_ROLES = ("epsilon", "scale", "rope_scale", "mask_open", "mask_closed", "true", "index_wrap")
SHARED_ROLES = ("tokens", "positions", "start", "logit_position", "mask", "padding_mask", *ROPE_ROLES, *SCALAR_ROLES)


@dataclass(frozen=True)
class Port:
    """An argument or a result. An argument that the module does not use has no role."""

    type: TensorType
    role: str | None
    layer: int | None = None
    value: float | None = None  # What a scalar is taken to hold.

    @classmethod
    def named(cls, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> "Port":
        return cls(TensorType(shape, np.dtype(dtype)), *split_name(name))

    @property
    def name(self) -> str:
        """For a weight, its name in `ModelSpec.weights`."""
        return str(self.role) if self.layer is None else f"layers.{self.layer}.{self.role}"


@dataclass(frozen=True, kw_only=True)
class Signature:
    config: ModelSpec
    batch: int
    length: int
    slots: int
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    start: int = 0  # The first token's position, where no argument gives it.
    inputs_first: bool = False  # Matrices whose shapes do not tell are [inputs, outputs].
    halves: bool = False  # RoPE turns the halves of a head, not adjacent pairs.
    heads_first: bool = False  # Caches are [batch, kv_heads, slots, head_dim].
    # Logits of every token, of the last, or of one chosen by its position, its index, or the count up to it.
    logits: Literal["all", "last", "position", "index", "count"] = "all"

    def find(self, *roles: str) -> list[Port]:
        return [port for port in self.arguments if port.role in roles]

    @property
    def has_positions_per_row(self) -> bool:
        ports = self.find("positions", "start")
        per_row = {"positions": self.batch * self.length, "start": self.batch}
        return self.batch > 1 and bool(ports) and all(port.type.size == per_row[str(port.role)] for port in ports)

    def is_gathered(self, rows: int) -> bool:
        """Whether a table of this many rows holds only those of the tokens' own positions."""
        return rows == self.length < self.slots

    def stores_inputs_first(self, port: Port, shape: tuple[int, ...]) -> bool:
        """For a weight whose shape in the model is `shape`."""
        if len(shape) == 1 or port.role == "embedding":
            return False
        is_telling = len(port.type.shape) == 2 and shape[0] != shape[1]
        return port.type.shape != shape if is_telling else self.inputs_first
