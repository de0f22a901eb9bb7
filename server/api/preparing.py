"""Work on a request that would hold up the event loop. It comes before the queues, so it has a limit of its own."""

import asyncio
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from server.engine.request import QueueFullError

MAX_PREPARING = 512

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_places = threading.Semaphore(MAX_PREPARING)


async def prepare(work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    if not _places.acquire(blocking=False):
        raise QueueFullError(f"{MAX_PREPARING} requests are being read or tokenised; try again shortly")
    try:
        return await asyncio.to_thread(work, *args, **kwargs)
    finally:
        _places.release()
