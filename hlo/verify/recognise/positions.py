"""Measures what an attention block does with positions: its RoPE frequencies, and its sliding window."""

from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.slice import constant_array
from hlo.verify.recognise.bench import Bench, results_of, shortest
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.stages import arguments_of
from hlo.verify.signature import ROPE_ROLES, Port
from model import rope
from model.spec import Rope

# For frequencies that are an argument. A layer that has a usual base written into it must not pass by luck.
ODD_THETA = 7321.0
_LLAMA3_FACTORS = (8.0, 32.0)


def _side_inputs(bench: Bench, block: Block, role: str, parts: tuple[str, ...]) -> list[Value]:
    """What meets a product's result in these parts of the block, and does not depend on the tokens."""
    flow, places = bench.binding.flow, bench.binding.places
    nodes = [node for node in block[role].path[1:] if places[node].part in parts]
    return list(dict.fromkeys(each for node in nodes for each in node.operands if each not in flow.sources))


def measure_rope(bench: Bench, block: Block) -> Rope | None:
    """None if q does not turn."""
    binding, head_dim = bench.binding, bench.signature.config.head_dim
    factors = _side_inputs(bench, block, "wq", ("RoPE",))
    nodes = ancestors(factors)
    used = {*arguments_of(nodes), *(each for each in factors if not each.node)}
    given = [each for each in used if binding.port(each).role in ROPE_ROLES]
    if unknown := [binding.port(each) for each in given if each.index not in binding.weights]:
        scale = _turns_and_scale(bench, factors, nodes)[1] if unknown[0].role == "rope_frequencies" else 1
        return Rope(dims=_turned_dims(unknown[0], head_dim), theta=ODD_THETA, scale=scale)

    tables = [binding.weights[each.index].read() for each in given]
    tables += [constant_array(node) for node in nodes if node.name == "constant" and node.result.type.is_inexact]
    tables = [each for each in tables if each.size > 1 and any(each.strides)]
    angles, scale = _turns_and_scale(bench, factors, nodes)
    if angles is not None:
        frequencies = _per_position(angles, bench.positions)
    elif tables:
        scale = max(float(np.abs(each).max()) for each in tables)
        frequencies = next((np.arcsin(sines / scale) for each in tables for sines in _sines_at_one(each)), None)
    else:
        return None
    formats = [jnp.finfo(each.dtype) for each in tables] or [jnp.finfo(np.float32)]
    precision, floor = (max(float(getattr(each, key)) for each in formats) for key in ("eps", "smallest_subnormal"))
    scale = shortest(scale, max(precision, 1e-6))
    return _fit(np.zeros(0) if frequencies is None else frequencies, head_dim, scale, max(1e-5, 2 * precision), floor)


def _turned_dims(table: Port, head_dim: int) -> int:
    width = table.type.size if table.role == "rope_frequencies" else table.type.shape[-1]
    if table.role in ("rope_frequencies", "rope_table"):
        return min(2 * width, head_dim)
    return head_dim if table.role == "rope_cos_sin" or 2 * width == head_dim or width % 2 else width


def _turns_and_scale(bench: Bench, factors: list[Value], nodes: list[Node]) -> tuple[np.ndarray | None, float]:
    """The angles, if the module takes their sines itself, and what it then multiplies those by."""
    if not (first := next((node for node in nodes if node.name in ("cosine", "sine", "exponential")), None)):
        return None, 1.0
    if first.name == "exponential":
        is_complex = first.result.type.dtype.kind == "c"  # Otherwise it makes the frequencies.
        return (
            (bench.run(first.operands)[0].imag, 1.0)
            if is_complex
            else _turns_and_scale(bench, factors, nodes[nodes.index(first) + 1 :])
        )
    factor = next(each for each in factors if first in ancestors([each]))
    angles, (scaled,) = (
        bench.run(first.operands)[0],
        bench.run(
            [factor],
            {each.result: 1 for each in nodes if each.name == first.name}
            | {each.result: 0 for each in nodes if each.name in {"sine", "cosine"} - {first.name}},
        ),
    )
    scale = float(np.abs(scaled).max())
    return angles, shortest(scale, 1e-7) if 0 < scale < np.inf else 1.0


