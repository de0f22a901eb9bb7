"""Admits work by the host memory that it will take, beside all the other work of this process.

What is in use is measured and not counted, so weights, other models, bodies and replies all take part without saying
so. Only work that is about to grow needs a claim. While it grows it counts twice, which can only make others wait.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from rich.filesize import decimal

from hloserve.model import machine
from hloserve.model.errors import OutOfMemoryError

SMALL_BYTES = 16 << 20  # Less is admitted without a look, since measuring would show in the time of so small a run.
_MARGIN_BYTES = 64 << 20  # For those small claims, and for what claims nothing, such as the compiler.
PATIENCE_SECONDS = 10  # Longer than most runs, and shorter than a client or a connection waits.
_SETTLING_SECONDS = 0.5  # XLA frees a run's buffers on another thread, after it has given the results.
_POLL_SECONDS = 0.02


class Budget:
    def __init__(self) -> None:
        self._lock = Lock()
        self._claimed = self._most_free = 0
        self._settled_at = -math.inf  # When the memory of the last claim will be free.

    @contextmanager
    def claim(self, nbytes: int, purpose: str) -> Iterator[None]:
        """Waits until there is room, and keeps it for the caller. Raises OutOfMemoryError if there will be none."""
        if nbytes < SMALL_BYTES:
            yield
            return
        for pause in self._take(nbytes, purpose):
            time.sleep(pause)
        try:
            yield
        finally:
            with self._lock:
                self._claimed -= nbytes
                self._settled_at = time.monotonic() + _SETTLING_SECONDS

    async def wait_for_room(self, nbytes: int, purpose: str) -> None:
        """Waits as `claim` does, but on an event loop, and keeps nothing."""
        for pause in self._take(nbytes, purpose):
            await asyncio.sleep(pause)
        with self._lock:
            self._claimed -= nbytes

    def _take(self, nbytes: int, purpose: str) -> Iterator[float]:
        """Adds to the claims. Until it can, it yields the seconds to sleep for."""
        deadline, has_tidied = time.monotonic() + PATIENCE_SECONDS, False
        while True:
            with self._lock:
                free = max(0, machine.free_memory() - _MARGIN_BYTES)
                self._most_free = max(self._most_free, free)
                if nbytes <= free - self._claimed:
                    self._claimed += nbytes
                    return
                now, could_fit = time.monotonic(), nbytes <= self._most_free
                may_come_free = self._claimed or now < self._settled_at
            if could_fit and may_come_free and now < deadline:
                yield _POLL_SECONDS
            elif not has_tidied and nbytes < machine.usable_memory():
                machine.return_freed_memory()
                has_tidied = True
            else:
                room = max(0, free - self._claimed) if could_fit else self._most_free
                message = f"{purpose} needs {decimal(nbytes)} of memory, and there is room for {decimal(room)}"
                raise OutOfMemoryError(message, could_fit=could_fit)


HOST = Budget()
