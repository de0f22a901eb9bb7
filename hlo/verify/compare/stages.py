"""Runs a stage of the module and the same blocks of the jit-lowered Flax model, and measures how far apart they are."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hlo.formats.read import parse_module
from hlo.ir.error import relative_error
from hlo.ir.graph import Graph, Value
from hlo.ir.slice import Slice, check_memory, on_cpu
from hlo.ir.tensors import TensorType
from hlo.verify import probes
from hlo.verify.flax_model import FlaxModel, lower_function, weight_shape
from hlo.verify.probes import Trial
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.plain import plain_graph
from hlo.verify.recognise.stages import Fingerprints, Stage
from hlo.verify.signature import ROPE_ROLES, SHARED_ROLES, Port, Signature

FLOAT32_TOLERANCE = 5e-5
_NARROW_ROUNDINGS = 6  # The tolerance of a 16-bit type, in units of its epsilon.
_TRIAL_BUDGET = 2e10  # Multiplications that a stage may spend on trials beyond those it needs.
_MAX_TRIALS = 12
_KIND_ROLES = {
    "embedding": {"embedding"},
    "attention": {"attention_norm", "wq", "wk", "wv", "bq", "bk", "bv", "wo", "keys", "values"},
    "feed-forward": {"ffn_norm", "w_gate", "w_up", "w_down"},
    "head": {"final_norm", "head"},
}


class Outcome(NamedTuple):
    """Of the trial that came closest to its tolerance, or first passed it."""

    error: float
    tolerance: float
    trial: Trial
    output: int  # 0 for the stream or the logits, then the stage's other results.

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def stage_error(actual: np.ndarray, expected: np.ndarray, precision: np.dtype) -> float:
    """Row by row, since the probes' rows are of every size. In 16 bits, single values are too noisy to judge."""
    return (
        relative_error(actual, expected, by_row=True, average=precision.itemsize < 4)
        if np.isfinite(expected).all()
        else np.inf
    )


def relative(port: Port, layer: int | None) -> Port:
    """The port as a stage that starts at `layer` sees it, so that all layers' stages look alike."""
    return port if port.layer is None else replace(port, layer=port.layer - (layer or 0))


