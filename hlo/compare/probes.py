"""Random inputs for any module, drawn so that its values stay finite and keep depending on the inputs.

What an argument is used for decides how it is drawn: a matrix is scaled by its fan-in, a variance is positive, and an
index is in range.
"""

import zlib
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compare.domain import Domain
from hlo.compare.uses import CARRIERS, VIEWS, Use, index_uses, limits_of, uses_of
from hlo.ir.analyses.inputs import mask_values
from hlo.ir.analyses.weights import is_weight
from hlo.ir.dimensions import fan_in
from hlo.ir.graph import PRODUCTS, Graph, Value
from hlo.ir.magnitudes import HUGE
from hlo.ir.patterns import behind
from hlo.ir.slice import aligned_empty, constant_array
from hlo.ir.tensors import TensorType

_NEEDS_POSITIVE = frozenset({"sqrt", "rsqrt", "log", "log_plus_one", "lgamma", "digamma"})
_COMPARISONS = frozenset({"compare", "clamp", "maximum", "minimum"})
_BITWISE = frozenset({"and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic", "popcnt"})
_CHUNK = 1 << 16
_SPREAD = 2**15 / 3**0.5  # Of a uniform int16.


class Trial(NamedTuple):
    """One set of random inputs."""

    number: int
    magnitude: float = 1.0  # On all but matrices. Large values reach clamps and caps, and small ones epsilons.
    is_positive: bool = False  # Everything is between 0 and 1, for a module that gives only NaN otherwise.
    chosen: Mapping[Hashable, np.ndarray] = MappingProxyType({})  # By source: values in place of the random ones.
    gain: float = 1.0  # On matrices. A small one reaches the epsilon of a norm that follows a product.


TRIALS = (
    Trial(0),
    Trial(1, 8),
    Trial(2, is_positive=True),
    Trial(3, 0.02),
    Trial(4),
    Trial(5, 100),
    Trial(6),
    Trial(7, 3),
)


