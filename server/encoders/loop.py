"""An encoder's queue, and the thread that fills each step with texts from all the requests in it."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import numpy as np

from server import logs
from server.encoders.runner import TextRunner
from server.encoders.texts import Text
from server.engine.metrics import EncoderMetrics
from server.engine.request import GenerationError, QueueFullError, UnavailableError
from server.engine.scheduling.timeshare import Timeshare
from server.engine.step_thread import StepThread

logger = logging.getLogger("hloserve")

MAX_HELD_TEXTS = 32_768  # Of all requests together. It bounds the memory for their tokens and their vectors.
_CONTENDED_SHARE = 8  # Steps shrink by this while another model is busy, so that its stream of tokens stays even.


@dataclass(eq=False)
class Job:
    texts: Sequence[Text]
    request_id: str | None = field(default_factory=logs.request_id.get)
    submitted_at: float = field(default_factory=time.monotonic)
    scheduled: int = 0  # How many of the texts have been put in a step.
    vectors: list[np.ndarray] = field(default_factory=list)
    future: Future[list[np.ndarray]] = field(default_factory=Future)

    def end(self, error: GenerationError | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # Its client has gone, or it has failed already.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.vectors)


class EncoderLoop(StepThread):
    """An encoder's queue and thread. Other threads may call only `submit`, `stop` and `abandon`."""

    def __init__(self, runner: TextRunner, capacity: int, model: str, timeshare: Timeshare) -> None:
        self._runner, self.capacity = runner, capacity
        self._jobs: deque[Job] = deque()
        self.metrics = EncoderMetrics(model, self._waiting_texts)
        super().__init__("encoder", timeshare)

    def submit(self, texts: Sequence[Text]) -> Future[list[np.ndarray]]:
        """Queues texts to be embedded. Cancelling the future drops the texts that have not run yet."""
        with self._changed:
            if not self.is_running:
                raise UnavailableError("the encoder has stopped")
            self._drop_ended()
            if len(self._jobs) >= self.capacity:
                raise QueueFullError(f"the model is at its limit of {self.capacity} requests; try again shortly")
            if sum(len(job.texts) for job in self._jobs) + len(texts) > MAX_HELD_TEXTS:
                raise QueueFullError(f"the model is at its limit of {MAX_HELD_TEXTS:,} texts; try again shortly")
            self._jobs.append(job := Job(texts))
            self._changed.notify()
        return job.future

    def _fail_all(self, reason: str, kind: type[GenerationError]) -> None:
        with self._changed:
            for job in self._jobs:
                job.end(kind(reason))

    def _waiting_texts(self) -> int:
        with self._changed:
            return sum(len(job.texts) - job.scheduled for job in self._jobs if not job.future.done())

    def _drop_ended(self) -> None:
        self._jobs = deque(job for job in self._jobs if not job.future.done())

    def _has_work(self) -> bool:
        self._drop_ended()
        return bool(self._jobs)

    def _schedule(self) -> list[tuple[Job, Text]]:
        """Takes a text from each request in turn, until the next one does not fit. That one begins the next step."""
        room = self._runner.step_tokens // (_CONTENDED_SHARE if self._timeshare.is_contended else 1)
        chosen: list[tuple[Job, Text]] = []
        with self._changed:
            self._drop_ended()
            passed = 0  # Requests in a row that had no text left.
            while passed < len(self._jobs):
                job = self._jobs[0]
                if job.scheduled < len(job.texts):
                    text = job.texts[job.scheduled]
                    if (room := room - len(text.tokens)) < 0 and chosen:
                        break
                    chosen.append((job, text))
                    job.scheduled, passed = job.scheduled + 1, 0
                else:
                    passed += 1
                self._jobs.rotate(-1)
        return chosen

    def _step(self) -> None:
        if not (chosen := self._schedule()):
            return
        jobs, texts = dict.fromkeys(job for job, _ in chosen), [text for _, text in chosen]
        waits = [time.monotonic() - job.submitted_at for job in jobs if not job.vectors]
        self.metrics.record_step([len(text.tokens) for text in texts], len(jobs), waits)
        try:
            vectors = self._runner.run(texts)
        except Exception as error:
            ids = ",".join(job.request_id for job in jobs if job.request_id)
            logger.exception("A step failed", extra={"request_id": ids})
            for job in jobs:
                job.end(GenerationError(f"a step failed: {error}"))
            return
        for (job, _), vector in zip(chosen, vectors, strict=True):
            job.vectors.append(vector)
            if not np.isfinite(vector).all():
                job.end(GenerationError(f"the model's output for text {len(job.vectors) - 1} is not finite"))
            elif len(job.vectors) == len(job.texts):
                job.end()
