"""Compares a derived step with its module before it serves: through the scheduler, in chunks and in a mixed batch."""

from collections.abc import Sequence as Listed
from dataclasses import replace
from itertools import cycle

import numpy as np

from hlo.compile.incremental.reference import Expected
from hlo.ir.error import relative_error
from hloserve.checkpoints.checkpoint import DerivedModel
from hloserve.model.errors import InputError
from server.engine.options import Options
from server.engine.plan import make_plan
from server.engine.runners.peers import Peers
from server.engine.runners.runner import Runner
from server.engine.scheduling.scheduler import Scheduler, Sequence
from server.engine.startup.start import free_memory, kernels_for, start_runner

# Of a row's logits, as a share of their size: the worst row's in float32, and else the median row's.
_EXACT, _ROUNDED, _QUANTISED = 2e-3, 0.15, 0.8
# The tokens that each of three copies of the text gains from one step to the next.
_PACES = (37, 1, 1, 5), (1, 1, 1, 16), (3, 64)


def choose_precision(model: DerivedModel, tokens: int, asked: Options, peers: Peers) -> tuple[Options, float]:
    """The most exact weights for which there is room now, and the tolerance that goes with them."""
    device, memory = peers.devices[0], free_memory(peers)
    sizes = Options(threads=asked.threads, max_batch=len(_PACES), max_context=max(2, tokens))
    choices = [(replace(sizes, dtype="float32"), _EXACT)] if device.platform == "cpu" else []
    choices += [(sizes, _ROUNDED), (replace(sizes, quant=asked.quant), _QUANTISED)]
    fitting = (
        each for each in choices if not make_plan(model, each[0], memory, kernels_for(device, each[0])).shortfall
    )
    return next(fitting, choices[-1])


def compare_with_module(
    model: DerivedModel, text: list[int], expected: Listed[Expected], asked: Options, peers: Peers
) -> float | None:
    """Raises InputError if their logits differ. Returns the tolerance if a lack of memory made it a looser one."""
    options, tolerance = choose_precision(model, len(text), asked, peers)
    found = _logits(start_runner(replace(model, fingerprint=None), options, peers), text)
    errors = [
        min(relative_error(logits[at], row.logits) for at in row.positions) for logits in found for row in expected
    ]
    error = max(errors) if tolerance == _EXACT else float(np.median(errors))
    if not error <= tolerance:
        position = expected[int(np.argmax(np.greater(errors, tolerance))) % len(expected)].positions[0]
        raise InputError(f"the step that was derived from it differs from it by {error:.2g}, from token {position} on")
    strictest = _EXACT if peers.devices[0].platform == "cpu" else _ROUNDED
    return None if tolerance == strictest else tolerance


def _logits(runner: Runner, text: list[int]) -> list[list[np.ndarray]]:
    """The logits of each token, for each pace."""
    scheduler = Scheduler.within(runner.limits)
    sequences = [Sequence(text[: pace[0]], needs_all_logits=True) for pace in _PACES]
    paces = {sequence: cycle(pace) for sequence, pace in zip(sequences, _PACES, strict=True)}
    found: dict[Sequence, list[np.ndarray]] = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    while chunks := scheduler.schedule():
        rows = iter(runner.launch(chunks).logits)
        for sequence, _, tokens, count in chunks:
            found[sequence] += [next(rows).copy() for _ in range(count)]
            scheduler.advance(sequence, len(tokens))
            if sequence.computed == len(text):
                scheduler.remove(sequence)
            elif not sequence.uncomputed:
                sequence.tokens += text[sequence.computed :][: next(paces[sequence])]
    return list(found.values())
