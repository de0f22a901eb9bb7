"""One model's queue, and the thread that runs it."""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from hlo.formats.inputs import Arrays
from server.engine.request import GenerationError, QueueFullError, UnavailableError
from server.engine.scheduling.timeshare import Timeshare
from server.engine.step_thread import StepThread

_PATIENCE = 0.5  # Of the last run's time. Clients that were in it are then about to send again.
_LONGEST_WAIT = 0.02

Reply = Arrays | Exception  # For one request of a run.


@dataclass(eq=False)
class Task:
    """One request in the queue. Tasks with equal keys can share a run, and any one's `run` serves them all."""

    run: Callable[[list[Arrays]], Sequence[Reply]]
    arrays: Arrays
    key: Hashable = field(default_factory=object)
    rows: int = 1
    submitted_at: float = field(default_factory=time.monotonic)
    future: Future[Arrays] = field(default_factory=Future)


class Worker(StepThread):
    """A thread that takes batches of up to `capacity` rows from a queue, and runs them."""

    longest_turn = 0.5  # A run cannot be cut into steps, and may have to compile first.

    def __init__(self, capacity: int, max_queue: int, on_run: Callable[[list[Task]], None], share: Timeshare) -> None:
        self._capacity, self._max_queue, self._on_run = capacity, max_queue, on_run
        self._run_began: float | None = None
        self._waiting: list[Task] = []
        self._expected, self._deadline = 0, 0.0
        super().__init__("module", share)

    @property
    def busy_seconds(self) -> float:
        """How long the current run has taken so far."""
        began = self._run_began
        return time.monotonic() - began if began else 0.0

    def submit(self, task: Task) -> Future[Arrays]:
        with self._changed:
            if not self.is_running:
                raise UnavailableError("the module has stopped")
            self._waiting = [each for each in self._waiting if not each.future.cancelled()]
            if len(self._waiting) >= self._max_queue + self._capacity:
                raise QueueFullError(f"{len(self._waiting)} requests are waiting for this model; try again shortly")
            self._waiting.append(task)
            self._changed.notify()
        return task.future

    def _fail_all(self, reason: str, kind: type[GenerationError]) -> None:
        with self._changed:
            tasks, self._waiting = self._waiting, []
        for task in tasks:
            if task.future.set_running_or_notify_cancel():
                task.future.set_exception(kind(reason))

    def _has_work(self) -> bool:
        """A lone client never waits for others. Several do, briefly, or they would take turns in half batches."""
        if 0 < len(self._waiting) < self._expected:
            self._timeshare.rest(self)
            patience = max(0.0, self._deadline - time.monotonic())
            self._changed.wait_for(lambda: len(self._waiting) >= self._expected, patience)
        return bool(self._waiting)

    def _step(self) -> None:
        if not (tasks := self._next_batch()):
            return
        self._run_began = start = time.monotonic()
        live = [task for task in tasks if task.future.set_running_or_notify_cancel()]
        if live:
            self._on_run(live)
        try:
            results: Sequence = live[0].run([task.arrays for task in live]) if live else []
        except Exception as error:
            results = [error] * len(live)
        self._run_began, now = None, time.monotonic()
        self._expected = min(self._capacity // tasks[0].rows, len(tasks) + len(self._waiting))
        self._deadline = now + min(_LONGEST_WAIT, _PATIENCE * (now - start))
        for task, result in zip(live, results, strict=True):
            (task.future.set_exception if isinstance(result, Exception) else task.future.set_result)(result)

    def _next_batch(self) -> list[Task]:
        """The first task, and those that can share its run."""
        with self._changed:
            tasks: list[Task] = []
            rows = 0
            for task in self._waiting:
                if not tasks or (task.key == tasks[0].key and rows + task.rows <= self._capacity):
                    tasks.append(task)
                    rows += task.rows
            self._waiting = [task for task in self._waiting if task not in tasks]
            return tasks
