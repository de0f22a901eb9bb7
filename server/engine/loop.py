"""The engine's one thread: schedule, run, deliver."""

import logging
import threading
from collections import deque
from collections.abc import Collection

from model.errors import InputError
from server.engine.generation import Generation
from server.engine.metrics import Metrics
from server.engine.request import GenerationError, LateInputError, QueueFullError, UnavailableError
from server.engine.runner import Launched, Runner
from server.engine.scheduler import Chunk, Scheduler, Sequence
from server.engine.timeshare import Timeshare

logger = logging.getLogger("hloserve")


class Loop:
    """`submit`, `stop` and `abandon` may be called from any thread; all else belongs to the loop's own."""

    def __init__(self, runner: Runner, max_queue: int, model: str, timeshare: Timeshare) -> None:
        self._runner, self._timeshare = runner, timeshare
        self.capacity = runner.limits.max_batch + max_queue
        self.scheduler = Scheduler.within(self._runner.limits)
        self._generations: dict[Sequence, Generation] = {}
        self._arrivals: deque[Generation] = deque()
        self._changed = threading.Condition()
        self.is_running = True
        self.metrics = Metrics(model, lambda: self.scheduler)
        self._thread = threading.Thread(target=self._run, name="hloserve-engine", daemon=True)
        self._thread.start()

    def submit(self, generations: list[Generation]) -> None:
        """All of them, or none."""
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

    def stop(self) -> None:
        self._end()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def abandon(self, reason: str, kind: type[GenerationError] = GenerationError) -> None:
        """Fails every request, without waiting for a step that may never end."""
        self._end()
        for generation in (*list(self._generations.values()), *list(self._arrivals)):
            generation.fail(reason, kind)

    def _end(self) -> None:
        with self._changed:
            self.is_running = False
            self._changed.notify()

    def _run(self) -> None:
        try:
            ahead = None
            while self._await_work():
                self._timeshare.take_turn(self)
                if chunks := ahead.chunks if ahead else self.scheduler.schedule():
                    ahead = self._step(chunks, ahead)
        except Exception:
            logger.exception("The engine has died")
        finally:
            self._timeshare.rest(self)
            self.abandon("the engine has stopped")

    def _await_work(self) -> bool:
        for generation in [each for each in self._generations.values() if each.outcome]:
            self.metrics.record_end(generation)  # Before the gauges show that it has gone.
            self.scheduler.remove(generation.sequence)
            del self._generations[generation.sequence]
        with self._changed:
            while self.is_running and not self._generations and not self._arrivals:
                self._timeshare.rest(self)
                self._changed.wait()
            while self._arrivals:
                generation = self._arrivals.popleft()
                self._generations[generation.sequence] = generation
                self.scheduler.add(generation.sequence)
        return self.is_running

    def _step(self, chunks: Collection[Chunk], step: Launched | None) -> Launched | None:
        """Delivers a step, which may be running already. Returns the next, if that could be started meanwhile."""
        generations = [self._generations.get(chunk.sequence) for chunk in chunks]  # One may have ended meanwhile.
        self.metrics.record_step(chunks, filter(None, generations))
        try:
            step, ahead = step or self._runner.launch(list(chunks)), None
            if self._runner.chooses_tokens and (following := self.scheduler.follow(chunks)):
                ahead = self._runner.launch(following)
            step.wait()
        except Exception as error:
            ids = ",".join(each.request_id for each in generations if each and each.request_id)
            logger.exception("A step failed", extra={"request_id": ids})
            self._recover(chunks, error)
            return None
        row = generated = 0
        for chunk, generation in zip(chunks, generations, strict=True):
            first, row = row, row + chunk.logits
            if not generation:
                continue
            before = generation.generated
            try:
                self.scheduler.advance(chunk.sequence, generation.consume(chunk, step, first))
            except InputError as error:
                generation.fail(str(error), LateInputError)
            except Exception as error:
                logger.error("A request failed: %s", error, extra={"request_id": generation.request_id})
                generation.fail(str(error))
            generated += generation.generated - before
        self.metrics.generated_tokens.inc(generated)
        return ahead

    def _recover(self, chunks: Collection[Chunk], error: Exception) -> None:
        """The failed step took the donated cache with it, so the requests that were not in it are recomputed."""
        for chunk in chunks:
            if generation := self._generations.get(chunk.sequence):
                generation.fail(f"a step failed: {error}")
        self._runner.recover()
        self.scheduler = Scheduler.within(self._runner.limits)
        for sequence in self._generations:
            self.scheduler.add(sequence)
