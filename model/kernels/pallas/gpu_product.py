"""The GPU's product with a `TiledMatrix`, through Pallas' Triton backend.

A program takes a block of tokens through some rows of the matrix, a tile of columns at a time. The weights are the
left operand, which is the one that tensor cores take from registers, so expanded weights are never stored.
With few tokens there would be too few programs to fill the device, so the columns are split among several.
"""

import operator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from model.kernels.pallas.dequantise import dequantise
from model.weights.formats import Format
from model.weights.tiled import HALF_WORD, TILE, TiledMatrix, Tiles

_ROWS_PER_WARP = 16
_PROGRAMS = 384  # About three for each multiprocessor of an H100, so that one computes while the others wait.
_MOST_SPLITS = 8
_SHARED_MEMORY = 96 * 1024  # Compute capabilities 8.6, 8.9 and 12 allow a program 99 KiB, and the others more.


@partial(jax.jit, static_argnames=("block", "interpret"))
def ragged_product(
    x: jax.Array, stack: TiledMatrix, experts: jax.Array | None, *, block: int, interpret: bool
) -> jax.Array:
    """See `model.kernels.tiled_linear.RaggedProduct`."""
    row_tiles, column_tiles = stack.tile_counts
    blocks = len(x) // block
    rows = 128 if block > 32 and stack.format.is_quantised else 64
    parts = TILE // rows  # Of a tile.
    splits = min(pl.cdiv(_PROGRAMS, blocks * row_tiles * parts), _MOST_SPLITS, column_tiles)
    tiles_per_split = pl.cdiv(column_tiles, splits)
    splits = pl.cdiv(column_tiles, tiles_per_split)

    def own_rows(array: jax.Array) -> pl.BlockSpec:
        shape = (len(array), None, *array.shape[2:4], rows)
        return pl.BlockSpec(shape, lambda _, part, __: (0, jax.lax.div(part, parts), 0, 0, jax.lax.rem(part, parts)))

    row_bytes = sum(array.shape[3] * array.dtype.itemsize for array in jax.tree.leaves(stack))
    stage_bytes = rows * row_bytes + block * TILE * x.dtype.itemsize
    partial_sums = pl.pallas_call(
        partial(_product_kernel, format=stack.format, tiles_per_split=tiles_per_split, interpret=interpret),
        jax.ShapeDtypeStruct((splits, len(x), row_tiles * TILE), jnp.float32),
        grid=(blocks, row_tiles * parts, splits),  # The first varies fastest, so blocks share weights in L2.
        in_specs=[
            None if experts is None else pl.no_block_spec,
            pl.BlockSpec((block, x.shape[1]), lambda tokens, _, __: (tokens, 0)),
            jax.tree.map(own_rows, stack.tiles),
        ],
        out_specs=pl.BlockSpec((None, block, rows), lambda tokens, part, split: (split, tokens, part)),
        compiler_params=triton.CompilerParams(
            num_warps=rows // _ROWS_PER_WARP, num_stages=max(2, min(4, _SHARED_MEMORY // stage_bytes))
        ),
        interpret=interpret,
        name=f"{stack.format.name}_product",
    )(experts, x, stack.tiles)
    # XLA fuses additions into whatever reads the result, where a reduction would be a kernel of its own.
    return reduce(operator.add, jnp.unstack(partial_sums))


def _product_kernel(
    experts: Any, x: Any, tiles: Tiles[Any], out: Any, *, format: Format, tiles_per_split: int, interpret: bool
) -> None:
    first = pl.program_id(2) * tiles_per_split
    end = jnp.minimum(first + tiles_per_split, x.shape[1] // TILE)
    expert = 0 if experts is None else experts[pl.program_id(0)]

    def add_tile(index: jax.Array, total: jax.Array) -> jax.Array:
        tile = jax.tree.map(lambda array: array[expert, index], tiles)
        weights = dequantise(tile, format, partial(_split_pairs, interpret=interpret))
        inputs = x[:, pl.ds(index * TILE, TILE)]
        return total + jax.lax.dot_general(weights, inputs, (((0,), (1,)), ((), ())), preferred_element_type=out.dtype)

    zeros = jnp.zeros(out.shape[::-1], out.dtype)
    out[...] = jax.lax.fori_loop(first, jnp.where(expert < 0, first, end), add_tile, zeros).T


def _split_pairs(words: jax.Array, *, interpret: bool) -> jax.Array:
    if interpret:
        halves = [(words >> shift).astype(jnp.int16).view(jnp.bfloat16) for shift in (0, HALF_WORD)]
    else:
        # The same in PTX. Written as a truncation, it costs an instruction for each weight; written so, none.
        halves = [
            triton.elementwise_inline_asm(
                f"{{ .reg .b16 other; mov.b32 {{{targets}}}, $1; }}",
                args=[words],
                constraints="=h,r",
                pack=1,
                result_shape_dtypes=[jax.ShapeDtypeStruct(words.shape, jnp.bfloat16)],
            )[0]
            for targets in ("$0, other", "other, $0")
        ]
    return jnp.stack(halves, axis=-1).transpose(0, 2, 1).reshape(-1, words.shape[1])
