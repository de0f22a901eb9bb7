"""Runs the whole module beside the whole Flax model, a stage at a time, so that neither has to fit in memory."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from checkpoints.progress import with_progress
from hlo.ir.graph import Value
from hlo.ir.slice import Slice, on_cpu
from hlo.verify.compare.check import group_stages
from hlo.verify.compare.stages import Comparer, StageRun, stage_error
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.probes import Trial
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.flow import CACHE_WRITES
from hlo.verify.recognise.stages import Stage
from hlo.verify.report.record import Comparison, Report
from hlo.verify.signature import Port

TRIAL = Trial(0)


def run_end_to_end(binding: Binding, value_of: Callable[[Port], np.ndarray], report: Report) -> None:
    """Each side carries its own residual stream from the tokens to the logits."""
    signature, comparer = binding.signature, Comparer(binding.flow.graph.module.parsed.context)
    programs = {}
    for group in group_stages(binding):
        run = StageRun(binding, signature, group.stages[0], _cache_writes(binding, group.stages[0]))
        graph = comparer.graph(run.reference)
        compiled = run, Slice(run.inputs, run.outputs), Slice(graph.arguments, graph.results)
        programs.update(dict.fromkeys(group.stages, compiled))

    own_stream: list[np.ndarray] = []
    flax_stream = np.zeros((signature.batch, signature.length, signature.config.hidden_size), np.float32)
    variance = 0.0
    for stage in with_progress(binding.stages, "Running end to end"):
        run, own, flax = programs[stage]
        arrays = {
            port: on_cpu(value_of(port if port.layer is None else replace(port, layer=port.layer + (stage.layer or 0))))
            for port in {*run.ports, *run.reference.ports}
        }
        actual = own([*own_stream, *(arrays[port] for port in run.ports)])
        expected = flax([flax_stream, *(arrays[port] for port in run.reference.ports)])
        own_stream, flax_stream = actual[:1], expected[0]

        variance += run.tolerance(TRIAL) ** 2  # The stages' roundings are independent.
        error = max(stage_error(*pair, binding.sizes.precision) for pair in zip(actual, expected, strict=True))
        layers = [] if stage.layer is None else [stage.layer]
        report.end_to_end.append(Comparison(stage.name, layers, error, math.sqrt(variance)))
        if error > math.sqrt(variance):
            raise MismatchError(
                Finding(
                    message="each stage agrees by itself, but end to end the two models have drifted apart by here",
                    part=stage.name,
                    layer=stage.layer,
                    line=stage.output.node.line if stage.output.node else None,
                    error=error,
                    tolerance=math.sqrt(variance),
                )
            )


def _cache_writes(binding: Binding, stage: Stage) -> dict[Value, Port]:
    """The last write to each cache, whether or not the module returns it."""
    caches = {(port.role, port.layer): port for port in binding.signature.find("keys", "values")}
    writes = {}
    for node in stage.nodes():
        if node.name in CACHE_WRITES and (place := binding.places.get(node)):
            port = caches.get(({"wk": "keys", "wv": "values"}.get(str(place.after)), place.block.layer))
            if port and port.type.shape == node.results[0].type.shape:
                writes[port] = node.results[0]
    return {value: port for port, value in writes.items()}
