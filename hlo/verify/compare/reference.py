"""A stage of the module, and the same blocks of the jit-lowered Flax model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import jax
import numpy as np

from hlo.formats.read import parse_module
from hlo.ir.graph import Graph, Value
from hlo.ir.patterns import behind
from hlo.ir.tensors import TensorType
from hlo.ir.views import RESHAPES
from hlo.verify.compare.constants import as_meant, lift_rope
from hlo.verify.flax_model import FlaxModel, lower_function
from hlo.verify.recognise.bind import Binding, relative
from hlo.verify.recognise.plain import make_plain, straight_graph
from hlo.verify.recognise.stages import Fingerprints, Stage, Stream
from hlo.verify.runner import extract
from hlo.verify.signature import SHARED_ROLES, BlockKind, Port, Signature
from hloserve.model.dense_experts import DenseExperts
from hloserve.model.kernels.xla import XlaLinear


@dataclass(frozen=True)
class Reference:
    """Some blocks of the Flax model. The stream and the arguments go in; the stream and the results come out."""

    signature: Signature  # With only these blocks' layers, numbered from 0.
    blocks: tuple[tuple[BlockKind, int | None], ...]  # Each with its layer.
    runs_all_experts: bool = False

    @property
    def stream(self) -> TensorType:
        signature = self.signature
        return TensorType((signature.batch, signature.length, signature.config.hidden_size), np.dtype(np.float32))

    def graph(self, beside: Graph) -> Graph:
        return make_plain(straight_graph(parse_module(_lowered(self), beside.context)), can_split=False).graph


@lru_cache(maxsize=64)
def _lowered(reference: Reference) -> str:
    signature, linear = reference.signature, DenseExperts() if reference.runs_all_experts else XlaLinear()

    def stage(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        model = FlaxModel(signature, dict(zip(signature.arguments, arrays, strict=True)), linear)
        for kind, layer in reference.blocks:
            x = model.run(kind, layer, x)
        return [x, *(model.result(port, x) for port in signature.results)]

    return lower_function(stage, [reference.stream, *(port.type for port in signature.arguments)])


class StagePair:
    """One stage of a module beside its reference. The stage's `graph` takes the stream, and then its `ports`."""

    def __init__(self, binding: Binding, stage: Stage, extra: Mapping[Value, Port] = {}) -> None:
        """`extra` has further values to compare, and what each of them is."""
        self.binding, self.stage, signature, first = binding, stage, binding.signature, stage.layer or 0
        results = {each: binding.result_port(each) for each in stage.results if not _is_copy(each, stage.output[0])}
        results = {value: relative(port, first) for value, port in (results | dict(extra)).items()}
        blocks = tuple((each.kind, None if each.layer is None else each.layer - first) for each in stage.blocks)
        layers = signature.config.layers[first : first + 1 + max(layer or 0 for _, layer in blocks)]
        own = replace(signature, config=replace(signature.config, layers=layers), results=tuple(results.values()))

        self.graph = extract(binding.flow.graph, [*stage.stream, *stage.arguments], [*stage.output, *results])
        self.ports = [relative(binding.port(each), first) for each in stage.arguments]
        self.graph = as_meant(self.graph, own, is_widened=binding.is_widened)
        for rope in own.config.ropes if "attention" in stage.name else ():
            self.graph, lifted = lift_rope(self.graph, own, rope, is_widened=binding.is_widened)
            self.ports += lifted
        shared = [port for port in signature.arguments if port.role in SHARED_ROLES]
        self.reference = Reference(replace(own, arguments=tuple(sorted({*self.ports, *shared}, key=repr))), blocks)

    @cached_property
    def flax_graph(self) -> Graph:
        return self.reference.graph(self.graph)

    @cached_property
    def is_identical(self) -> bool:
        """Whether the stage has exactly the operations of its reference."""
        fingerprints, streams = Fingerprints(), range(len(self.stage.stream))
        numbers = []
        # An input stands for its port, or for its index in the stream.
        sides = (self.flax_graph, [0, *self.reference.signature.arguments]), (self.graph, [*streams, *self.ports])
        for graph, meanings in sides:
            found = fingerprints.of(graph.nodes, dict(zip(graph.arguments, meanings, strict=True)))
            numbers.append([found[each] for each in graph.results])
        return numbers[0] == numbers[1]

    def tiles(self, shape: Sequence[int], stream: Stream) -> list[tuple[slice, ...]]:
        """What each of these values holds of the stream or the logits. Devices have their tiles in order."""
        is_whole = not stream or stream[0].type.size == np.prod(shape)
        counts = [1] * len(shape) if is_whole else self.binding.sizes.stream_tiles(stream[0].shape) or ()
        sizes = [size // count for size, count in zip(shape, counts, strict=True)]
        tiles = [tuple(slice(x * n, (x + 1) * n) for x, n in zip(at, sizes, strict=True)) for at in np.ndindex(*counts)]
        return [tile for tile in tiles for _ in range(len(stream) // len(tiles))]


def _is_copy(value: Value, of: Value) -> bool:
    return behind(value, RESHAPES) is behind(of, RESHAPES)
