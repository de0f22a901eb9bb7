"""Measures what an attention block does with positions: its RoPE frequencies, and its sliding window."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.slice import constant_array
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.harness import Harness, results_of, shortest_decimal
from hlo.verify.recognise.places import BlockPart
from hlo.verify.recognise.stages import arguments_of
from hlo.verify.signature import ROPE_ROLES, Port
from hloserve.model import rope
from hloserve.model.spec import Rope

# For frequencies that are an argument. A layer that has a usual base written into it must not pass by luck.
ODD_THETA = 7321.0
_LLAMA3_FACTORS = (8.0, 32.0)


class _Angles(NamedTuple):
    """What a module that computes its own RoPE table starts from."""

    values: np.ndarray | None  # None if it computes no sines.
    scale: float = 1.0  # What it multiplies the sines and cosines by.


def _side_inputs(harness: Harness, block: Block, role: str, part: BlockPart) -> list[Value]:
    """The values that meet a product's result in one part of the block, and that do not depend on the tokens."""
    flow, places = harness.binding.flow, harness.binding.places
    nodes = [node for node in block[role].path[1:] if places[node].part == part]
    return list(dict.fromkeys(each for node in nodes for each in node.operands if each not in flow.sources))


def measure_rope(harness: Harness, block: Block) -> Rope | None:
    """The block's RoPE, or None if it does not rotate q.

    The frequencies are left to the caller, or the module computes its angles itself, or it holds a table of sines.
    """
    binding, head_dim = harness.binding, harness.signature.config.head_dim
    factors = _side_inputs(harness, block, "wq", "RoPE")
    nodes = ancestors(factors)
    used = {*arguments_of(nodes), *(each for each in factors if not each.node)}
    given = [each for each in used if binding.port(each).role in ROPE_ROLES]
    if unknown := [binding.port(each) for each in given if each.index not in binding.weights]:
        scale = _computed_angles(harness, factors, nodes).scale if unknown[0].role == "rope_frequencies" else 1
        return Rope(dims=_rotated_dims(unknown[0], head_dim), theta=ODD_THETA, scale=scale)

    tables = [binding.weights[each.index].read() for each in given]
    tables += [constant_array(node) for node in nodes if node.name == "constant" and node.result.type.is_inexact]
    tables = [each for each in tables if each.size > 1 and any(each.strides)]  # A splat has no strides.
    angles, scale = _computed_angles(harness, factors, nodes)
    if angles is not None:
        frequencies = _frequencies_of(angles, harness.positions)
    elif tables:
        scale = max(float(np.abs(each).max()) for each in tables)
        # The angles at position 1 are the frequencies. None is above 1, so its sine determines it.
        frequencies = next((np.arcsin(sines / scale) for each in tables for sines in _sines_at_one(each)), None)
    else:
        return None
    formats = [jnp.finfo(each.dtype) for each in tables] or [jnp.finfo(np.float32)]
    precision = max(float(each.eps) for each in formats)
    return _fit_rope(
        np.zeros(0) if frequencies is None else frequencies,
        head_dim,
        shortest_decimal(scale, precision),
        rtol=max(1e-5, 2 * precision),
        atol=max(float(each.smallest_subnormal) for each in formats),
    )


def _rotated_dims(table: Port, head_dim: int) -> int:
    """How many elements of a head RoPE rotates, judged by the shape of a table that the caller passes."""
    if table.role == "rope_frequencies":
        return min(2 * table.type.size, head_dim)
    width = table.type.shape[-1]
    if table.role == "rope_table":
        return min(2 * width, head_dim)
    has_column_per_pair = 2 * width == head_dim or width % 2 == 1
    return head_dim if table.role == "rope_cos_sin" or has_column_per_pair else width


def _computed_angles(harness: Harness, factors: list[Value], nodes: list[Node]) -> _Angles:
    """Reads the operand of the first sine, cosine or complex exponential among the nodes that make RoPE's factors."""
    for node in nodes:
        if node.name == "exponential" and node.result.type.dtype.kind == "c":  # A real one makes the frequencies.
            return _Angles(harness.run(node.operands)[0].imag)
        if node.name in ("cosine", "sine"):
            return _Angles(harness.run(node.operands)[0], _table_scale(harness, factors, nodes, node))
    return _Angles(None)


def _table_scale(harness: Harness, factors: list[Value], nodes: list[Node], first: Node) -> float:
    """What the module multiplies the result of `first`, a sine or a cosine, by before it meets q."""
    factor = next(each for each in factors if first in ancestors([each]))
    injected = {node.result: int(node.name == first.name) for node in nodes if node.name in ("cosine", "sine")}
    scale = float(np.abs(harness.run([factor], injected)[0]).max())
    return shortest_decimal(scale, 1e-7) if 0 < scale < np.inf else 1.0


