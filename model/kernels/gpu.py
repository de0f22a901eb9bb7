"""The GPU's kernels: paged attention, and products with weights in any format, through Triton.

Nothing outside a kernel branches or loops on data, which would make the host wait for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp

from hloserve.model.kernels.accelerator import AcceleratorKernels
from hloserve.model.kernels.activations import Activation, ActivationLike
from hloserve.model.kernels.interface import Norm, Projection, Residual
from hloserve.model.kernels.tiled_linear import TiledLinear, format_of, operand_type
from hloserve.model.kernels.xla import write_slots
from hloserve.model.paging import AttentionSpec, Step
from hloserve.model.rope import Rotations, rotate
from hloserve.model.weights.tiled import TILE, TiledMatrix

_PLAIN_TOKENS = 64  # Up to this many, the kernel is faster than XLA for plain matrices of 16 bits too.
_SILU = Activation.of("silu")


class GpuLinear(TiledLinear):
    """Leaves the usual norm, gate and residual to the product's kernel, since each launch costs 2 microseconds."""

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
        if norm and _is_plain(norm) and (scale, cap, activation) == (1, None, None) and self._fuses(x, projections):
            return self._multiply_live(x, [each.matrix for each in projections], gain=norm.weight, epsilon=norm.eps)
        return super().project(x, norm, projections, scale, cap, activation=activation)

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: ActivationLike
    ) -> jax.Array:
        if norm and _is_plain(norm) and Activation.of(activation) == _SILU and self._fuses(x, [gate, up]):
            matrices = gate.matrix, up.matrix
            return self._multiply_live(x, matrices, gain=norm.weight, epsilon=norm.eps, is_gated=True)[0]
        return super().gated(x, norm, gate, up, activation)

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        if residual and residual.scale == 1 and self._fuses(x, [projection]) and self._is_whole(residual.stream):
            return self._multiply_live(x, [projection.matrix], stream=residual.stream)[0]
        return super().accumulate(x, projection, residual)

    def _takes(self, x: jax.Array, matrix: Any) -> bool:
        if isinstance(matrix, TiledMatrix):
            return True
        return len(x) <= _PLAIN_TOKENS and matrix.dtype.itemsize == 2 and not any(size % TILE for size in matrix.shape)

    def _fuses(self, x: jax.Array, projections: Sequence[Projection]) -> bool:
        """Whether one launch takes them all, in bfloat16, with nothing to add to the products."""
        if any(bias is not None or low_rank or not self._takes(x, matrix) for matrix, bias, low_rank in projections):
            return False
        is_alike = len({format_of(each.matrix) for each in projections}) == 1
        return is_alike and operand_type(projections[0].matrix) == jnp.bfloat16 and x.shape[1] % TILE == 0

    def _is_whole(self, rows: jax.Array) -> bool:
        return len(rows) % self._block_size(len(rows)) == 0 and rows.shape[1] % TILE == 0


def _is_plain(norm: Norm) -> bool:
    return norm.weight is not None and norm.bias is None and not norm.centred


@dataclass(frozen=True, kw_only=True)
class GpuKernels(AcceleratorKernels):
    capability: int  # The device's compute capability, such as 90.

    backend = "Triton"
    block_sizes = (8, 16, 32, 64)
    linear_type = GpuLinear
    # XLA would join the matrices that take the same input, anew in each step.
    compiler_options = MappingProxyType({"xla_gpu_dot_merger_threshold_mb": 0})

    def ragged_product(
        self, x: jax.Array, stacks: Sequence[TiledMatrix], experts: jax.Array | None, *, block: int, **fused: Any
    ) -> list[jax.Array]:
        from hloserve.model.kernels.triton.product import ragged_product

        return ragged_product(x, stacks, experts, block=block, capability=self.capability, **fused)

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
        from hloserve.model.kernels.triton.attention import paged_attention

        cache = write_slots(step, cache, jnp.stack([rotate(k, rotations), v], axis=1))
        return paged_attention(step, rotate(q, rotations), cache, sinks, spec=spec, capability=self.capability), cache
