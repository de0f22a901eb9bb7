"""What the model and the server ask of a set of kernels. Activations are float32 throughout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from model.config import LlamaConfig
from model.packed import Matrix
from model.paging import Limits, Step, StepShape

Cache = TypeVar("Cache")


class Norm(NamedTuple):
    weight: jax.Array
    eps: float


class Linear(Protocol):
    def project(self, x: jax.Array, norm: Norm, matrices: Sequence[Matrix]) -> list[jax.Array]:
        """rms_norm(x) times each matrix."""

    def gated(self, x: jax.Array, norm: Norm, gate: Matrix, up: Matrix) -> jax.Array:
        """SwiGLU of rms_norm(x)."""

    def accumulate(self, residual: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
        """residual + x times the matrix."""


class Attend(Protocol[Cache]):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Rotate q and k, write k and v to the cache, and attend causally."""


class Kernels(ABC):
    name: str
    # If so, the defaults are bfloat16 and long steps, and tokens are chosen without waiting for the host.
    is_accelerated = False
    packs_floats = False  # Quantised matrices are always packed.
    compiler_options: Mapping[str, Any] = MappingProxyType({})  # For a step that uses these kernels.

    @abstractmethod
    def step_shapes(self, limits: Limits) -> list[StepShape]:
        """Those to compile, cheapest first. Any step fits the last."""

    @abstractmethod
    def linear(self, live: jax.Array) -> Linear:
        """Linear layers for inputs whose first `live` rows matter. The other output rows are undefined."""

    @abstractmethod
    def attention(self, step: Step, rope_table: jax.Array) -> Attend[jax.Array]: ...

    @abstractmethod
    def cache_shape(self, config: LlamaConfig, pages: int) -> tuple[int, ...]:
        """One layer's pages, in a layout that is private to these kernels."""

    def empty_cache(self, config: LlamaConfig, pages: int, dtype: np.dtype) -> jax.Array:
        return jnp.zeros(self.cache_shape(config, pages), dtype)

    def attention_bytes(self, config: LlamaConfig, limits: Limits) -> int:
        """Of temporaries that grow with the context."""
        return 0