@dataclass(frozen=True)
class Reference:
    """Some blocks of the Flax model: the stream and `ports` go in, the stream and `results` come out."""

    signature: Signature
    blocks: tuple[tuple[str, int | None], ...]
    ports: tuple[Port, ...]
    results: tuple[Port, ...]

    @classmethod
    def of(cls, signature: Signature, stage: Stage, results: list[Port]) -> "Reference":
        wanted = {(role, block.layer) for block in stage.blocks for role in _KIND_ROLES[block.kind]}
        if signature.config.tied_embeddings and ("head", None) in wanted:
            wanted.add(("embedding", None))
        ports = [port for port in signature.arguments if (port.role, port.layer) in wanted or port.role in SHARED_ROLES]
        first = stage.layer or 0
        return cls(
            signature,
            tuple((block.kind, None if block.layer is None else block.layer - first) for block in stage.blocks),
            tuple(sorted({relative(port, first) for port in ports}, key=repr)),
            tuple(relative(port, first) for port in results),
        )

    def lower(self) -> str:
        signature = self.signature

        def stage(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            model = FlaxModel(signature, dict(zip(self.ports, arrays, strict=True)))
            for kind, layer in self.blocks:
                x = model.run(kind, layer, x)
            return [x, *map(model.cache_result, self.results)]

        stream = TensorType((signature.batch, signature.length, signature.config.hidden_size), np.dtype(np.float32))
        return lower_function(stage, [stream, *(port.type for port in self.ports)])

    def trials(self) -> list[Trial]:
        signature, kinds = self.signature, [kind for kind, _ in self.blocks]
        tokens = signature.batch * signature.length
        if kinds == ["embedding"]:
            return [Trial(index) for index in range(min(64, -(-signature.config.vocab_size // tokens)))]
        large = [port for port in self.ports if probes.is_fixed(signature, port)]
        cost = sum(port.type.size * (tokens if weight_shape(signature, port) else signature.length) for port in large)
        count = max(2 if "attention" in kinds else 1, min(_MAX_TRIALS, int(_TRIAL_BUDGET / cost)))
        return [Trial(index) for index in range(count)] + [Trial(-2)] * (len(kinds) > 1)


class Inputs:
    """A stage's probes, with the large ones made only once."""

    def __init__(self, reference: Reference) -> None:
        self._signature = reference.signature
        self._fixed: dict[Hashable, jax.Array] = {}
        check_memory(3 * sum(port.type.size * 4 for port in reference.ports))

    def get(self, port: Port, trial: Trial) -> np.ndarray | jax.Array:
        if not probes.is_fixed(self._signature, port):
            return probes.argument(self._signature, port, trial, port.layer)
        if (port, trial.is_quiet) not in self._fixed:
            self._fixed[port, trial.is_quiet] = on_cpu(probes.argument(self._signature, port, trial, port.layer))
        return self._fixed[port, trial.is_quiet]


class StageRun:
    """One stage of a module beside its reference, under one set of conventions."""

    def __init__(
        self, binding: Binding, signature: Signature, stage: Stage, extra: Mapping[Value, Port] | None = None
    ) -> None:
        """`extra` has further values to compare, and what each of them is."""
        self.binding, self.signature, self.stage = binding, signature, stage
        results = {result: binding.result_port(result) for result in stage.results} | dict(extra or {})
        self.reference = Reference.of(signature, stage, list(results.values()))
        self.outputs = [stage.output, *results]
        arguments = stage.arguments()
        self.inputs: list[Value] = ([stage.stream] if stage.stream else []) + arguments
        self.ports: list = [relative(signature.arguments[each.index], stage.layer) for each in arguments]

    def meanings(self) -> dict[Value, Hashable]:
        return dict(zip(self.inputs, ["stream"] * bool(self.stage.stream) + self.ports, strict=True))

    def own_arrays(self, inputs: Inputs, trial: Trial) -> list:
        arrays = [inputs.get(port, trial) for port in self.ports]
        if stream := self.stage.stream:
            arrays.insert(0, self._stream(trial).reshape(stream.type.shape).astype(stream.type.dtype, copy=False))
        return arrays

    def flax_arrays(self, inputs: Inputs, trial: Trial) -> list:
        return [self._stream(trial), *(inputs.get(port, trial) for port in self.reference.ports)]

    def _stream(self, trial: Trial) -> np.ndarray:
        if not self.stage.stream:
            return np.zeros((self.signature.batch, self.signature.length, self.signature.config.hidden_size), "f4")
        return probes.stream(self.signature, trial).astype(self.binding.sizes.precision).astype(np.float32)

    def tolerance(self, trial: Trial) -> float:
        precision, signature = self.binding.sizes.precision, self.signature
        tolerance = (
            FLOAT32_TOLERANCE if precision.itemsize >= 4 else _NARROW_ROUNDINGS * float(jnp.finfo(precision).eps)
        )
        if not any(block.kind == "attention" for block in self.stage.blocks):
            return tolerance
        if not signature.find(*ROPE_ROLES):  # The last bit of a frequency is multiplied by the position.
            tolerance += 8 * float(np.finfo(np.float32).eps) * probes.positions(signature, trial).max()
        return float(tolerance * trial.gain**2)


class Comparer:
    """Keeps each reference's results, which serve every group of its kind and the round trip."""

    def __init__(self, context: ir.Context) -> None:
        self._context = context
        self._graphs: dict[Reference, Graph] = {}
        self._expected: dict[Reference, list[list[np.ndarray]]] = {}
        self._inputs: tuple[Reference, Inputs] | None = None

    def inputs(self, reference: Reference) -> Inputs:
        """Only the latest stage's are kept: all of a large model's would not fit."""
        if not self._inputs or self._inputs[0] != reference:
            self._inputs = reference, Inputs(reference)
        return self._inputs[1]

    def graph(self, reference: Reference) -> Graph:
        if reference not in self._graphs:
            self._graphs[reference] = plain_graph(parse_module(reference.lower(), self._context))
        return self._graphs[reference]

    def is_identical(self, run: StageRun) -> bool:
        """Whether the stage has exactly the operations of its reference, so that running it would show nothing."""
        graph, fingerprints = self.graph(run.reference), Fingerprints()
        flax = fingerprints.of(graph.nodes, dict(zip(graph.arguments, ["stream", *run.reference.ports], strict=True)))
        own = fingerprints.of(run.stage.nodes(), run.meanings())
        return [own[each] for each in run.outputs] == [flax[each] for each in graph.results]

    def compare(self, run: StageRun) -> Outcome:
        worst = None
        for outcome in self._outcomes(run):
            if not outcome.agrees:
                return outcome
            if not worst or outcome.error / outcome.tolerance > worst.error / worst.tolerance:
                worst = outcome
        assert worst
        return worst

    def _outcomes(self, run: StageRun) -> Iterator[Outcome]:
        inputs, trials = self.inputs(run.reference), run.reference.trials()
        own = Slice(run.inputs, run.outputs)
        if run.reference not in self._expected:
            graph = self.graph(run.reference)
            flax = Slice(graph.arguments, graph.results)
            self._expected[run.reference] = [flax(run.flax_arrays(inputs, trial)) for trial in trials]
        for trial, expected in zip(trials, self._expected[run.reference], strict=True):
            for index, pair in enumerate(zip(own(run.own_arrays(inputs, trial)), expected, strict=True)):
                yield Outcome(stage_error(*pair, run.binding.sizes.precision), run.tolerance(trial), trial, index)
