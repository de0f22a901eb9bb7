"""The TPU's product with a `TiledMatrix`, through Pallas' Mosaic backend.

A step of the grid takes a block of tokens through one row of tiles. The tokens stay in VMEM while the rows go by,
and Pallas fetches the next row meanwhile.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from hloserve.model.kernels.pallas.dequantise import dequantise
from hloserve.model.weights.formats import Format
from hloserve.model.weights.tiled import TILE, TiledMatrix, Tiles

_UNROLL = 4  # Tiles in the loop's body, so that one is expanded while another is multiplied.
_TEMPORARY_BYTES = 8 * 2**20  # Of VMEM, for what does not fit in registers.


@partial(jax.jit, static_argnames="block")
def ragged_product(x: jax.Array, stack: TiledMatrix, experts: jax.Array | None, *, block: int) -> jax.Array:
    """See `hloserve.model.kernels.tiled_linear.RaggedProduct`."""
    row_tiles, _ = stack.tile_counts
    blocks = len(x) // block

    def row_of_tiles(tokens: jax.Array, row: jax.Array, experts: Any) -> tuple[Any, ...]:
        # An unused block names the same tiles at each step, and Pallas does not fetch those again.
        is_used = experts[tokens] >= 0
        return jnp.where(is_used, experts[tokens], 0), jnp.where(is_used, row, 0), 0, 0, 0

    weight_bytes = stack.nbytes // len(jax.tree.leaves(stack)[0]) // row_tiles
    step_bytes = weight_bytes + block * (x.shape[1] * x.dtype.itemsize + TILE * 4)
    return pl.pallas_call(
        partial(_product_kernel, format=stack.format),
        jax.ShapeDtypeStruct((len(x), row_tiles * TILE), jnp.float32),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(blocks, row_tiles),
            in_specs=[
                pl.BlockSpec((block, x.shape[1]), lambda tokens, _, __: (tokens, 0)),
                jax.tree.map(lambda array: pl.BlockSpec((None, None, *array.shape[2:]), row_of_tiles), stack.tiles),
            ],
            out_specs=pl.BlockSpec((block, TILE), lambda tokens, row, _: (tokens, row)),
        ),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("arbitrary", "parallel"),
            vmem_limit_bytes=2 * step_bytes + _TEMPORARY_BYTES,  # Each block has two buffers.
        ),
        name=f"{stack.format.name}_product",
    )(jnp.zeros(blocks, jnp.int32) if experts is None else experts, x, stack.tiles)


def _product_kernel(experts: Any, x: Any, tiles: Tiles[Any], out: Any, *, format: Format) -> None:
    column_tiles = x.shape[1] // TILE
    unroll = math.gcd(column_tiles, _UNROLL)

    def multiply_tile(index: jax.Array) -> jax.Array:
        weights = dequantise(jax.tree.map(lambda array: array[index], tiles), format, _split_pairs)
        inputs = x[:, pl.ds(pl.multiple_of(index * TILE, TILE), TILE)]
        return jnp.dot(inputs, weights.astype(x.dtype), preferred_element_type=out.dtype)

    def add_tiles(step: jax.Array, _: None) -> None:
        out[...] = sum((multiply_tile(step * unroll + offset) for offset in range(unroll)), start=out[...])

    out[...] = jnp.zeros(out.shape, out.dtype)

    @pl.when(experts[pl.program_id(0)] >= 0)
    def _() -> None:
        jax.lax.fori_loop(0, column_tiles // unroll, add_tiles, None)


def _split_pairs(words: jax.Array) -> jax.Array:
    """A TPU holds two rows of bfloat16 in one of words, so nothing moves. Before v6 it computes only in float32."""
    return tpu.bitcast(words, jnp.bfloat16).astype(jnp.float32)
