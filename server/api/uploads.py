"""Reads request bodies, within limits on each one's size once it is expanded and on all that are held together."""

import asyncio
import contextlib
import re
import zlib
from collections.abc import AsyncIterator

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope

from hlo.run import budget
from hloserve.model.errors import OutOfMemoryError

MAX_BODY_BYTES = 2_000_000
MAX_TENSOR_BYTES = 1 << 29
MAX_TENSOR_JSON_BYTES = 64 << 20
MAX_HELD_TEXT_BYTES = 1 << 28
MAX_HELD_TENSOR_BYTES = 1 << 30
MAX_NESTING = 64
MAX_CONTAINERS = 20_000
JSON_LENGTH = "Inference-Header-Content-Length"  # Triton's header for a body that has binary tensors after its JSON.

_EXPANSION_STEP = 1 << 20
_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class Uploads:
    """Reads bodies, and counts the bytes of all those in flight. Only the event loop may use it.

    Text and tensors are counted apart, so that large tensors cannot crowd out chat.
    """

    def __init__(self) -> None:
        self._held = {"text": 0, "tensors": 0}

    @contextlib.asynccontextmanager
    async def read(self, scope: Scope, receive: Receive) -> AsyncIterator[bytearray]:
        """Reads and expands a request's body. It counts as in flight until the context ends."""
        headers, body = Headers(scope=scope), bytearray()
        if scope["path"].startswith("/v2/models/"):
            kind, total = "tensors", MAX_HELD_TENSOR_BYTES
            limit = MAX_TENSOR_BYTES if JSON_LENGTH in headers else MAX_TENSOR_JSON_BYTES
        else:
            kind, total, limit = "text", MAX_HELD_TEXT_BYTES, MAX_BODY_BYTES
        if (declared := int(headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        if declared >= budget.SMALL_BYTES:
            await _wait_for_room(2 * declared)  # For the body, and for the copy that the device gets.
        try:
            async for part in _expanded(_parts(receive, limit), headers.get("content-encoding")):
                if len(body) + len(part) > limit:
                    raise _too_large(limit)
                if self._held[kind] + len(part) > total:
                    message = f"the bodies in flight are at their limit of {total:,} bytes; try again shortly"
                    raise HTTPException(429, message, {"Retry-After": "1"})
                body += part
                self._held[kind] += len(part)
                # Memory is measured whenever the bodies together have grown by a step, so many small ones count too.
                if self._held[kind] % budget.SMALL_BYTES < len(part):
                    await _wait_for_room(len(body) + budget.SMALL_BYTES)
            if kind == "text":
                _check_structure(body)
            yield body
        finally:
            self._held[kind] -= len(body)


async def _wait_for_room(nbytes: int) -> None:
    try:
        await budget.HOST.wait_for_room(nbytes, "this body")
    except OutOfMemoryError as error:
        if error.could_fit:
            raise HTTPException(429, f"{error}; try again shortly", {"Retry-After": "1"}) from error
        raise HTTPException(413, str(error)) from error


def _too_large(limit: int) -> HTTPException:
    """The 413 to raise. It must not be kept in a variable: its frame would form a cycle that holds the body."""
    return HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")


async def _parts(receive: Receive, limit: int) -> AsyncIterator[bytes]:
    """The body's parts as they were sent. The limit holds here too, since compressed data may expand to nothing."""
    size, has_more = 0, True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(499, "the client has gone")
        part, has_more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(part)) > limit:
            raise _too_large(limit)
        yield part


async def _expanded(parts: AsyncIterator[bytes], encoding: str | None) -> AsyncIterator[bytes]:
    """The parts, decompressed a step at a time, so that the caller can stop as soon as there is too much."""
    if encoding in (None, "identity"):
        async for part in parts:
            yield part
        return
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It tells the two apart by their headers.
    try:
        async for part in parts:
            while not decompressor.eof and (
                plain := await asyncio.to_thread(decompressor.decompress, part, _EXPANSION_STEP)
            ):
                yield plain
                part = decompressor.unconsumed_tail
    except zlib.error as error:
        raise HTTPException(422, f"the body is not valid {encoding}") from error
    if not decompressor.eof:
        raise HTTPException(422, f"the body's {encoding} is cut off")


def _check_structure(body: bytearray) -> None:
    """Refuses JSON that is too deep or has too many objects and arrays, since it is parsed on the event loop."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    code = np.frombuffer(b"".join(_ESCAPE.sub(b"", body).split(b'"')[::2]), np.uint8)  # Without its strings.
    opens = np.isin(code, list(b"[{"))
    if (opens.astype(np.int32) - np.isin(code, list(b"]}"))).cumsum().max(initial=0) > MAX_NESTING:
        raise HTTPException(422, f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    if opens.sum() > MAX_CONTAINERS:
        raise HTTPException(422, f"the body has more than the limit of {MAX_CONTAINERS:,} objects and arrays")