def uniform(seed: object, type: TensorType, deviation: float, mean: float = 0.0) -> np.ndarray:
    """Uniform random values with this mean and standard deviation. It is fast enough for gigabytes of weights."""
    random = np.random.SFC64(_hashed(seed))
    values = aligned_empty(type)
    flat = values.reshape(-1)
    for start in range(0, len(flat), _CHUNK):  # Fresh memory costs more than the numbers do.
        chunk = flat[start : start + _CHUNK]
        codes = random.random_raw(len(chunk) // 4 + 1).view(np.int16)[: len(chunk)]
        chunk[:] = codes * np.float32(deviation / _SPREAD) + np.float32(mean + deviation / _SPREAD / 2)
    return values


def _hashed(seed: object) -> int:
    """A number for any seed. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(seed).encode())


class Probe:
    """Draws the values of one argument of a graph."""

    def __init__(
        self, graph: Graph, argument: Value, *, is_activation: bool = False, domain: Domain | None = None
    ) -> None:
        self._graph, self._argument = graph, argument
        uses = list(uses_of(graph, argument, CARRIERS))
        # What its uses say of a float:
        self._fan_in: float | None = None  # It is a weight, of a product that sums this many terms.
        self._is_gain = False  # It multiplies a larger tensor, as a norm's weight does.
        self._is_positive = False  # It goes under a root or into a logarithm.
        # And of an integer:
        self._limit: int | None = None  # It is an index, below this.
        self._is_written_at = False  # It is the index of a scatter,
        self._accumulates = False  # and that scatter adds rather than overwrites.
        self._is_mask = False
        self._is_bits = False
        if argument.type.is_inexact:
            self._is_positive = any(map(_needs_positive, uses_of(graph, argument, CARRIERS | {"add", "multiply"}, 2)))
            if not is_activation:
                self._fan_in = max((size for use in uses if (size := self._weight_fan_in(use))), default=None)
                self._is_gain = any(self._is_broadcast_factor(use) for use in uses)
        else:
            indexing = [use for use in index_uses(graph, argument) if limits_of(use)]
            self._limit = domain.limit if domain else min((max(limits_of(use)) for use in indexing), default=None)
            scatters = [use.node for use in indexing if use.node.name == "scatter"]
            self._is_written_at, self._accumulates = bool(scatters), any(node.regions[0].nodes for node in scatters)
            self._is_bits = any(use.node.name in _BITWISE for use in uses)
            self._is_mask = not self._limit and bool(mask_values(graph, argument))
        self._edges = self._find_edges(list(uses_of(graph, argument, CARRIERS | {"maximum", "minimum", "abs"}, 2)))

    @property
    def is_weight(self) -> bool:
        return bool(self._fan_in) or self._is_gain

    def draw(self, seed: object, trial: Trial, type: TensorType) -> np.ndarray:
        """The values for one trial. A trial of large values also gets edge cases, at random places."""
        seed = (seed, trial.number)
        values = self._draw(seed, trial, type)
        if trial.magnitude > 1 and self._edges:  # Each once, or a sort would have ties to break.
            random = np.random.default_rng(_hashed(seed))
            count = min(len(self._edges), max(1, values.size // 2), values.size)
            edges = random.permutation(self._edges)[:count]
            values.reshape(-1)[random.choice(values.size, count, replace=False)] = edges
        return values

    def _find_edges(self, uses: list[Use]) -> list[float]:
        """Values that chance would miss: those at and beyond what the argument is compared with or clamped to."""
        type, bounds = self._argument.type, set[float]()
        for use in (use for use in uses if use.node.name in _COMPARISONS):
            for constant in (_constant_behind(operand) for operand in use.node.operands):
                if constant is not None and constant.size and abs(constant[0]) < HUGE:
                    bounds.add(float(constant[0]))
        if type.is_float:
            edges = {edge for bound in bounds for edge in (bound, 2 * bound)}
            if not self.is_weight:
                edges |= {0.0, 0.5, -1.5, 2.5}
            largest = min(float(jnp.finfo(type.dtype).max), HUGE)
            return sorted(each for each in edges if abs(each) < largest and (each > 0 or not self._is_positive))
        if not type.is_integer or self._is_mask:
            return []
        info = jnp.iinfo(type.dtype)
        low, high = (0, min(self._limit - 1, info.max)) if self._limit else (info.min, info.max)
        # An index is not planted at 0, where its wrap-around compares it, since that would repeat one.
        edges = {int(bound) + step for bound in bounds if bound or not self._limit for step in (-1, 0, 1)}
        return sorted(each for each in edges if low <= each <= high and not self._is_written_at)

    def _draw(self, seed: object, trial: Trial, type: TensorType) -> np.ndarray:
        if type.dtype.kind == "c":
            parts = self._draw(seed, trial, TensorType((*type.shape, 2), np.finfo(type.dtype).dtype))
            return parts.view(type.dtype).reshape(type.shape)
        if not type.is_float:
            return np.asarray(self._integers(np.random.default_rng(_hashed(seed)), trial, type))
        if self._fan_in:
            deviation = trial.gain * self._fan_in**-0.5
            is_positive = trial.is_positive or self._is_positive or self._is_gain
            return uniform(seed, type, deviation / 2, deviation) if is_positive else uniform(seed, type, deviation)
        if trial.is_positive:
            return uniform(seed, type, 0.25, 0.5)
        if self._is_positive:
            return uniform(seed, type, 0.3 * trial.magnitude, trial.magnitude)
        if self._is_gain:  # In the trials of large values, some are negative.
            return uniform(seed, type, 0.3 if trial.magnitude <= 1 else 1.0, 1.0)
        is_bias = sum(size > 1 for size in type.shape) == 1 and self._is_broadcast()
        return uniform(seed, type, trial.magnitude * (0.1 if is_bias else 1.0))

    def _integers(self, random: np.random.Generator, trial: Trial, type: TensorType) -> np.ndarray:
        if type.dtype == bool or self._is_mask:
            return self._flags(random, trial, type).astype(type.dtype)
        info = jnp.iinfo(type.dtype)
        if self._limit:  # Distinct where they can be, since the order of two writes to one place is not defined.
            limit = min(self._limit, info.max + 1)
            if self._accumulates and trial.number % 2:  # But that of two additions is.
                limit = min(limit, max(1, type.size // 2))
            return np.asarray(random.choice(limit, type.shape, replace=type.size > limit)).astype(type.dtype)
        if info.bits <= 8:
            return random.integers(info.min, info.max + 1, type.shape, np.int16).astype(type.dtype)
        if self._is_bits and trial.magnitude > 1:
            return random.integers(info.min, info.max, type.shape, type.dtype, endpoint=True)
        most = min(info.max, max(2, int(4 * trial.magnitude**2)))
        least = -most if trial.magnitude > 1 and info.min < 0 else int(trial.is_positive)
        return random.integers(least, most + 1, type.shape).astype(type.dtype)

    def _flags(self, random: np.random.Generator, trial: Trial, type: TensorType) -> np.ndarray:
        if type.size > 1:
            flags = np.asarray(random.random(type.shape) < 0.75)
            if self._is_mask:
                flags[..., 0] = True  # Or a row might attend to nothing.
            return flags
        if trial.number < 2:  # A single flag takes both its values in the first two trials.
            return np.full(type.shape, trial.number == 0)
        return np.asarray(random.random(type.shape) < 0.5)

    def _weight_fan_in(self, use: Use) -> float | None:
        """The fan-in to scale by, if this use makes the argument a product's weight or a quantised weight's scales.

        For scales it includes the variance of the codes, so that either way the product's results are near 1.
        """
        node = use.node
        if node.name in PRODUCTS:
            is_input = use.operand == 0 and is_weight(node.operands[1])
            return None if is_input else fan_in(node)
        if node.name != "multiply":
            return None
        other = behind(node.operands[1 - use.operand], VIEWS | {"subtract"})
        if other.node and other.node.name in PRODUCTS:  # The scales come after the product.
            products, codes = [other.node], behind(other.node.operands[1], VIEWS)
        else:
            products, codes = (
                [x.node for x in uses_of(self._graph, node.result, VIEWS) if x.node.name in PRODUCTS],
                other,
            )
        if not products or not codes.type.is_integer or codes.type.dtype.itemsize > 1:
            return None
        return fan_in(products[0]) * int(jnp.iinfo(codes.type.dtype).max) ** 2 / 3

    def _is_broadcast_factor(self, use: Use) -> bool:
        is_divisor_or_gamma = use.node.name in ("divide", "batch_norm_inference") and use.operand == 1
        is_factor = use.node.name == "multiply" or is_divisor_or_gamma
        return is_factor and use.node.result.type.size > self._argument.type.size

    def _is_broadcast(self) -> bool:
        uses = uses_of(self._graph, self._argument, VIEWS | {"multiply"}, 1)
        return any(use.node.operands[use.operand].type.size > self._argument.type.size for use in uses)


def _needs_positive(use: Use) -> bool:
    if use.node.name == "power" and use.operand == 0:
        exponent = _constant_behind(use.node.operands[1])
        return exponent is None or bool((exponent % 1).any())
    is_variance = use.node.name == "batch_norm_inference" and use.operand == 4
    return is_variance or use.node.name in _NEEDS_POSITIVE


def _constant_behind(value: Value) -> np.ndarray | None:
    """The first elements of the constant that a value is a view of, if it is one."""
    node = behind(value, VIEWS).node
    return constant_array(node).flat[:64].astype(np.float64) if node and node.name == "constant" else None
