"""A module behind the Open Inference Protocol."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram

from hlo.formats.inputs import Arrays, match_inputs
from hlo.run import budget
from hlo.run.executable import Executable
from hlo.run.indices import ValidIndices, check_indices
from hlo.run.model import Model
from hloserve.model.errors import InputError, OutOfMemoryError
from server.engine.metrics import SECONDS, SIZES
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.request import GenerationError, UnavailableError
from server.engine.scheduling.timeshare import Timeshare
from server.modules.batch_axis import BatchAxis
from server.modules.worker import Reply, Task, Worker


class SequenceStep(NamedTuple):
    """A request's place in a sequence of them, over which a model's state is kept."""

    key_index: int | None  # Of its API key. Each key has its own sequences, and its own limit on their number.
    sequence: int | str
    is_first: bool
    is_last: bool


class RunTimeoutError(GenerationError):
    """The request's own run has taken too long."""


class ModuleMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, labelnames=["model"], registry=self.registry)
        histogram = partial(Histogram, labelnames=["model"], registry=self.registry)
        self._requests = counter("hloserve_infer_requests", "Requests that a module ran.")
        self._runs = counter("hloserve_infer_runs", "Runs that they shared.")
        self._queue = histogram("hloserve_infer_queue_seconds", "From submission to the run.", buckets=SECONDS)
        self._rows = histogram("hloserve_infer_run_rows", "Rows of requests in a run.", buckets=SIZES)

    def recorder(self, model: str) -> Callable[[list[Task]], None]:
        """Records each run of one model as it begins."""
        requests, runs = self._requests.labels(model), self._runs.labels(model)
        queue, rows = self._queue.labels(model), self._rows.labels(model)

        def record(tasks: list[Task]) -> None:
            runs.inc()
            requests.inc(len(tasks))
            rows.observe(sum(task.rows for task in tasks))
            for task in tasks:
                queue.observe(time.monotonic() - task.submitted_at)

        return record


class ServedModel:
    """One model of the protocol, with its queue, its batching and the state of its sequences."""

    def __init__(
        self, name: str, model: Model, axis: int | None, options: Options, metrics: ModuleMetrics, share: Timeshare
    ) -> None:
        self.name, self.model, self.inputs, self.outputs = name, model, model.inputs, model.outputs
        self._max_batch = options.max_batch or DEFAULT_BATCH
        self._batch = None if axis is None else BatchAxis(model, axis, self._max_batch)
        if self._batch:
            self._batch.check()
            self.inputs = self._batch.with_any_rows(model.inputs, are_inputs=True)
            self.outputs = self._batch.with_any_rows(model.outputs, are_inputs=False)
        self._index_ranges: dict[Executable, dict[str, ValidIndices]] = {}  # Found at the first request.
        self._states: defaultdict[int | None, OrderedDict[int | str, Arrays]] = defaultdict(OrderedDict)  # By key.
        capacity = self._batch.capacity if self._batch and self._batch.is_proved else 1
        self.worker = Worker(capacity, options.max_queue, metrics.recorder(name), share)

    async def infer(self, given: Arrays, step: SequenceStep | None, timeout: float) -> Arrays:
        """Queues a request and returns its outputs. `timeout` limits each run, not the time in the queue."""
        if overdue := self.overdue(timeout):
            raise UnavailableError(overdue)
        executable, arrays, finish = self.model.job(match_inputs(self.inputs, given, self.model.unused))
        if executable not in self._index_ranges:
            self._index_ranges[executable] = await asyncio.to_thread(executable.index_ranges)
        check_indices(self._index_ranges[executable], arrays)
        task = Task(partial(self._run, executable, step), arrays)
        if self._batch:
            task.rows, task.key = self._batch.rows(arrays), (executable, self._batch.key(arrays))
        result = asyncio.wrap_future(self.worker.submit(task))
        try:
            while not result.done():
                if overdue := self.overdue(timeout):
                    raise (RunTimeoutError if task.future.running() else UnavailableError)(overdue)
                await asyncio.wait([result], timeout=timeout - self.worker.busy_seconds)
        finally:
            result.cancel()
        return finish(result.result())

    def overdue(self, timeout: float) -> str | None:
        """The error message if the current run has passed `timeout`.

        XLA cannot be interrupted, so such a run holds its model until it ends by itself.
        """
        if self.worker.busy_seconds < timeout:
            return None
        return f"a run of {self.name} has not ended within the --infer-timeout of {timeout:g} s"

    def _run(self, executable: Executable, step: SequenceStep | None, requests: list[Arrays]) -> Sequence[Reply]:
        if self._batch:
            return _run_together(self._batch, executable, requests)
        states = [slot.name for slot in self.inputs if slot.is_state]
        outputs = executable({**self._state(step if states else None), **requests[0]}).outputs
        if step and states:
            sequences = self._states[step.key_index]
            sequences.pop(step.sequence, None)
            if not step.is_last:
                sequences[step.sequence] = {name: outputs[name] for name in states}
            if len(sequences) > self._max_batch:
                sequences.popitem(last=False)
        return [{name: each if name in states else np.asarray(each) for name, each in outputs.items()}]

    def _state(self, step: SequenceStep | None) -> Arrays:
        if not step or step.is_first:
            return {}
        if step.sequence not in (sequences := self._states[step.key_index]):
            raise InputError(
                f"sequence {step.sequence!r:.80} has not started, has ended, or made way for {self._max_batch} "
                "newer ones; send it again with sequence_start"
            )
        return sequences[step.sequence]


def _run_together(batch: BatchAxis, executable: Executable, requests: list[Arrays]) -> Sequence[Reply]:
    """Runs requests as one batch, or in halves if they do not fit in memory together."""
    try:
        with budget.HOST.claim(batch.bytes_to_join(requests), "a batch"):
            joined = batch.join(requests)
        return batch.split(executable(joined).outputs, requests)
    except OutOfMemoryError as error:
        if len(requests) == 1:
            return [error.with_traceback(None)]  # Its frames hold the tensors.
    joined, half = {}, len(requests) // 2
    return [*_run_together(batch, executable, requests[:half]), *_run_together(batch, executable, requests[half:])]
