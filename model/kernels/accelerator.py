"""What the GPU's and the TPU's kernels have in common: two kernels, each with plain XLA to fall back on."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, get_args

import jax

from hloserve.model.kernels.interface import Attend, KernelName, Kernels, Linear
from hloserve.model.kernels.scores import PagedChanges
from hloserve.model.kernels.tiled_linear import TiledLinear
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.paging import AttentionSpec, Limits, Step, StepShape, whole_table_shapes
from hloserve.model.rope import Rotations
from hloserve.model.weights.adapters import Selection
from hloserve.model.weights.tiled import TiledMatrix


@dataclass(frozen=True)
class AcceleratorKernels(XlaKernels):
    """The base of the GPU's and the TPU's kernels."""

    enabled: Collection[KernelName] = get_args(KernelName)  # Plain XLA does the work of the others.

    is_accelerated = True
    tiles_weights = True
    backend: ClassVar[str]  # What compiles them.
    block_sizes: ClassVar[tuple[int, ...]]  # As in `TiledLinear`.
    linear_type: ClassVar[type[TiledLinear]] = TiledLinear

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.backend} kernels for {' and '.join(sorted(self.enabled))}"

    def fallback(self, failed: Collection[KernelName]) -> Kernels | None:
        working = set(self.enabled).difference(failed)
        return replace(self, enabled=working) if 0 < len(working) < len(self.enabled) else None

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, (self.block_sizes[0], max(self.block_sizes[0], limits.max_batch), 128))

    def linear(self, live: jax.Array, adapters: Selection | None = None) -> Linear:
        if "products" not in self.enabled:
            return super().linear(live, adapters)
        return self.linear_type(adapters=adapters, live=live, product=self.ragged_product, block_sizes=self.block_sizes)

    def attention(
        self, step: Step, spec: AttentionSpec, rotations: Rotations, changes: PagedChanges | None = None
    ) -> Attend[jax.Array]:
        if not self.attends(spec):
            return super().attention(step, spec, rotations, changes)
        return partial(self.attend, step, spec, rotations)

    def attends(self, spec: AttentionSpec) -> bool:
        """Whether this attention is left to the kernel, and not to plain XLA."""
        return "attention" in self.enabled and not spec.changes_scores

    @abstractmethod
    def ragged_product(
        self, x: jax.Array, stacks: Sequence[TiledMatrix], experts: jax.Array | None, *, block: int
    ) -> list[jax.Array]:
        """See `RaggedProduct`."""

    @abstractmethod
    def attend(
        self,
        step: Step,
        spec: AttentionSpec,
        rotations: Rotations,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """See `Attend`."""
