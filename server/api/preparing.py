"""Work on a request that would hold up the event loop.

Each kind of work has threads and a queue of its own, so that a slow kind never delays the others. Work that has not
begun is dropped when its request is cancelled.
"""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hloserve.model.errors import InputError
from server.api.service import TextModel
from server.chat.conversation import Conversation, OutputFormat
from server.chat.reply_grammar import output_grammar
from server.chat.turn import Turn
from server.engine.engine import Engine
from server.engine.request import QueueFullError
from server.engine.sampling.grammar import Grammar
from server.engine.sampling.rehearsal import DEADLINE

MAX_WAITING = 512
GRAMMAR_SECONDS = 10
_LONG_TEXT = 2000  # Characters. Longer prompts are tokenised off the event loop.

Result = TypeVar("Result")


class WorkQueue:
    """A thread pool with a bounded queue. `activity` names the work in the error for a full queue."""

    def __init__(self, activity: str, threads: int) -> None:
        self._activity = activity
        self._pool = ThreadPoolExecutor(threads, "hloserve-preparing")
        self._places = threading.Semaphore(MAX_WAITING)

    async def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        if not self._places.acquire(blocking=False):
            raise QueueFullError(f"{MAX_WAITING} requests are waiting for {self._activity}; try again shortly")
        try:
            context = contextvars.copy_context()
            return await asyncio.wrap_future(self._pool.submit(lambda: context.run(work, *arguments)))
        finally:
            self._places.release()


TEXTS = WorkQueue("the tokenizer", threads=4)
ENCODER_TEXTS = WorkQueue("an encoder's tokenizer", threads=2)  # Thousands of texts may come in one request.
GRAMMARS = WorkQueue("their grammar", threads=2)
TENSORS = WorkQueue("their tensors to be converted", threads=2)


async def tokenising(prompt: str | list[int], work: Callable[..., Result], *arguments: object) -> Result:
    """Does work that tokenises a prompt. For a short one, a thread would take longer to wake than the work does."""
    if isinstance(prompt, str) and len(prompt) > _LONG_TEXT:
        return await TEXTS.run(work, *arguments)
    return work(*arguments)


async def encode(engine: Engine, prompt: str | list[int]) -> list[int]:
    return await tokenising(prompt, engine.encode, prompt)


async def compile_output(engine: Engine, output: OutputFormat | None) -> Grammar | None:
    return await _compile(output_grammar, engine.grammars, output) if output else None


async def prepare_turn(model: TextModel, conversation: Conversation) -> Turn:
    turn = await TEXTS.run(Turn, model.chat, conversation)
    if turn.needs_grammar:
        await _compile(turn.compile_grammar)
    return turn


async def _compile(work: Callable[..., Result], *arguments: object) -> Result:
    """Compiles a grammar on its thread. The time limit counts from when the work begins, not from when it is queued."""
    event_loop, limit = asyncio.get_running_loop(), asyncio.timeout(None)
    is_awaited = True

    def start_clock() -> None:
        if is_awaited:
            limit.reschedule(event_loop.time() + GRAMMAR_SECONDS)

    def timed() -> Result:
        event_loop.call_soon_threadsafe(start_clock)
        DEADLINE.set(time.monotonic() + GRAMMAR_SECONDS)  # It frees the thread; `limit` only answers the client.
        return work(*arguments)

    try:
        async with limit:
            return await GRAMMARS.run(timed)
    except TimeoutError as error:
        raise InputError(f"the schema or pattern did not compile within the limit of {GRAMMAR_SECONDS} s") from error
    finally:
        is_awaited = False
