"""Turns on the cores, for several models in one server."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable

LONGEST_TURN_SECONDS = 10.0  # A step that never ends must not stop the other models.


class Timeshare:
    """Lets one model run a step at a time, and gives the next step to the busy model that has had the least time.

    Left to themselves, models would alternate at each kernel or each step. A decoder's steps are much shorter than an
    encoder's, so it would get a small part of the time.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy: set[Hashable] = set()
        self._seconds: dict[Hashable, float] = defaultdict(float)
        self._least_seconds = 0.0  # A model that was idle starts from here, so it cannot save up time.
        self._holder: Hashable | None = None
        self._held_since = self._held_until = 0.0

    @property
    def is_contended(self) -> bool:
        return len(self._busy) > 1

    def take_turn(self, model: Hashable, seconds: float = LONGEST_TURN_SECONDS) -> None:
        """Ends the model's last turn, and waits for its next. That lasts until it calls this again, or `rest`.

        After `seconds`, the others go on beside it.
        """
        with self._changed:
            self._end_turn(model)
            self._seconds[model] = max(self._seconds[model], self._least_seconds)
            self._busy.add(model)
            while not self._is_next(model):
                if self._holder is None:
                    self._changed.wait()
                elif (left := self._held_until - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    self.rest(self._holder)
            self._holder, self._held_since = model, time.monotonic()
            self._held_until = self._held_since + seconds
            self._changed.notify_all()

    def rest(self, model: Hashable) -> None:
        """Ends the turn of a model that has no more work."""
        with self._changed:
            self._end_turn(model)
            self._busy.discard(model)
            self._changed.notify_all()

    def _is_next(self, model: Hashable) -> bool:
        return self._holder is None and all(self._seconds[model] <= self._seconds[each] for each in self._busy)

    def _end_turn(self, model: Hashable) -> None:
        if self._holder is model:
            self._seconds[model] += time.monotonic() - self._held_since
            self._least_seconds = min(self._seconds[each] for each in self._busy)
            self._holder = None
            self._changed.notify_all()
