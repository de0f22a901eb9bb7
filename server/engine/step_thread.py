"""The thread that runs one model, whether that is an engine, an encoder or a module."""

import logging
import threading
from abc import ABC, abstractmethod

from server.engine.request import GenerationError
from server.engine.scheduling.timeshare import LONGEST_TURN_SECONDS, Timeshare

logger = logging.getLogger("hloserve")


class StepThread(ABC):
    """Runs a step whenever the model has work and it is its turn on the cores.

    A subclass has the queue. It changes that under `_changed`, and notifies that of new work.
    """

    longest_turn = LONGEST_TURN_SECONDS

    def __init__(self, kind: str, timeshare: Timeshare) -> None:
        """This starts the thread, so a subclass calls it last."""
        self.kind, self.is_running, self._timeshare = kind, True, timeshare
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name=f"hloserve-{kind}", daemon=True)
        self._thread.start()

    def stop(self, seconds: float | None = None) -> bool:
        """Ends the thread after its step. Returns False if that is still going after `seconds`."""
        self._end()
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def abandon(self, reason: str, kind: type[GenerationError] = GenerationError) -> None:
        """Fails every request, without waiting for a step that may never end."""
        self._end()
        self._fail_all(reason, kind)

    @abstractmethod
    def _has_work(self) -> bool:
        """Called with `_changed` held, before each step."""

    @abstractmethod
    def _step(self) -> None: ...

    @abstractmethod
    def _fail_all(self, reason: str, kind: type[GenerationError]) -> None: ...

    def _end(self) -> None:
        with self._changed:
            self.is_running = False
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._await_work():
                self._timeshare.take_turn(self, self.longest_turn)
                self._step()
        except Exception:
            logger.exception("The %s has died", self.kind)
        finally:
            self._timeshare.rest(self)
            self.abandon(f"the {self.kind} has stopped")

    def _await_work(self) -> bool:
        with self._changed:
            while not self._has_work() and self.is_running:
                self._timeshare.rest(self)
                self._changed.wait()
        return self.is_running