def _per_position(angles: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """Finds the axis along which the angles grow with the positions."""
    for axis, size in enumerate(angles.shape if len(positions) > 1 else ()):
        last = angles.take(-1, axis) / positions[-1]
        if size == len(positions) and np.allclose(np.moveaxis(angles, axis, -1), last[..., None] * positions):
            return last
    return angles / positions[0] if len(positions) == 1 and positions[0] else None


def _sines_at_one(table: np.ndarray) -> Iterator[np.ndarray]:
    """At position 0 all sines are zero and all cosines equal. No frequency is above 1, so its sine tells it."""
    table = np.stack([table.real, table.imag], -1) if table.dtype.kind == "c" else table.astype(float)
    for axis in (axis for axis, size in enumerate(table.shape) if size > 1):
        first, second = (np.abs(table.take(row, axis)) for row in (0, 1))
        if (first == 0).any() and np.isin(first, (0, first.max())).all() and len(np.unique(second[first == 0])) > 1:
            yield second[first == 0].astype(float)


def _fit(measured: np.ndarray, head_dim: int, scale: float, tolerance: float, floor: float) -> Rope:
    """The powers of a base, those with Llama 3's scaling, or else the frequencies as they are."""
    found = np.unique(np.abs(measured[np.isfinite(measured)]))[::-1]
    found = found[np.r_[True, found[1:] < found[:-1] * (1 - 1e-9)]] if len(found) else found
    scale = scale if 0 < scale < np.inf else 1.0
    if not 1 < (pairs := len(found)) <= head_dim // 2 or not found.all():
        return Rope(dims=head_dim, scale=scale)
    candidates = []
    for index, factor in (
        (index, factor) for index in (pairs - 1, pairs // 2, 1) for factor in (1.0, *_LLAMA3_FACTORS)
    ):
        theta = shortest((found[index] * factor) ** (-pairs / index), tolerance * pairs / index)
        plain = Rope(dims=2 * pairs, theta=theta, scale=scale)
        candidates.append(with_llama3_scaling(plain, factor) if factor > 1 else plain)
    if fitting := [each for each in candidates if np.allclose(rope.frequencies(each), found, tolerance, floor)]:
        return min(fitting, key=lambda each: len(repr(each.theta).strip("0.")))
    plain = Rope(dims=2 * pairs, theta=shortest((found[0] / found[1]) ** pairs, pairs * tolerance), scale=scale)
    return replace(plain, stretch=tuple((rope.frequencies(plain) / found).tolist()))


def with_llama3_scaling(plain: Rope, factor: float) -> Rope:
    return replace(plain, stretch=rope.llama3_stretch(replace(plain, stretch=()), factor, 1, 4, 8192))


def has_usual_frequencies(spec: Rope) -> bool:
    return not spec.stretch or any(spec == with_llama3_scaling(spec, factor) for factor in _LLAMA3_FACTORS)


def visible_window(bench: Bench, block: Block) -> int | None:
    """With equal scores, the last token's attention is spread evenly over the slots that it sees."""
    (shares,) = bench.run([bench.input_of(block["mix"], block["scores"])], results_of(block["scores"], 0))
    least = shares[shares > 1e-9].min(initial=np.inf)
    return seen if 1 < (seen := round(1 / least)) <= bench.positions[-1] else None


def unreached_window(bench: Bench, block: Block) -> int | None:
    """A window that the module's slots do not fill leaves no trace in its results, but its comparison may be there.

    That is one whose two sides come closer by one for each step from the last token back to the first slot.
    """
    signature, extent = bench.signature, [size for size in (bench.signature.length, bench.signature.slots) if size > 1]
    for node in ancestors(_side_inputs(bench, block, "scores", ("scores",))):
        if node.name != "compare" or [size for size in node.result.shape if size > 1][-len(extent) :] != extent:
            continue
        *sides, outcomes = bench.run([*node.operands, node.result])
        gaps = np.abs(np.subtract(*sides, dtype=float)).reshape(-1, signature.length, signature.slots)[0]
        behind = bench.positions[:, None] - np.arange(signature.slots)
        if outcomes.min() == outcomes.max() and (gaps + behind == (reach := gaps[0, 0] + behind[0, 0])).all():
            is_inclusive = any(word in str(node.attributes["comparison_direction"]) for word in (" LE", " GE"))
            # Whether the comparison still has its present outcome where the two sides are equal.
            return int(reach) + (is_inclusive == bool(outcomes.max()))
    return None
