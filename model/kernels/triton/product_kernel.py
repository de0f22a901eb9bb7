"""The kernel that multiplies tokens by matrices, as `product` launches it.

The weights are the left operand, which is the one that tensor cores take from registers, so expanded weights are never
stored. They are expanded as in `pallas/dequantise.py`: a code goes into the mantissa of a bfloat16 constant.
"""

import triton
import triton.language as tl

from hloserve.model.weights import tiled

TILE = tl.constexpr(tiled.TILE)
LOW_BITS = tl.constexpr(tiled.LOW_BITS)
_LOW_BASE, _LOW_BASE_BITS = tl.constexpr(128), tl.constexpr(0x4300)  # The last bit of this bfloat16 is worth 1,
_HIGH_BASE, _HIGH_BASE_BITS = tl.constexpr(2048), tl.constexpr(0x4500)  # and that of this one 16.


@triton.jit
def product(
    x: tl.tensor,
    experts: tl.tensor,
    gain: tl.tensor,
    stream: tl.tensor,
    floats: tl.tuple,
    low: tl.tuple,
    high: tl.tuple,
    scales: tl.tuple,
    minimums: tl.tuple,
    out: tl.tensor,
    starts: tl.constexpr,
    columns: tl.constexpr,
    layout: tl.constexpr,
    epsilon: tl.constexpr,
    is_gated: tl.constexpr,
    block: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
    chunks_per_split: tl.constexpr,
) -> None:
    """A program takes `block` tokens through `rows` rows of one matrix, for one split of the columns.

    The five parts of a tile are each a tuple over the matrices, whose results lie side by side from `starts` on.
    If the columns are not split, it can also apply an RMS norm with this `gain` before, and afterwards add `stream`
    or, if it `is_gated`, give SiLU of the first matrix's result times the second's.
    """
    token = tl.program_id(0) * block + tl.arange(0, block)[None, :]
    first_output, split = tl.program_id(1) * rows, tl.program_id(2)
    matrix, first_row, height = 0, first_output, starts[1]
    for index in tl.static_range(1, len(starts) - 1):
        if first_output >= starts[index]:
            matrix, first_row, height = index, first_output - starts[index], starts[index + 1] - starts[index]

    first = split * chunks_per_split
    end = first + chunks_per_split
    first_row = first_row.to(tl.int64)
    if experts is not None:
        expert = tl.load(experts + tl.program_id(0))
        end = tl.where(expert < 0, first, end)
        first_row += tl.maximum(expert, 0).to(tl.int64) * height
    first_row = tl.multiple_of(first_row, rows)

    total, ups = tl.zeros((rows, block), tl.float32), tl.zeros((rows, block), tl.float32)
    squares = tl.zeros((chunk, block), tl.float32)
    for index in range(first, end):
        column = index * chunk + tl.arange(0, chunk)[:, None]
        inputs = tl.load(x + token * columns + column)
        if gain is not None:
            squares += inputs * inputs
            inputs = (inputs * tl.load(gain + column)).to(tl.bfloat16)
        weights = _weights(floats, low, high, scales, minimums, matrix, first_row, index, columns, layout, rows, chunk)
        total = tl.dot(weights, inputs, total)
        if is_gated:
            weights = _weights(floats, low, high, scales, minimums, 1, first_row, index, columns, layout, rows, chunk)
            ups = tl.dot(weights, inputs, ups)

    if gain is not None:  # The product is linear, so the norm's factor can come last.
        factor = tl.rsqrt(tl.sum(squares, 0, keep_dims=True) / columns + epsilon)
        total, ups = total * factor, ups * factor
    if is_gated:
        total *= tl.sigmoid(total) * ups
    row_of_out = (split * tl.num_programs(0) * block + token).to(tl.int64)
    place = row_of_out * starts[len(starts) - 1] + first_output + tl.arange(0, rows)[:, None]
    if stream is not None:
        total += tl.load(stream + place)
    tl.store(out + place, total.to(out.dtype.element_ty))


@triton.jit
def _weights(
    floats: tl.tuple,
    low: tl.tuple,
    high: tl.tuple,
    scales: tl.tuple,
    minimums: tl.tuple,
    matrix: tl.tensor,
    first_row: tl.tensor,
    index: tl.tensor,
    columns: tl.constexpr,
    layout: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
) -> tl.tensor:
    """[rows, chunk] of one matrix: its chunk of this `index`, from a row that counts through the whole stack."""
    column = index * chunk + tl.arange(0, chunk)[None, :]
    first_tile = first_row // TILE * (columns // TILE)
    row = tl.multiple_of((first_row % TILE).to(tl.int32), rows) + tl.arange(0, rows)[:, None]
    if not layout.is_tiled:
        weights = tl.load(_pick(floats, matrix) + first_row * columns + tl.arange(0, rows)[:, None] * columns + column)
    elif floats is not None:
        weights = tl.load(_pick(floats, matrix) + first_tile * TILE * TILE + column * TILE + row)
    else:
        tile = first_tile + index
        weights = _codes(_pick(low, matrix), tile, row, LOW_BITS, _LOW_BASE_BITS)
        if high is None:
            weights -= _LOW_BASE + layout.zero_point
        else:
            upper = _codes(_pick(high, matrix), tile, row, layout.bits - LOW_BITS, _HIGH_BASE_BITS)
            weights += upper - (_HIGH_BASE + _LOW_BASE + layout.zero_point)
        weights *= _for_each_column(_pick(scales, matrix), tile, row, layout.groups)
        if minimums is not None:
            weights -= _for_each_column(_pick(minimums, matrix), tile, row, layout.groups)
    return weights


@triton.jit
def _pick(arrays: tl.tuple, matrix: tl.tensor) -> tl.tensor:
    picked = arrays[0]
    for index in tl.static_range(1, len(arrays)):
        if matrix == index:
            picked = arrays[index]
    return picked


@triton.jit
def _items(array: tl.tensor, tile: tl.tensor, row: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """[rows, count] of a tile."""
    return tl.load(array + tile * (count * TILE) + (tl.arange(0, count)[None, :] * TILE + row))


@triton.jit
def _codes(array: tl.tensor, tile: tl.tensor, row: tl.tensor, bits: tl.constexpr, base: tl.constexpr) -> tl.tensor:
    """[rows, TILE] of the bfloat16 `base`, each with a code in its lowest bits."""
    words = _items(array, tile, row, TILE * bits // 32)
    fields = words[:, None, :] >> bits * tl.arange(0, 16 // bits)[None, :, None]
    # (fields & mask) | base, and its two halves. That is one instruction so, and two and a half if it is written out.
    even, odd = tl.inline_asm_elementwise(
        "{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, pair; }",
        "=h,=h,r,r,r",
        [fields, (2**bits - 1) * 0x10001, base * 0x10001],
        (tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=1,
    )
    return tl.join(even, odd).reshape(row.shape[0], TILE)


@triton.jit
def _for_each_column(array: tl.tensor, tile: tl.tensor, row: tl.tensor, groups: tl.constexpr) -> tl.tensor:
    factors = _items(array, tile, row, groups)[:, :, None]
    return factors.broadcast_to(row.shape[0], groups, TILE // groups).reshape(row.shape[0], TILE)
