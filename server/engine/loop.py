"""The engine's one thread: schedule, run, deliver."""

import logging
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from hloserve.model.device_sampling import Draw
from hloserve.model.errors import InputError
from server.engine.generation import Generation
from server.engine.metrics import Metrics
from server.engine.request import GenerationError, LateInputError, QueueFullError, UnavailableError
from server.engine.runners.runner import Launched, Runner
from server.engine.scheduling.scheduler import Chunk, Scheduler, Sequence
from server.engine.scheduling.timeshare import Timeshare
from server.engine.speculation.drafter import Drafter
from server.engine.step_thread import StepThread

logger = logging.getLogger("hloserve")


class _Part(NamedTuple):
    """A request's part of a step."""

    generation: Generation
    chunk: Chunk
    first_row: int  # Of the step's logits.


class Loop(StepThread):
    """The engine's thread. `submit`, `stop` and `abandon` may be called from any other; the rest is its own."""

    def __init__(self, runner: Runner, max_queue: int, model: str, timeshare: Timeshare) -> None:
        self._runner = runner
        self.capacity = runner.limits.max_batch + max_queue
        self.scheduler = Scheduler.within(self._runner.limits)
        self._drafter = Drafter(runner.draft, runner.limits) if runner.draft else None
        self._generations: dict[Sequence, Generation] = {}
        self._arrivals: deque[Generation] = deque()
        self._ahead: Launched | None = None  # The next step, if it is running already.
        self.metrics = Metrics(model, lambda: self.scheduler)
        super().__init__("engine", timeshare)

    def submit(self, generations: list[Generation]) -> None:
        """Queues all of the requests, or none."""
        with self._changed:
            if not self.is_running:
                raise UnavailableError("the engine has stopped")
            if len(generations) > self.capacity:
                raise InputError(f"{len(generations)} choices are more than the {self.capacity} that this server holds")
            unfinished = sum(not each.outcome for each in (*list(self._generations.values()), *self._arrivals))
            if unfinished + len(generations) > self.capacity:
                raise QueueFullError(f"the server is at its limit of {self.capacity} requests; try again shortly")
            self._arrivals += generations
            self._changed.notify()

    def _fail_all(self, reason: str, kind: type[GenerationError]) -> None:
        for generation in (*list(self._generations.values()), *list(self._arrivals)):
            generation.fail(reason, kind)

    def _has_work(self) -> bool:
        for generation in [each for each in self._generations.values() if each.outcome]:
            self.metrics.record_end(generation)  # Before the gauges show that it has gone.
            self.scheduler.remove(generation.sequence)
            del self._generations[generation.sequence]
        while self._arrivals:
            generation = self._arrivals.popleft()
            self._generations[generation.sequence] = generation
            self.scheduler.add(generation.sequence)
        return bool(self._generations)

    def _step(self) -> None:
        if chunks := self._ahead.chunks if self._ahead else self._schedule():
            self._ahead = self._run_chunks(chunks, self._ahead)

    def _schedule(self) -> list[Chunk]:
        if self._drafter and not self.scheduler.may_admit:
            try:
                self._drafter.draft(self._running())
            except Exception:  # The output does not depend on it, so no request has to fail.
                logger.exception("The draft model failed, and is no longer used")
                self._drafter = None
        return self.scheduler.schedule()

    def _running(self) -> list[Generation]:
        return [self._generations[sequence] for sequence in self.scheduler.running]

    def _run_chunks(self, chunks: Collection[Chunk], step: Launched | None) -> Launched | None:
        """Delivers a step, which may be running already. Returns the next, if that could be started meanwhile.

        A device is told how to choose a step's tokens only after the step before has been delivered. It is then still
        computing the logits, so penalties and grammars can depend on the newest token without making it wait.
        """
        parts, row = [], 0
        for chunk in chunks:
            if generation := self._generations.get(chunk.sequence):  # One may have ended meanwhile.
                parts.append(_Part(generation, chunk, row))
            row += chunk.logits
        tokens, started = sum(len(chunk.tokens) for chunk in chunks), time.perf_counter()
        self.metrics.record_step(tokens, len(chunks), [part.generation for part in parts])
        try:
            step, ahead = step or self._runner.launch(list(chunks)), None
            if self._runner.chooses_tokens:
                self._runner.choose(step, self._draws(parts))
                ahead = self._launch_ahead(chunks)
            step.wait()
        except Exception as error:
            ids = ",".join(part.generation.request_id for part in parts if part.generation.request_id)
            logger.exception("A step failed", extra={"request_id": ids})
            self._recover(chunks, error)
            return None
        seconds = time.perf_counter() - started
        self._deliver(step, parts)
        if self._drafter:
            self._drafter.record_step(tokens, seconds)
        return ahead

    def _draws(self, parts: list[_Part]) -> dict[int, Draw]:
        draws: dict[int, Draw] = {}
        for generation, chunk, first_row in parts:
            try:
                draws |= generation.draws(chunk, first_row)
            except Exception as error:
                _fail(generation, error)
        return draws

    def _launch_ahead(self, chunks: Collection[Chunk]) -> Launched | None:
        if self._drafter and self._drafter.would_draft(self._running()):
            return None
        following = self.scheduler.follow(chunks)
        return self._runner.launch(following) if following else None

    def _deliver(self, step: Launched, parts: list[_Part]) -> None:
        generated = 0
        for generation, chunk, first_row in parts:
            if generation.outcome == "failed":
                continue
            length, source = len(chunk.sequence.tokens), generation.draft_source
            try:
                standing = generation.consume(chunk, step, first_row)
                self.scheduler.advance(chunk.sequence, standing)
                if chunk.end > length:
                    self.metrics.record_draft(source, chunk.end - length, chunk.start + standing - length)
            except Exception as error:
                _fail(generation, error)
            generated += len(chunk.sequence.tokens) - length
        self.metrics.generated_tokens.inc(generated)

    def _recover(self, chunks: Collection[Chunk], error: Exception) -> None:
        """Fails the step's requests. The KV cache is lost with the step, so the other requests are computed again."""
        for chunk in chunks:
            if generation := self._generations.get(chunk.sequence):
                generation.fail(f"a step failed: {error}")
        self._runner.recover()
        if self._drafter:
            self._drafter.forget_requests()
        self.scheduler = Scheduler.within(self._runner.limits)
        for sequence in self._generations:
            self.scheduler.add(sequence)


def _fail(generation: Generation, error: Exception) -> None:
    if isinstance(error, InputError):
        generation.fail(str(error), LateInputError)
    else:
        logger.error("A request failed: %s", error, extra={"request_id": generation.request_id})
        generation.fail(str(error))
