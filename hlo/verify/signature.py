"""A decoder module's calling convention: what each argument and result means, and how its tensors are laid out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from hlo.ir.tensors import TensorType
from hloserve.model.spec import ModelSpec, Rope, split_name

# Roles that every layer may use. The others are the model's weights, and each layer's caches.
ROPE_ROLES = ("rope_table", "rope_cos", "rope_sin", "rope_cos_sin", "rope_frequencies")
SCALAR_ROLES = (
    "epsilon",
    "scale",  # On the attention scores.
    "rope_scale",
    "embedding_scale",
    "mask_open",  # What a mask that the module builds itself holds for a visible slot,
    "mask_closed",  # and for a hidden one.
    "true",  # The flag that such a mask is built from.
    "index_wrap",  # What is added to a negative index.
    "constant",  # Any other scalar whose value came with the module.
)
SHARED_ROLES = ("tokens", "positions", "start", "logit_position", "mask", "padding_mask", *ROPE_ROLES, *SCALAR_ROLES)
EXTRA = "extra"  # The role of a weight that no family has.
CACHE_ROLES = ("keys", "values")
CACHE_OF = {"wk": "keys", "wv": "values"}  # The cache that each projection's results are written to.

BlockKind = Literal["embedding", "attention", "feed-forward", "head"]
Axes = tuple[int, ...]
SLOTS_FIRST: Axes = (0, 1, 2, 3)  # The Flax model's own cache: [batch, slots, kv_heads, head_dim].

# The tokens that have logits: all, the last, or one that an argument names by its position, by its index among the
# tokens that are passed, or by the count of tokens up to it.
LogitRows = Literal["all", "last", "position", "index", "count"]


@dataclass(frozen=True)
class Port:
    """An argument or a result of the module, with its role in the model. An unused argument has no role."""

    type: TensorType
    role: str | None
    layer: int | None = None
    expert: int | None = None  # If each expert's matrix is passed by itself.
    part: Literal["scales", "zeros"] | None = None  # Of a quantised matrix, beside its codes.
    value: float | None = None  # What a scalar is taken to hold.
    power: float = 1  # A "scale" holds the scores' scale to this power.
    rope: Rope | None = None  # What a RoPE table holds. With None, that of every layer.
    window: int | None = None  # Of a mask.

    @classmethod
    def named(cls, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> "Port":
        return cls(TensorType(shape, np.dtype(dtype)), *split_name(name))

    @property
    def weight_name(self) -> str:
        """The weight's key in `ModelSpec.weights`, such as layers.3.wq."""
        return str(self.role) if self.layer is None else f"layers.{self.layer}.{self.role}"

    @property
    def name(self) -> str:
        return ".".join(str(each) for each in (self.weight_name, self.expert, self.part) if each is not None)

    @property
    def is_weight(self) -> bool:
        return self.role not in (None, *SHARED_ROLES, *CACHE_ROLES)


@dataclass(frozen=True, kw_only=True)
class Signature:
    """The model that a module computes, its sizes, its ports, and the conventions that it was written in."""

    config: ModelSpec
    batch: int
    length: int
    slots: int  # The cache positions that are attended to. A cache may have more, or grow to this many.
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    starts: range = range(1)  # The positions that the first token may have.
    inputs_first: bool = False  # Whether square matrices, whose shapes do not tell, are [inputs, outputs].
    rope_on_halves: bool = False  # Whether RoPE pairs the two halves of a head, rather than adjacent elements.
    cache_axes: tuple[Axes, Axes] = (SLOTS_FIRST, SLOTS_FIRST)  # The order of those axes in the keys and the values.
    logits: LogitRows = "all"

    @property
    def reach(self) -> int:
        """The length of the longest text that the module can see."""
        return self.starts[-1] + self.length

    def find(self, *roles: str) -> list[Port]:
        """The arguments that have any of these roles."""
        return [port for port in self.arguments if port.role in roles]

    @property
    def has_positions_per_row(self) -> bool:
        """Whether each sequence of the batch has positions of its own."""
        ports = self.find("positions", "start")
        per_row = {"positions": self.batch * self.length, "start": self.batch}
        is_looked_up = any(self.is_gathered(self.rows(port)) for port in self.find("mask", *ROPE_ROLES))
        are_per_row = all(port.type.size == per_row[str(port.role)] for port in ports)
        return self.batch > 1 and bool(ports) and are_per_row and not is_looked_up

    def rows(self, table: Port) -> int:
        """How many positions a mask or a RoPE table is for."""
        shape = table.type.shape[:-2] if table.role == "rope_cos_sin" else table.type.shape[:-1]
        if table.role in ("mask", "rope_frequencies"):
            return shape[-1] if table.role == "mask" else 0
        return int(np.prod(shape[1:] if len(shape) > 1 and shape[0] == self.batch else shape))

    def is_gathered(self, rows: int) -> bool:
        """Whether a table of this many rows holds only those of the tokens' own positions."""
        return rows == self.length < self.slots

    def cache_shape(self, port: Port) -> tuple[int, ...]:
        """A cache's sizes as [batch, slots, kv_heads, head_dim], in whatever order the module keeps them."""
        row = (self.config.kv_heads, self.config.head_dim)
        return self.batch, port.type.size // (self.batch * row[0] * row[1]), *row
