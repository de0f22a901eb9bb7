"""Runs the whole module beside the whole Flax model, a stage at a time, so that neither has to fit in memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hlo.compare.probes import TRIALS, Probe
from hlo.compare.trials import NOISE_MARGIN
from hlo.ir.graph import WRITES, Value
from hlo.ir.passes.widen import wider
from hlo.ir.slice import on_cpu
from hlo.verify.assumed import assumed_value
from hlo.verify.compare.reference import StagePair
from hlo.verify.compare.stages import StageComparison
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding, absolute
from hlo.verify.recognise.stages import Fingerprints, Stage
from hlo.verify.report.record import Comparison, Report
from hlo.verify.runner import Runner, largest_float_error
from hlo.verify.signature import CACHE_OF, CACHE_ROLES, Port
from hloserve.checkpoints.progress import with_progress

_TOLERANCE = 5e-5  # What float32 may lose in one stage, beside what its quick run showed.


class _Programs(NamedTuple):
    """A stage and its reference, compiled."""

    pair: StagePair
    own: Runner
    flax: Runner
    tolerance: float


def run_end_to_end(binding: Binding, weight_of: Callable[[Port], np.ndarray] | None, report: Report) -> None:
    """Runs both models from the tokens to the logits, each on its own residual stream, and compares every stage.

    Without `weight_of`, the weights are random.
    """
    signature, programs = binding.signature, dict[Stage, _Programs]()
    for group in binding.group(binding.stages, Fingerprints()):
        pair = StagePair(binding, group[0], _cache_writes(binding, group[0]))
        own, flax = (Runner(each, np.float32 if binding.is_widened else None) for each in (pair.graph, pair.flax_graph))
        tolerance = _TOLERANCE + NOISE_MARGIN * StageComparison(pair).error
        programs.update(dict.fromkeys(group, _Programs(pair, own, flax, tolerance)))
    arguments = dict(zip(signature.arguments, binding.flow.graph.arguments, strict=True))

    def value_of(port: Port) -> np.ndarray:
        if port.is_weight and weight_of:
            return weight_of(port)
        if not port.is_weight and port.role not in ("tokens", *CACHE_ROLES):
            return assumed_value(signature, port, signature.starts[-1], signature.length // 3)
        probe = Probe(binding.flow.graph, arguments[port], is_activation=not port.is_weight)
        return probe.draw(port.name, TRIALS[0], wider(port.type, np.float32))

    own_stream: list[np.ndarray] = []
    flax_stream = np.zeros((signature.batch, signature.length, signature.config.hidden_size), np.float32)
    variance = 0.0
    for stage in with_progress(binding.stages, "Running end to end"):
        pair, own, flax, tolerance = programs[stage]
        arrays = {port: on_cpu(value_of(absolute(port, stage.layer))) for port in pair.reference.signature.arguments}
        actual = own([*own_stream, *(arrays[port] for port in pair.ports)])
        flax_stream, *expected = flax([flax_stream, *arrays.values()])
        own_stream = actual[: len(stage.output)]
        expected = [*(flax_stream[tile] for tile in pair.tiles(flax_stream.shape, stage.output)), *expected]

        variance += tolerance**2  # The stages' roundings are independent.
        error, tolerance = largest_float_error(actual, expected), math.sqrt(variance)
        report.end_to_end.append(Comparison(stage.name, [] if stage.layer is None else [stage.layer], error, tolerance))
        if error > tolerance:
            message = "each stage agrees by itself, but end to end the two models have drifted apart by here"
            finding = Finding(message=message, part=stage.name, layer=stage.layer, line=stage.nodes[-1].line)
            raise MismatchError(replace(finding, error=error, tolerance=tolerance))


def _cache_writes(binding: Binding, stage: Stage) -> dict[Value, Port]:
    """The last write to each cache, whether or not the module returns it."""
    caches = {(port.role, port.layer): port for port in binding.signature.find(*CACHE_ROLES)}
    writes = {}
    for node in stage.nodes:
        if node.name in WRITES and (place := binding.places.get(node)) and place.after:
            port = caches.get((CACHE_OF.get(place.after.name), place.block.layer))
            if port and port.type.shape == node.result.shape:
                writes[port] = node.result
    return {value: port for port, value in writes.items()}
