"""Makes a stage and its reference the two sides of a comparison, with one source for each input of both.

Weights, caches, tokens and the stream may be anything. Positions and masks are functions of the first token's position.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compare.domain import Domain
from hlo.compare.joint import JointGraph, Pair, WideSide
from hlo.compare.probes import Trial
from hlo.compare.shrink import shrink
from hlo.compare.side import Side, Source
from hlo.compare.trials import cost
from hlo.formats.read import parse_module
from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Origin, Value
from hlo.ir.passes.low_rank import low_rank
from hlo.ir.passes.widen import widen, wider
from hlo.ir.tensors import TensorType
from hlo.verify.assumed import as_rope_table, assumed_value, cosines_and_sines
from hlo.verify.compare.reference import StagePair
from hlo.verify.flax_model import lower_function
from hlo.verify.layouts import is_quantised_type, weight_shape
from hlo.verify.recognise.bind import absolute
from hlo.verify.recognise.plain import straight_graph
from hlo.verify.runner import extract
from hlo.verify.signature import CACHE_ROLES, ROPE_ROLES, Port, Signature

_INDEX, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_FREE = ("tokens", *CACHE_ROLES)  # Beside the weights.
_NUMBERS = ("epsilon", "scale", "rope_scale", "embedding_scale", "rope_frequencies")  # Tests use the assumed values.
_LARGE = 1 << 20  # Elements of a matrix that is run as two thin factors.
_QUICK = 0.1  # Seconds, by `cost`, of a run that is not worth shrinking.


@dataclass(frozen=True)
class Sides:
    """One graph, whose results are the model's and the module's in turn, and the sources of its arguments."""

    graph: Graph
    sources: list[Source]
    ports: dict[Source, Port]  # Of the sources that are arguments of the module.

    @classmethod
    def of(cls, pair: StagePair, flax_graph: Graph) -> "Sides":
        inputs, stage = _Inputs(pair, flax_graph), pair.stage
        builder, stream = (
            inputs.builder,
            inputs.take("stream", Source("stream", pair.reference.stream, is_activation=True)),
        )

        def run(graph: Graph, streams: Sequence[Value], ports: Sequence[Port]) -> list[Value]:
            given = zip([*streams, *map(inputs.values.get, ports)], graph.arguments, strict=True)
            values = {own: builder.convert(builder.reshape(x, own.shape), own.type.dtype) for x, own in given if x}
            builder.splice_nodes(graph.nodes, values)
            return [values[each] for each in graph.results]

        def tiles(whole: Value, parts: tuple[Value, ...]) -> list[Value]:
            found = pair.tiles(whole.shape, parts)
            return [builder.slice(whole, [x.start for x in tile], [x.stop - x.start for x in tile]) for tile in found]

        actual = run(pair.graph, tiles(stream, stage.stream), pair.ports)
        first, *others = run(flax_graph, [stream], pair.reference.signature.arguments)
        both = zip([*tiles(first, stage.output), *others], actual, strict=True)
        graph = builder.finish([x for ours, theirs in both for x in (builder.reshape(ours, theirs.shape), theirs)])
        used = [each for each in graph.arguments if each in graph.users]
        sources = [inputs.sources[each.index] for each in used]
        return cls(extract(graph, used, graph.results), sources, inputs.ports)

    def for_running(self, signature: Signature) -> "Sides":
        """With large matrices as two thin factors, and as few rows as show the same. Or itself, if it is small."""
        axes = {at: _factored_axis(signature, self.ports.get(source)) for at, source in enumerate(self.sources)}
        graph = low_rank(self.graph, {at: axis for at, axis in axes.items() if axis is not None})
        sources = [each for at, each in enumerate(self.sources) for _ in range(1 if axes[at] is None else 2)]
        fixed = [argument for argument, source in zip(graph.arguments, sources, strict=True) if source.is_own]
        graph = shrink(graph, lambda graph: cost(graph.nodes, 0) <= _QUICK, fixed).graph
        pairs = zip(sources, graph.arguments, strict=True)
        sources = [source if source.type == each.type else replace(source, type=each.type) for source, each in pairs]
        return self if sources == self.sources else Sides(graph, sources, {})

    def in_float32(self) -> "Sides":
        return replace(self, graph=widen(self.graph))

    def split(self) -> tuple[Side, Side]:
        left, right = (extract(self.graph, self.graph.arguments, self.graph.results[at::2]) for at in (0, 1))
        return Side(left, self.sources, []), Side(right, self.sources, [])

    @property
    def starts(self) -> list[Source]:
        """The source of each sequence's first position, unless the module fixes that."""
        return [each for each in self.sources if each.name == "start"]

    def at(self, trial: Trial, share: float) -> Trial:
        """The trial with the first sequence this far along its positions, and any others spread over theirs."""
        for source in self.starts:
            limit, rows = source.domain.limit if source.domain else 1, source.type.size
            starts = (round(share * (limit - 1)) + np.arange(rows) * limit // rows) % limit
            trial = trial._replace(chosen={source: starts.astype(_INDEX).reshape(source.type.shape)})
        return trial


def join(left: Side, right: Side) -> tuple[JointGraph, list[Pair]]:
    """The model's constants are exact. So a constant of the module is noise only by its own rounding."""
    wide = [replace(WideSide.of(side, side), precisions=[_FLOAT32]) for side in (left, right)]
    results = zip(*(each.graph.results for each in wide), strict=True)
    return JointGraph(wide[0], wide[1]), [Pair(f"result {index}", *both) for index, both in enumerate(results)]


class _Inputs:
    """The start of a graph: its sources, and a value for each port that the stage or its reference uses."""

    def __init__(self, pair: StagePair, flax_graph: Graph) -> None:
        self._signature = signature = pair.reference.signature
        self.builder, self.sources, self.ports = Builder(pair.graph.module), list[Source](), dict[Source, Port]()
        self._taken: dict[Hashable, Value] = {}
        taken = zip(signature.arguments, flax_graph.arguments[1:], strict=True)
        ports = dict.fromkeys([*pair.ports, *(port for port, each in taken if each in flax_graph.users)])
        self.values = {
            port: self._free(port, pair.stage.layer) for port in ports if port.is_weight or port.role in _FREE
        }
        self.values |= {port: self._number(port) for port in ports if port.role in _NUMBERS}
        if derived := tuple(port for port in ports if port not in self.values):
            self.values |= zip(derived, self._derived(derived, pair.graph), strict=True)

    def take(self, key: Hashable, source: Source) -> Value:
        if key not in self._taken:
            self.sources.append(source)
            self._taken[key] = self.builder.argument(source.type)
        return self._taken[key]

    def _free(self, port: Port, first_layer: int | None) -> Value:
        port_in_model = absolute(port, first_layer)
        source = Source(port_in_model.name, wider(port.type, _FLOAT32), is_activation=not port.is_weight, is_input=True)
        if port.role == "tokens":
            source.domain = Domain("tokens", min(self._signature.config.vocab_size, jnp.iinfo(port.type.dtype).max + 1))
        self.ports[source] = port_in_model
        return self.take(port, source)

    def _number(self, port: Port) -> Value:
        array = assumed_value(self._signature, port).astype(_FLOAT32).ravel()
        return self.take((port.role, array.tobytes()), _own(port.name, array))

    def _derived(self, ports: tuple[Port, ...], beside: Graph) -> list[Value]:
        signature, builder = self._signature, self.builder
        rows = signature.batch if signature.has_positions_per_row else 1
        choices = max((port.type.size for port in ports if port.role == "logit_position"), default=1)
        given = [self._index("start", signature.starts, rows), self._index("choice", range(signature.length), choices)]
        for port in (each for each in ports if each.role in ROPE_ROLES):
            for name, array in zip(
                ("cosines", "sines"), cosines_and_sines(signature, port, signature.starts[-1]), strict=True
            ):
                given.append(self.take((name, port.rope, array.shape), _own(name, array)))
        graph = straight_graph(parse_module(_lowered(signature, ports, tuple(x.type for x in given)), beside.context))
        values = dict(zip(graph.arguments, given, strict=True))
        builder.origin = Origin(0)  # They are on no line of the module.
        for node in graph.nodes:
            values.update(zip(node.results, builder.copy(node, [values[x] for x in node.operands]), strict=True))
        return [values[each] for each in graph.results]

    def _index(self, name: str, numbers: range, count: int) -> Value:
        """Several numbers always begin at 0."""
        if len(numbers) == 1:
            return self.builder.constant(np.array(numbers[0], _INDEX), (count,))
        return self.take(
            name, Source(name, TensorType((count,), _INDEX), is_input=True, domain=Domain(name, len(numbers)))
        )


def _own(name: str, array: np.ndarray) -> Source:
    return Source(name, TensorType(array.shape, array.dtype), partial(np.asarray, array), is_own=True)


@lru_cache(maxsize=64)
def _lowered(signature: Signature, ports: tuple[Port, ...], types: tuple[TensorType, ...]) -> str:
    def values(start: jax.Array, choice: jax.Array, *tables: jax.Array) -> list[jax.Array]:
        numbers = iter(tables)
        return [
            as_rope_table(signature, port, next(numbers), next(numbers))
            if port.role in ROPE_ROLES
            else assumed_value(signature, port, start, choice)
            for port in ports
        ]

    return lower_function(values, types)


def _factored_axis(signature: Signature, port: Port | None) -> int | None:
    """The axis along which `low_rank` factors this matrix, or None if it is drawn whole."""
    if not port or port.part or port.type.size < _LARGE or is_quantised_type(port.type):
        return None
    shape = weight_shape(signature, port) or ()
    axes = [axis for axis, size in enumerate(port.type.shape) if size == signature.config.hidden_size]
    return axes[-1] if axes and len(shape) == 2 else None
