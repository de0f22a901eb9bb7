"""The GPU's product of tokens with matrices: how it is divided among programs.

A program takes a block of tokens through some rows of a matrix. With few tokens there would be too few programs to
fill the device, so the columns are split among several, and matrices that take the same tokens share one launch.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hloserve.model.kernels.interface import Norm
from hloserve.model.kernels.tiled_linear import operand_type
from hloserve.model.kernels.triton import launch, product_kernel
from hloserve.model.kernels.triton.launch import Launch
from hloserve.model.kernels.xla import apply_norm
from hloserve.model.weights.tiled import TILE, TiledMatrix, Tiles, zero_point

# These are an H100's. A product is fastest if all its programs are on the device at once, about three on each.
_MULTIPROCESSORS, _MULTIPROCESSOR_MEMORY = 132, 224 * 1024
_MOST_PROGRAMS, _MOST_SPLITS = 448, 8
# What one program may take, with a margin. An A100, an H100 and a B200 allow it at least 163 KiB, and others 99.
_LARGE_SHARED_MEMORY, _SHARED_MEMORY = 160 * 1024, 96 * 1024
_FEW_TOKENS = 16


class Layout(NamedTuple):
    """How the kernel reads a matrix."""

    is_tiled: bool
    bits: int
    groups: int = 0  # Of columns in a tile, each with its scale.
    zero_point: int = 0


class Blocking(NamedTuple):
    """The sizes of one program's work."""

    rows: int  # Of each matrix.
    chunk: int  # The columns that it reads at a time.
    splits: int  # Of the columns.
    warps: int
    stages: int


def choose_blocking(
    x: jax.Array, block: int, outputs: int, layout: Layout, capability: int, *, is_normed: bool, is_gated: bool
) -> Blocking:
    """The sizes that were fastest on an H100, for the matrices of Llama-3-8B."""
    (tokens, columns), is_few, is_quantised = x.shape, block <= _FEW_TOKENS, layout.bits <= 8
    may_split = not (is_normed or is_gated)
    if is_quantised:  # With many tokens, it pays to read them for fewer programs.
        rows, chunk, warps = 128 if block > 32 and not is_gated else 64, TILE, 4
    elif is_few and may_split and not layout.is_tiled:  # Narrow programs fill the device without a split.
        rows, chunk, warps, may_split = 32, 256, 2, False
    else:
        rows, chunk, warps = 64, 64 if is_gated and not is_few else 128, 4

    programs = tokens // block * outputs // rows
    most_splits = (
        min((_MOST_PROGRAMS if is_few else 2 * _MULTIPROCESSORS) // programs, _MOST_SPLITS) if may_split else 1
    )
    splits = max(count for count in range(1, max(most_splits, 1) + 1) if columns // chunk % count == 0)

    weight_bits = (1 + is_gated) * rows * (layout.bits + is_quantised)  # Scales take up to a bit for each weight.
    stage_bytes = chunk * (weight_bits // 8 + block * x.dtype.itemsize)
    resident = _MULTIPROCESSOR_MEMORY // -(-programs * splits // _MULTIPROCESSORS) // stage_bytes
    stages = min(max(resident, 3 if is_few else 2), 3 if is_quantised else 5)
    allowed = _LARGE_SHARED_MEMORY if capability in (80, 90, 100) else _SHARED_MEMORY
    return Blocking(rows, chunk, splits, warps, min(stages, allowed // stage_bytes))


@partial(jax.jit, static_argnames=("block", "capability", "epsilon", "is_gated"))
def ragged_product(
    x: jax.Array,
    stacks: Sequence[TiledMatrix] | Sequence[jax.Array],
    experts: jax.Array | None,
    *,
    block: int,
    capability: int,
    gain: jax.Array | None = None,
    epsilon: float = 0.0,
    stream: jax.Array | None = None,
    is_gated: bool = False,
) -> list[jax.Array]:
    """See `tiled_linear.RaggedProduct`. It also takes plain matrices of floats that are whole tiles.

    The last four arguments are as the kernel's. XLA applies a norm or adds a stream where the kernel would be slower.
    """
    layout, parts, heights = _describe(stacks)
    (tokens, columns), starts = x.shape, (0, *accumulate(heights[:1] if is_gated else heights))
    if gain is not None and (layout.is_tiled or block > _FEW_TOKENS):
        x, gain = apply_norm(x, Norm(gain, epsilon)), None
    if gain is None:
        x = x.astype(operand_type(stacks[0]))
    rows, chunk, splits, warps, stages = choose_blocking(
        x, block, starts[-1], layout, capability, is_normed=gain is not None, is_gated=is_gated
    )
    constants = {"starts": starts, "columns": columns, "layout": layout, "epsilon": epsilon, "is_gated": is_gated}
    constants |= {"block": block, "rows": rows, "chunk": chunk, "chunks_per_split": columns // chunk // splits}
    grid = tokens // block, starts[-1] // rows, splits  # The first varies fastest, so blocks share weights in L2.
    (partial_sums,) = launch.run(
        Launch(product_kernel.product, capability, grid, constants, warps, stages),
        (x, experts, gain, stream if splits == 1 else None, *parts),
        # What is gated goes into the next product, which takes 16 bits anyway.
        [jax.ShapeDtypeStruct((splits, tokens, starts[-1]), jnp.bfloat16 if is_gated else jnp.float32)],
    )
    # XLA fuses additions into whatever reads the result, where a reduction would be a kernel of its own.
    sums = [reduce(operator.add, jnp.unstack(each)) for each in jnp.split(partial_sums, starts[1:-1], axis=2)]
    return [stream + sums[0]] if stream is not None and splits > 1 else [each.astype(jnp.float32) for each in sums]


def _describe(stacks: Sequence[Any]) -> tuple[Layout, Tiles[Any], list[int]]:
    """Their layout, each part of them all as a tuple, and their padded numbers of rows."""
    first = stacks[0]
    if not isinstance(first, TiledMatrix):
        return Layout(False, 16), Tiles(floats=tuple(stacks)), [each.shape[-2] for each in stacks]
    groups = 0 if first.tiles.scales is None else first.tiles.scales.shape[-2]
    parts = jax.tree.map(lambda *arrays: arrays, *(each.tiles for each in stacks))
    layout = Layout(True, first.format.bits, groups, zero_point(first.format))
    return layout, parts, [each.tile_counts[0] * TILE for each in stacks]