def _frequencies_of(angles: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """The angles divided by their positions, along whichever axis they grow in proportion to those."""
    if len(positions) == 1:
        return angles / positions[0] if positions[0] else None
    for axis, size in enumerate(angles.shape):
        last = angles.take(-1, axis) / positions[-1]
        if size == len(positions) and np.allclose(np.moveaxis(angles, axis, -1), last[..., None] * positions):
            return last
    return None


def _sines_at_one(table: np.ndarray) -> Iterator[np.ndarray]:
    """A table's sines at position 1, for each of its axes that could count the positions.

    Such an axis is known by position 0, where all sines are zero and all cosines are equal.
    """
    table = np.stack([table.real, table.imag], -1) if table.dtype.kind == "c" else table.astype(float)
    for axis in (axis for axis, size in enumerate(table.shape) if size > 1):
        at_zero, at_one = (np.abs(table.take(row, axis)) for row in (0, 1))
        sines = at_one[at_zero == 0]
        if np.isin(at_zero, (0, at_zero.max())).all() and len(np.unique(sines)) > 1:
            yield sines.astype(float)


def _fit_rope(measured: np.ndarray, head_dim: int, scale: float, *, rtol: float, atol: float) -> Rope:
    """The simplest RoPE with the measured frequencies.

    That is the powers of one base, or those with Llama 3's scaling, or else a base with a stretch for each frequency.
    """
    found = np.unique(np.abs(measured[np.isfinite(measured)]))[::-1]
    if len(found):  # Copies of one frequency may differ in their last digits.
        found = found[np.r_[True, found[1:] < found[:-1] * (1 - 1e-9)]]
    pairs, scale = len(found), scale if 0 < scale < np.inf else 1.0
    if not 1 < pairs <= head_dim // 2 or not found.all():
        return Rope(dims=head_dim, scale=scale)

    # Frequency i is theta ** (-i / pairs), so any one gives the base. The lowest gives the most digits of it.
    candidates = []
    for index, factor in itertools.product((pairs - 1, pairs // 2, 1), (1.0, *_LLAMA3_FACTORS)):
        theta = shortest_decimal((found[index] * factor) ** (-pairs / index), rtol * pairs / index)
        if theta <= 1:  # Its frequencies would rise, perhaps past float32.
            continue
        plain = Rope(dims=2 * pairs, theta=theta, scale=scale)
        candidates.append(with_llama3_scaling(plain, factor) if factor > 1 else plain)
    if fitting := [each for each in candidates if np.allclose(rope.frequencies(each), found, rtol, atol)]:
        return min(fitting, key=lambda each: len(repr(each.theta).strip("0.")))  # The base with the fewest digits.
    plain = Rope(dims=2 * pairs, theta=shortest_decimal((found[0] / found[1]) ** pairs, pairs * rtol), scale=scale)
    return replace(plain, stretch=tuple((rope.frequencies(plain) / found).tolist()))


def with_llama3_scaling(plain: Rope, factor: float) -> Rope:
    return replace(plain, stretch=rope.llama3_stretch(replace(plain, stretch=()), factor, 1, 4, 8192))


def has_usual_frequencies(spec: Rope) -> bool:
    """Whether a plain Llama may have these frequencies: unscaled, or with Llama 3's scaling."""
    return not spec.stretch or any(spec == with_llama3_scaling(spec, factor) for factor in _LLAMA3_FACTORS)


def visible_window(harness: Harness, block: Block) -> int | None:
    """The sliding window, if it is narrower than the module's slots.

    With all scores equal, a token that sees n slots gives each a weight of 1 / n.
    """
    (weights,) = harness.run(
        [harness.input_of(block["mix"], block["scores"])], results_of(block["scores"], 0), one_row=True
    )
    most_seen = round(1 / weights[weights > 1e-9].min(initial=np.inf))
    return most_seen if 1 < most_seen <= harness.positions[-1] else None


def unreached_window(harness: Harness, block: Block) -> int | None:
    """The sliding window, if it is wider than the module's slots.

    Such a window changes no result, but the mask may still hold its comparison. That has one outcome everywhere, and
    its two sides come closer by one for each slot further behind the token. They would meet at the window's edge.
    """
    length, slots = harness.signature.length, harness.signature.slots
    mask_shape = [size for size in (length, slots) if size > 1]
    behind = harness.positions[:, None] - np.arange(slots)
    for node in ancestors(_side_inputs(harness, block, "scores", "scores")):
        if node.name != "compare":
            continue
        if [size for size in node.result.shape if size > 1][-len(mask_shape) :] != mask_shape:
            continue
        left, right, outcomes = harness.run([*node.operands, node.result])
        gaps = np.abs(np.subtract(left, right, dtype=float)).reshape(-1, length, slots)[0]
        edge = gaps[0, 0] + behind[0, 0]
        if outcomes.min() == outcomes.max() and (gaps + behind == edge).all():
            is_true_if_equal = any(word in str(node.attributes["comparison_direction"]) for word in (" LE", " GE"))
            is_edge_visible = is_true_if_equal == bool(outcomes.max())
            return int(edge) + 1 if is_edge_visible else int(edge)
    return None
