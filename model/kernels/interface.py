"""What the model and the server ask of a set of kernels. Activations are float32 throughout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.kernels.activations import ActivationLike
from hloserve.model.kernels.scores import PackedSpec, PagedChanges, ScoreChange
from hloserve.model.paging import AttentionSpec, Limits, StateSlots, Step, StepShape
from hloserve.model.rope import Rotations
from hloserve.model.spec import Routing
from hloserve.model.weights.adapters import LowRank, Selection
from hloserve.model.weights.formats import Format
from hloserve.model.weights.packed import Matrix

Cache = TypeVar("Cache")
KernelName = Literal["attention", "products"]  # The parts of a set that are checked, and may fail, one by one.


class KernelLimitError(ValueError):
    """Raised while a step is traced, by a kernel that cannot take its sizes. The other kernels may still be used."""

    def __init__(self, kernel: KernelName, reason: str) -> None:
        super().__init__(reason)
        self.kernel = kernel


class Norm(NamedTuple):
    """An RMS norm, or a layer norm if it is `centred`. Its result is times the weight, plus the bias."""

    weight: jax.Array | None
    eps: float
    is_sharded: bool = False  # Under tensor parallelism, whether each device has only a part of the row.
    centred: bool = False  # Whether the mean is taken off first.
    bias: jax.Array | None = None

    def width(self, columns: int) -> int:
        """How many of a row's columns are normalised together: as many as the weight or the bias has, or else all."""
        return next((each.shape[-1] for each in (self.weight, self.bias) if each is not None), columns)


class Projection(NamedTuple):
    """A linear layer: its matrix, and its bias and LoRA adapters if it has any."""

    matrix: Matrix
    bias: jax.Array | None = None
    low_rank: LowRank | None = None


class Experts(NamedTuple):
    """A layer's feed-forwards, each matrix stacked over the experts."""

    gate: Matrix
    up: Matrix
    down: Matrix


class Residual(NamedTuple):
    """A residual connection. A kernel that is given one returns stream + scale * its result."""

    stream: jax.Array
    scale: float = 1.0


class Recurrence(NamedTuple):
    """The operands of gated linear attention, of which Mamba-2 and the delta rules are cases.

    Each head has a state [depth, width], which starts at zero. For each token its rows decay, it gains the outer
    product of the key and the value, and it is read with the query. With a `rate`, the value is first replaced by that
    share of its difference from what the decayed state gives for the key.
    """

    query: Any  # These three are [tokens, heads, depth],
    key: Any
    decay: Any
    value: Any  # and these two [tokens, heads, width].
    rate: Any = None


class Linear(Protocol):
    """Matrix products, with the norm before and the bias, activation or residual after them."""

    def project(
        self,
        x: jax.Array,
        norm: Norm | None,
        projections: Sequence[Projection],
        scale: float = 1.0,
        cap: float | None = None,
        *,
        activation: ActivationLike = None,
    ) -> list[jax.Array]:
        """Each projection of norm(x), times `scale`, under a soft `cap`, and then through the `activation`."""

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: ActivationLike
    ) -> jax.Array:
        """activation(gate(norm(x))) * up(norm(x))"""

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        """The projection that ends a block. Under tensor parallelism, the devices add up their parts of it."""

    def experts(self, x: jax.Array, choices: jax.Array, projection: Projection) -> jax.Array:
        """Each token's products with the experts that it chose, [tokens, k, outputs]. No other expert is read.

        The matrix is a stack, [experts, outputs, inputs], and any bias is [experts, outputs]. `choices` is int32
        [tokens, k]. A negative one gives zeros, and one past the end is the last.
        `x` is [tokens, inputs] or [tokens, k, inputs].
        """

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        """For each row of norm(x), the weighted sum of the experts that its router's `scores` choose."""

    def normalise(self, x: jax.Array, norm: Norm, residual: Residual | None = None) -> jax.Array:
        """A norm that no product follows. If its weight is narrower than a row, each part is normalised alone."""


class Attend(Protocol[Cache]):
    """One layer's attention in one step."""

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, sinks: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        """Applies RoPE to q and k, writes k and v to the KV cache, and attends causally. Sinks are [heads]."""


class Kernels(ABC):
    """The attention and the linear layers for one kind of device, with the layouts that they read."""

    name: str
    # If so, the defaults are bfloat16 and long steps, and tokens are chosen without waiting for the host.
    is_accelerated = False
    packs_floats = False  # Whether matrices of floats are a `PackedMatrix` too, as quantised ones are.
    tiles_weights = False  # Whether quantised matrices and experts are a `TiledMatrix`, in place of a `PackedMatrix`.
    quantises_cache = False  # Whether `empty_cache` and `attention` take a q8_0 cache.
    skips_padding = False  # Whether the rows past `live` cost nothing.
    compiler_options: Mapping[str, Any] = MappingProxyType({})  # For a step that uses these kernels.

    @abstractmethod
    def step_shapes(self, limits: Limits) -> list[StepShape]:
        """The sizes of step to compile, cheapest first. Any step fits the last."""

    @abstractmethod
    def linear(self, live: jax.Array, adapters: Selection | None = None) -> Linear:
        """Linear layers for inputs whose first `live` rows matter. The other output rows are undefined."""

    @abstractmethod
    def attention(
        self, step: Step, spec: AttentionSpec, rotations: Rotations, changes: PagedChanges | None = None
    ) -> Attend[jax.Array]:
        """The attention of a layer in this step. It has `changes` if the spec says so. They come after any cap."""

    @abstractmethod
    def packed_attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        starts: jax.Array,
        spec: PackedSpec,
        changes: Sequence[ScoreChange] = (),
    ) -> jax.Array:
        """Attention within each text, of which the i-th is the rows from starts[i] to starts[i + 1].

        A row has its heads side by side, and those past the last text are undefined. A change's tensor is a table:
        [heads or 1, queries, keys], or [heads or 1, distances] with a key at the query's own position in the middle.
        """

    def recur(
        self, operands: Recurrence, step: Step, slots: StateSlots, states: jax.Array
    ) -> tuple[jax.Array, jax.Array] | None:
        """Each token's result, and the updated slots of states. None if these kernels leave it to XLA's loop."""
        return None

    @abstractmethod
    def cache_shape(self, spec: AttentionSpec, pages: int) -> tuple[int, ...]:
        """The shape of one layer's KV cache, in a layout that is private to these kernels."""

    def empty_cache(self, spec: AttentionSpec, pages: int, dtype: np.dtype) -> jax.Array:
        return jnp.zeros(self.cache_shape(spec, pages), dtype)

    def page_bytes(self, spec: AttentionSpec, dtype: np.dtype) -> int:
        """The size of one page of one layer's KV cache."""
        return math.prod(self.cache_shape(spec, 1)) * dtype.itemsize

    def saturating_tokens(self, format: Format) -> int:
        """How many tokens a CPU's step needs for arithmetic, and not memory, to bound products in this format."""
        return 64

    def fallback(self, failed: Collection[KernelName]) -> "Kernels | None":
        """The kernels to try next, given those that failed the self-check. None if only plain XLA is left.

        They read the same weights. Their KV cache may have another layout, and is no larger.
        """
        return None
