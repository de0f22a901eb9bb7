"""What the GPU's and the TPU's kernels have in common: two Pallas kernels, each with plain XLA to fall back on."""

from abc import abstractmethod
from collections.abc import Collection
from functools import partial
from typing import get_args

import jax

from model.kernels.interface import Attend, KernelName, Kernels, Linear
from model.kernels.tiled_linear import TiledLinear
from model.kernels.xla import XlaKernels
from model.paging import Limits, Step, StepShape, whole_table_shapes
from model.spec import LayerSpec
from model.weights.adapters import Selection
from model.weights.tiled import TiledMatrix


class AcceleratorKernels(XlaKernels):
    """The base of the GPU's and the TPU's kernels.

    `enabled` names the kernels to use. With `interpret`, hloserve's own run in Pallas' interpreter, anywhere.
    """

    tiles_weights = True
    backend: str  # Of Pallas.
    block_sizes: tuple[int, ...]  # As in `TiledLinear`.

    def __init__(self, enabled: Collection[KernelName] = get_args(KernelName), *, interpret: bool = False) -> None:
        super().__init__(is_accelerated=True)
        self.enabled, self.interpret = frozenset(enabled), interpret
        self.name = f"{self.backend} kernels for {' and '.join(sorted(enabled))}"

    def fallback(self, failed: Collection[KernelName]) -> Kernels | None:
        working = self.enabled.difference(failed)
        return type(self)(working, interpret=self.interpret) if working and working != self.enabled else None

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, (self.block_sizes[0], 128))

    def linear(self, live: jax.Array, adapters: Selection | None = None) -> Linear:
        if "products" not in self.enabled:
            return super().linear(live, adapters)
        return TiledLinear(adapters=adapters, live=live, product=self.ragged_product, block_sizes=self.block_sizes)

    def attention(self, step: Step, layer: LayerSpec, rotations: jax.Array | None) -> Attend[jax.Array]:
        if "attention" not in self.enabled:
            return super().attention(step, layer, rotations)
        return partial(self.attend, step, layer, rotations)

    @abstractmethod
    def ragged_product(self, x: jax.Array, stack: TiledMatrix, experts: jax.Array | None, *, block: int) -> jax.Array:
        """See `RaggedProduct`."""

    @abstractmethod
    def attend(
        self,
        step: Step,
        layer: LayerSpec,
        rotations: jax.Array | None,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """See `Attend`."""
