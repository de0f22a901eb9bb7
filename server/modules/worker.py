"""One model's queue, and the thread that runs it."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from hlo.formats.inputs import Arrays
from server.engine.request import QueueFullError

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


class Worker:
    """A thread that takes batches of up to `capacity` rows from a queue, and runs them."""

    def __init__(self, capacity: int, max_queue: int, on_run: Callable[[list[Task]], None]) -> None:
        self._capacity, self._max_queue, self._on_run = capacity, max_queue, on_run
        self._run_began: float | None = None
        self._waiting: list[Task] = []
        self._changed, self._is_running = threading.Condition(), True
        self._expected, self._deadline = 0, 0.0
        self._thread = threading.Thread(target=self._run, name="hloserve-module", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        """How long the current run has taken so far."""
        began = self._run_began
        return time.monotonic() - began if began else 0.0

    def submit(self, task: Task) -> Future[Arrays]:
        with self._changed:
            self._waiting = [each for each in self._waiting if not each.future.cancelled()]
            if len(self._waiting) >= self._max_queue + self._capacity:
                raise QueueFullError(f"{len(self._waiting)} requests are waiting for this model; try again shortly")
            self._waiting.append(task)
            self._changed.notify()
        return task.future

    def stop(self, seconds: float) -> bool:
        """Stops the thread. Returns False if a run is still going after `seconds`."""
        with self._changed:
            self._is_running = False
            self._changed.notify()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while tasks := self._next_batch():
            self._run_batch(tasks)
            tasks.clear()  # Or their tensors would be held until the next request comes.

    def _run_batch(self, tasks: list[Task]) -> None:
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
        """Waits for the next tasks that can share a run. Empty once the worker is stopped.

        A lone client never waits for others. Several do, briefly, or they would end up taking turns in half batches.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._is_running)
            self._changed.wait_for(
                lambda: len(self._waiting) >= self._expected, max(0.0, self._deadline - time.monotonic())
            )
            tasks: list[Task] = []
            rows = 0
            for task in self._waiting if self._is_running else ():
                if not tasks or (task.key == tasks[0].key and rows + task.rows <= self._capacity):
                    tasks.append(task)
                    rows += task.rows
            self._waiting = [task for task in self._waiting if task not in tasks]
            return tasks
