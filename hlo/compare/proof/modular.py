"""Proves a piece by computing both its results modulo a prime, at random points.

Two different rational functions of degree d agree at a random point with a chance of at most d / p (the lemma of
Schwartz and Zippel). Every other function counts as an unknown one, so the proof holds whatever it is.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import cache, reduce
from operator import add, neg

import numpy as np
import xxhash

from hlo.compare.guards import RealRanges, keeps_value, tests_for_nan, wraps_around
from hlo.compare.proof.exponentials import Exponentials
from hlo.compare.proof.linear import MOST_TERMS, joined, run_linear, run_product, viewed
from hlo.compare.proof.lookups import look_up, overwrite, scattered
from hlo.compare.proof.piece import Piece, compact, known_arrays
from hlo.compare.proof.residue import PRIMES, Residue
from hlo.compare.proof.valuation import Valuation
from hlo.ir.algebra.ranges import Range
from hlo.ir.algebra.scalar import UnaccountedError
from hlo.ir.analyses.moves import is_per_element, summed_axes
from hlo.ir.analyses.ranges import type_range
from hlo.ir.dimensions import fan_in, index_limits, scatter_numbers
from hlo.ir.elementwise import name_of, over_the_reals, reducer
from hlo.ir.graph import COMMUTATIVE, LOOKUPS, PRODUCTS, WRITES, Graph, Node, Value, ancestors, constant_values
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import constant_array
from hlo.ir.views import VIEWING, scalar_of

_ALONG_ROWS = frozenset({"reduce", "sort", "top_k"})
_INDICES = np.dtype(np.int32), np.dtype(np.int64)
_JOINING = frozenset({"concatenate", "pad", "reverse"})
_LOGIC: dict[str, Callable[..., Residue]] = {
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
}
_SYMMETRIES = {"sine": Residue.odd, "cosine": Residue.even, "tan": Residue.odd, "round_nearest_even": Residue.odd}
_NOT_OF_THE_MEANING = frozenset(
    {"compare_type", "precision_config", "xla_shape", "result_layout", "indices_are_sorted"}
)


def proves(piece: Piece) -> bool:
    nodes = [node for node in piece.graph.nodes if node.result not in piece.constants]
    can_expand = any(node.name == "exponential" or node.name in LOOKUPS for node in nodes)

    def holds(prime: int, valuation: Valuation, expands: bool) -> bool:
        field = Residue(np.zeros((), np.int64), prime)
        arguments = [field.random(each.index, each.shape) for each in piece.graph.arguments]
        evaluation = _Evaluation(field, valuation, expands, piece.premises.hidden_below)
        left, right = evaluation.run(piece.graph, arguments, piece.known, piece.ranges)
        return bool((left.array == right.array).all())

    attempts = [
        (valuation, expands) for valuation in piece.valuations for expands in ([True, False] if can_expand else [False])
    ]
    return any(all(holds(prime, *attempt) for prime in PRIMES) for attempt in attempts)


class _Evaluation:
    """One graph's values. With `expands`, exp(a + b) is exp(a) * exp(b), and a lookup is a one-hot product.

    That proves more, but it also parts two spellings of one exponent, so there is a second attempt without.
    """

    def __init__(
        self, field: Residue, valuation: Valuation, expands: bool, hidden_below: float, depth: int = 0
    ) -> None:
        self._field, self._valuation, self._expands, self._depth = field, valuation, expands, depth
        self._hidden_below, self._members = hidden_below, cache(self._find_members)
        self._values: dict[Value, Residue] = {}

    def run(
        self, graph: Graph, arguments: Sequence[Residue], known: Mapping[Value, np.ndarray], ranges: RealRanges
    ) -> list[Residue]:
        self._module, self._known, self._ranges = graph.module, known, ranges
        self._constants, values = constant_values(graph), self._values
        self._has_one_hots = any(node.name == "compare" and node.direction == "EQ" for node in graph.nodes)
        self._exponentials = Exponentials(values, known, self._constants, ranges, self._hidden_below, self._compute)
        values |= zip(graph.arguments, arguments, strict=True)
        values |= {value: self._exactly(array) for value, array in known.items()}
        for node in ancestors(graph.results, stop=known):
            operands = [values[each] for each in node.operands]
            is_tensor = len(node.results) == 1 and node.result.type.size and node.result.type.dtype != object
            result = self._compute(node, operands) if is_tensor else None
            values |= zip(node.results, [result] if result else self._unknown(node, operands), strict=True)
        return [values[each] for each in graph.results]

    def _exactly(self, array: np.ndarray) -> Residue:
        """A constant. An infinity is one more unknown, and so is NaN."""
        field, array = self._field, compact(array)
        if array.dtype.kind == "c":
            return self._exactly(array.real).hashed("complex", self._exactly(array.imag))
        if array.dtype.kind in "biu":
            return field.new(array % np.uint64(field.prime) if array.dtype == np.uint64 else array)
        array = array.astype(np.float64)
        mantissas, exponents = np.frexp(np.where(np.isfinite(array), np.abs(array), 0))
        least, most = (int(end(exponents, initial=0)) for end in (np.min, np.max))
        powers = np.array([pow(2, each - 53, field.prime) for each in range(least, most + 1)])
        sizes = (field.new(np.ldexp(mantissas, 53)) * field.new(powers[exponents - least])).array
        meant = {number: each for number, each in self._valuation.items() if each != Fraction(number)}
        for number, residue in (*((x, field.constant(meant[x])) for x in meant), (math.inf, field.hashed("infinity"))):
            sizes = np.where(np.abs(array) == number, residue.array, sizes)
        return field.new(np.where(np.isnan(array), field.hashed("nan").array, np.where(array < 0, -sizes, sizes)))

    def _compute(self, node: Node, operands: Sequence[Residue]) -> Residue | None:
        """None for an operation that is an unknown function of its whole operands."""
        if node.name in VIEWING or node.name in _JOINING:
            return self._moved(node, operands)
        if is_per_element(node):
            return self._per_element(node, operands)
        is_ring = not wraps_around(node.result, self._ranges)
        if node.name in PRODUCTS and is_ring and fan_in(node) <= MOST_TERMS:
            return run_product(node, operands[0], operands[1], self._module)
        if (name := reducer(node)) in COMMUTATIVE and _starts_neutral(node, name):
            if name == "add" and is_ring:
                return self._summed(node, operands[0])
            dual, mirrored = _dual(name, node.result)
            return mirrored(self._members(node.result, name).hashed((dual, node.result.type.dtype)))
        indices = {at: each for at, each in enumerate(node.operands) if index_limits(node, at)}
        if not indices or node.captures or (node.name == "torch_index_select" and node.number("batch_dims")):
            return None
        is_inside = [
            at in indices and Range.between(0, min(index_limits(node, at)) - 1).holds(self._ranges[each])
            for at, each in enumerate(node.operands)
        ]
        if self._constants.issuperset(indices.values()) and not (node.name in LOOKUPS and all(is_inside[1:])):
            if any(not is_ring or [x.name for x in each.nodes] != ["add"] for each in node.regions if each.nodes):
                return None
            known = dict(zip(indices, Interpreter().run(list(indices.values()), np.asarray), strict=True))
            return run_linear(node, {at: x for at, x in enumerate(operands) if at not in known}, known, self._module)
        if node.name in LOOKUPS:
            return look_up(node, operands, is_inside, blends=self._expands and self._has_one_hots)
        return overwrite(node, operands, is_inside) if node.name in WRITES and self._replaces(node) else None

    def _replaces(self, write: Node) -> bool:
        """Whether it puts all its updates in place of the old elements. A scatter drops those that are out of range."""
        if write.name != "scatter":
            return True
        body, indices, limits = write.regions[0], write.operands[1], index_limits(write, 1)
        if len(write.operands) != 3 or body.results != body.arguments[1:]:
            return False
        spans = _component_ranges(indices, scatter_numbers(write).index_vector_dim, len(limits), self._ranges)
        return all(Range.between(0, limit - 1).holds(span) for limit, span in zip(limits, spans, strict=True))

    def _moved(self, node: Node, operands: Sequence[Residue]) -> Residue:
        if node.name in VIEWING:
            return viewed(node, operands[0])
        if node.name == "concatenate":
            return joined(node, operands)
        return run_linear(node, dict(enumerate(operands)), {}, self._module)

    def _summed(self, reduction: Node, terms: Residue) -> Residue:
        if reduction.name == "reduce":
            whole = np.broadcast_to(terms.array, reduction.operands[0].shape)
            return terms.new(whole.sum(tuple(summed_axes(reduction, 0))))
        return run_linear(reduction, {0: terms, 1: terms.constant(0)}, {}, self._module)

    def _per_element(self, node: Node, operands: Sequence[Residue]) -> Residue:
        name, type, x = name_of(node), node.result.type, operands[0]
        if name == "convert":
            if keeps_value(node, self._ranges):
                return x
            if type.dtype == bool:
                return 1 - x.compare("EQ", x.constant(0))
        elif tests_for_nan(node):
            pass  # Over the reals it would be false, and a lost guard against NaN would go unnoticed.
        elif type.dtype == bool and name in _LOGIC:
            return _LOGIC[name](*operands)
        elif name == "compare" and node.operands[0].type.is_integer and node.direction not in ("EQ", "NE"):
            # Whole numbers have no gap between "less" and "at most one less".
            low, high = operands if node.direction in ("LT", "LE") else operands[::-1]
            return (high - low + (0.5 if node.direction in ("LE", "GE") else -0.5)).odd("sign") + 0.5
        elif name == "exponential" and self._expands and type.is_float:
            return self._exponentials.of(node.operands[0])
        elif name in _SYMMETRIES and type.is_float:
            return _SYMMETRIES[name](x, name)
        elif self._means_as_over_the_reals(node):
            try:
                return over_the_reals(node, operands)
            except UnaccountedError:
                pass
        key = name, _attributes(node), None if type.dtype == np.float64 else type.dtype
        if name in COMMUTATIVE:
            return reduce(add, (each.hashed(key) for each in operands)).hashed(key)
        return x.hashed(key, *operands[1:])

    def _means_as_over_the_reals(self, node: Node) -> bool:
        type = node.result.type
        if node.name in ("select", "compare", "not") or (type.is_float and node.operands[0].type.is_float):
            return True
        if node.name in ("add", "subtract", "multiply", "negate"):
            return not wraps_around(node.result, self._ranges)
        return type.is_integer and node.name in ("maximum", "minimum", "clamp")

    def _find_members(self, value: Value, operation: str) -> Residue:
        """For each element, a sum over the numbers that `operation` combined into it, in whatever order and stages."""
        node = value.node
        if scalar_of(value) == _neutral(operation, value):
            return self._field
        if node and value not in self._known:
            if reducer(node) == operation and _starts_neutral(node, operation):
                return self._summed(node, self._members(node.operands[0], operation))
            if node.name in VIEWING | _JOINING:
                return self._moved(node, [self._members(each, operation) for each in node.operands])
        dual, mirrored = _dual(operation, value)
        return mirrored(self._values[value]).hashed(dual)

    def _unknown(self, node: Node, operands: list[Residue]) -> list[Residue]:
        """Random results, which are the same for the same operation on the same operands."""
        own = len(operands) - node.captures
        regions = [self._summary(each, operands[own:]) for each in node.regions]
        # A row's indices are the same in any type that holds them.
        is_ranking = node.name in _ALONG_ROWS and len(node.results) > 1
        types = ["index" if is_ranking and x.type.dtype in _INDICES else x.type.dtype for x in node.results]
        key = node.order if node.has_effect else name_of(node), regions, types
        if node.name in _ALONG_ROWS and not node.captures and node.operands[0].type.size:
            return self._along_rows(node, operands, key)
        if node.name == "scatter" and not node.captures and not scatter_numbers(node).input_batching_dims:
            arrays, meaning = scattered(node, operands)
        else:
            arrays = [np.broadcast_to(x.array, each.shape) for x, each in zip(operands, node.operands, strict=True)]
            arrays, meaning = arrays[:own], (_attributes(node), [each.type for each in node.operands[:own]])
        seed = key, meaning, list(map(_digest, arrays))
        return [self._field.random((seed, each.index), each.shape) for each in node.results]

    def _summary(self, region: Graph, captured: list[Residue]) -> Hashable:
        """Its results at a random point. Two regions that agree there agree everywhere."""
        free = region.arguments[: len(region.arguments) - len(captured)]
        arguments = [self._field.random((self._depth, each.index), each.shape) for each in free]
        inner = _Evaluation(self._field, self._valuation, self._expands, self._hidden_below, self._depth + 1)
        results = inner.run(region, arguments + captured, known_arrays(region), RealRanges({}))
        return tuple(
            _digest(np.broadcast_to(x.array, each.shape)) for x, each in zip(results, region.results, strict=True)
        )

    def _along_rows(self, node: Node, operands: list[Residue], key: object) -> list[Residue]:
        """Each element is an unknown function of its own row and its place in that, however the rows are laid out."""
        shape, is_reduction = node.operands[0].shape, node.name == "reduce"
        axes = summed_axes(node, 0) if is_reduction else [node.number("dimension") if node.name == "sort" else -1]
        axes = tuple(sorted(axis % len(shape) for axis in axes))

        def along_the_axes(shape: Sequence[int]) -> tuple[int, ...]:
            return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))

        weights = self._field.random("row", along_the_axes(shape))
        rows = [
            weights.new(np.broadcast_to((x * weights).array, shape).sum(axes, keepdims=not is_reduction))
            for x in operands
        ]
        places = self._field.random("place", () if is_reduction else along_the_axes(node.result.shape))
        options = str(node.attributes.get("is_stable")), str(node.attributes.get("largest", "true"))
        return [places.hashed((key, options, weights.array.size, each.index), *rows) for each in node.results]


def _dual(operation: str, value: Value) -> tuple[str, Callable[[Residue], Residue]]:
    """A minimum is a maximum in a mirror, and "all" is "any" in one."""
    if value.type.is_float and operation == "minimum":
        return "maximum", neg
    return ("or", lambda x: 1 - x) if value.type.dtype == bool and operation == "and" else (operation, lambda x: x)


def _component_ranges(indices: Value, axis: int, count: int, ranges: RealRanges) -> list[Range]:
    """The range of each component of the index vectors, which lie along this axis."""
    node = indices.node
    if node and count > 1:
        if node.name == "concatenate" and node.number("dimension") == axis:
            return [ranges[each] for each in node.operands for _ in range(each.shape[axis])]
        if node.name == "constant":
            return [Range.between(each.min(), each.max()) for each in np.moveaxis(constant_array(node), axis, 0)]
        if node.name in ("add", "subtract"):
            both = zip(*(_component_ranges(each, axis, count, ranges) for each in node.operands), strict=True)
            return [over_the_reals(node, each) for each in both]
    return [ranges[indices]] * count


def _digest(array: np.ndarray) -> int:
    return xxhash.xxh3_128_intdigest(array.tobytes())


def _attributes(node: Node) -> list[tuple[str, str]]:
    """Those that say what it computes. Any with a dialect in its name may be discarded."""
    texts = {key: str(each).replace("#mhlo", "#stablehlo") for key, each in node.attributes.items() if "." not in key}
    return sorted((key, text) for key, text in texts.items() if key not in _NOT_OF_THE_MEANING or "TOTALORDER" in text)


def _starts_neutral(reduction: Node, operation: str) -> bool:
    is_short = reduction.name == "reduce" or math.prod(reduction.numbers("window_dimensions")) <= MOST_TERMS
    return is_short and scalar_of(reduction.operands[1]) == _neutral(operation, reduction.result)


def _neutral(operation: str, value: Value) -> float:
    if operation in ("maximum", "minimum"):
        ends = type_range(value.type.dtype)
        return float(ends.low if operation == "maximum" else ends.high)
    if operation == "and":
        return 1 if value.type.dtype == bool else -1
    return 1 if operation == "multiply" else 0
