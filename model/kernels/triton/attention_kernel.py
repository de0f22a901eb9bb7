"""The two kernels of paged attention, as `attention` launches them. Scores are in base 2, which is cheaper on a GPU."""

import math

import numpy as np
import triton
import triton.language as tl

from hloserve.model import paging

PAGE = tl.constexpr(paging.PAGE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))  # Finite, because a whole piece may be hidden from a token.


@triton.jit
def paged_attention(
    tasks: tl.tensor,
    page_table: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    weighted_sums: tl.tensor,
    table_pages: tl.constexpr,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
    scale: tl.constexpr,
    cap: tl.constexpr,
    window: tl.constexpr,
) -> None:
    """A program does one task for one KV head. `tasks` has the fields of `Tasks` in each row."""
    head, task = tl.program_id(0), tl.program_id(1)
    fields = tasks + 6 * task
    sequence, first_token, tokens = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    first_position, first_keys, end_keys = tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)
    if tokens == 0:
        return

    row, element = tl.arange(0, rows), tl.arange(0, width)[None, :]
    is_used, in_head = row // group < tokens, element < head_dim
    query = ((first_token + row // group) * kv_heads + head) * group + row % group
    queries = tl.load(q + query[:, None] * head_dim + element, mask=is_used[:, None] & in_head, other=0.0)
    position = (first_position + row // group)[:, None]

    peak, total = tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)
    weighted = tl.zeros((rows, width), tl.float32)
    for index in range(first_keys, end_keys):
        place = index * keys + tl.arange(0, keys)
        # Past the end, read the last slot again: any other may hold another request's NaN.
        written = tl.minimum(place, first_position + tokens - 1)
        slot = tl.load(page_table + sequence * table_pages + written // PAGE) * PAGE + written % PAGE
        entry = cache + (slot.to(tl.int64)[:, None] * (2 * kv_heads) + head) * head_dim + element
        scores = tl.dot(queries, tl.load(entry, mask=in_head, other=0.0).T) * scale
        values = tl.load(entry + kv_heads * head_dim, mask=in_head, other=0.0)
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)  # A tanh.
        is_seen = place[None, :] <= position
        if window is not None:
            is_seen &= place[None, :] > position - window
        scores = tl.where(is_seen, scores * _LOG2_E, -math.inf)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None])

    partial = (task * kv_heads + head) * rows + row
    tl.store(peaks + partial, peak, mask=is_used)
    tl.store(totals + partial, total, mask=is_used)
    tl.store(weighted_sums + partial[:, None] * width + element, weighted, mask=is_used[:, None])


@triton.jit
def merge_attention(
    pieces: tl.tensor,
    sinks: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    weighted_sums: tl.tensor,
    out: tl.tensor,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    heads_at_once: tl.constexpr,
    pieces_at_once: tl.constexpr,
) -> None:
    """A program adds up one token's pieces for a few heads. `pieces` has the fields of `Pieces` in each row."""
    token = tl.program_id(0)
    head = tl.program_id(1) * heads_at_once + tl.arange(0, heads_at_once)[:, None, None]
    first_task, count, first_row = (
        tl.load(pieces + 3 * token),
        tl.load(pieces + 3 * token + 1),
        tl.load(pieces + 3 * token + 2),
    )
    element, is_head = tl.arange(0, width)[None, None, :], head < group * kv_heads

    peak, total = tl.full((heads_at_once, 1, 1), _LOWEST, tl.float32), tl.zeros((heads_at_once, 1, 1), tl.float32)
    weighted = tl.zeros((heads_at_once, 1, width), tl.float32)
    if sinks is not None:
        peak, total = tl.maximum(peak, tl.load(sinks + head, mask=is_head, other=0.0) * _LOG2_E), total + 1
    for first in range(0, count, pieces_at_once):
        piece = first + tl.arange(0, pieces_at_once)[None, :, None]
        partial = ((first_task + piece) * kv_heads + head // group) * rows + first_row + head % group
        exists = (piece < count) & is_head
        own_peaks = tl.load(peaks + partial, mask=exists, other=_LOWEST)
        own_totals = tl.load(totals + partial, mask=exists, other=0.0)
        own_sums = tl.load(weighted_sums + partial * width + element, mask=exists, other=0.0)
        new_peak = tl.maximum(peak, tl.max(own_peaks, 1, keep_dims=True))
        fades, fade = tl.exp2(own_peaks - new_peak), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(own_totals * fades, 1, keep_dims=True)
        weighted = weighted * fade + tl.sum(own_sums * fades, 1, keep_dims=True)

    mixed = weighted / tl.where(count > 0, total, 1.0)
    place = (token * group * kv_heads + head) * head_dim + element
    tl.store(out + place, mixed.to(out.dtype.element_ty), mask=is_head & (element < head_dim))
