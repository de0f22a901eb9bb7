"""What every request passes on its way in and out: its origin, the key, the limits on its body, and the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Collection
from urllib.parse import quote

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api import origins
from server.api.errors import Failure, failure_of

logger = logging.getLogger("hloserve")

MAX_BODY_BYTES = 2_000_000
MAX_TENSOR_BYTES = 1 << 29
MAX_NESTING = 64
_HEALTH = ("/health", "/v2/health/live", "/v2/health/ready")
_OPEN_ROUTES = {("GET", path) for path in (*_HEALTH, "/", "/openapi.json")}
_UNANSWERED = 499
_UNLOGGED = (*_HEALTH, "/metrics")
_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, allowed_origins: Collection[str]) -> None:
        self._app, self._allowed_origins = app, allowed_origins
        self._api_key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.monotonic(), _UNANSWERED

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_origin(scope)
            self._check_key(scope)
            body = await _read_body(scope, receive)
            # Routes that look at this take only JSON, and `curl -d` calls it a form.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._run_while_wanted(scope, body, receive, send_noting_status)
        except HTTPException as error:
            await failure_of(error, scope["path"]).reply(scope["path"])(scope, receive, send_noting_status)
        except asyncio.CancelledError:  # The time for draining has run out.
            if status == _UNANSWERED:
                await Failure(503, "the server is stopping").reply(scope["path"])(scope, receive, send_noting_status)
        finally:
            _close(scope, status, time.monotonic() - start)

    async def _run_while_wanted(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the route, and cancels it wherever it is waiting if the client goes."""
        unread, limit = [body], asyncio.timeout(None)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.Future()

        async def await_departure() -> None:
            await receive()  # The body has been read, so this can only say that the client has gone.
            limit.reschedule(0)

        watcher = asyncio.create_task(await_departure())

        async def send_and_stop_watching(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                watcher.cancel()
            await send(message)

        try:
            async with limit:
                await self._app(scope, replay, send_and_stop_watching)
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            watcher.cancel()

    def _check_origin(self, scope: Scope) -> None:
        if not origins.is_permitted(scope, self._allowed_origins, has_key=bool(self._api_key)):
            raise HTTPException(403, "pages of this origin may not use the server; name it with --allow-origin")

    def _check_key(self, scope: Scope) -> None:
        if not self._api_key or (scope["method"], scope["path"]) in _OPEN_ROUTES:
            return
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        if not any(secrets.compare_digest(key.encode("latin-1"), self._api_key) for key in keys):
            message = "send the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _read_body(scope: Scope, receive: Receive) -> bytes:
    has_tensors = scope["path"].startswith("/v2/models/")  # Their route has limits for its own JSON.
    limit = MAX_TENSOR_BYTES if has_tensors else MAX_BODY_BYTES
    declared, parts, size = int(Headers(scope=scope).get("content-length", 0)), [], 0
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(499, "the client has gone")
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= limit:
            body = b"".join(parts)
            if not has_tensors and body.count(b"[") + body.count(b"{") > MAX_NESTING < _nesting(body):
                raise HTTPException(422, f"the body is nested deeper than the limit of {MAX_NESTING} levels")
            return body
    raise HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")


def _nesting(body: bytes) -> int:
    code = np.frombuffer(b"".join(_ESCAPE.sub(b"", body).split(b'"')[::2]), np.uint8)  # Without its strings.
    steps = np.isin(code, list(b"[{")).astype(np.int32) - np.isin(code, list(b"]}"))
    return int(steps.cumsum().max(initial=0))


def _close(scope: Scope, status: int, seconds: float) -> None:
    generations = scope.get("state", {}).get("generations", [])
    for generation in generations:
        generation.cancel()
    if scope["path"] in _UNLOGGED:
        return
    line = f"{scope['method']} {quote(scope['path'][:200], errors='replace')} {status} {seconds:.3f}s"
    if generations:
        prompt, generated = (
            sum(len(each.request.prompt) for each in generations),
            sum(each.generated for each in generations),
        )
        line += f" prompt_tokens={prompt} generated_tokens={generated} outcome={generations[0].outcome}"
    logger.info("%s", line)
