"""The GPU's kernels: paged attention, and products with quantised weights and experts, through Triton.

Nothing outside a kernel branches or loops on data, which would make the host wait for the device.
"""

from importlib.util import find_spec

import jax
import jax.numpy as jnp

from model.kernels.accelerator import AcceleratorKernels
from model.kernels.xla import write_slots
from model.paging import Step
from model.rope import rotate
from model.spec import LayerSpec
from model.weights.tiled import TiledMatrix


class GpuKernels(AcceleratorKernels):
    backend = "Triton"
    block_sizes = (16, 32, 64)

    def ragged_product(self, x: jax.Array, stack: TiledMatrix, experts: jax.Array | None, *, block: int) -> jax.Array:
        _require_triton()
        from model.kernels.pallas.gpu_product import ragged_product

        return ragged_product(x, stack, experts, block=block, interpret=self.interpret)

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
        _require_triton()
        from model.kernels.pallas.gpu_attention import paged_attention

        cache = write_slots(step, cache, jnp.stack([rotate(k, rotations), v], axis=1))
        return paged_attention(step, rotate(q, rotations), cache, layer=layer, interpret=self.interpret), cache


def _require_triton() -> None:
    if not find_spec("jax.experimental.pallas.triton"):
        raise ImportError(f"JAX {jax.__version__} has no Triton backend for Pallas; hloserve's `cuda` extra has one")
