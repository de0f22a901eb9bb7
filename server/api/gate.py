"""What every request passes on its way in and out: the key, the limits on its body, and the log."""

import asyncio
import logging
import re
import secrets
import time
from urllib.parse import quote

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.api.errors import error_reply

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
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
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
            self._check_key(scope)
            body = [await _read_body(scope, receive)]

            async def replay() -> Message:
                return {"type": "http.request", "body": body.pop()} if body else await receive()

            # Routes that look at this take only JSON, and `curl -d` calls it a form.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._app(scope, replay, send_noting_status)
        except HTTPException as error:
            reply = error_reply(scope["path"], error.status_code, error.detail, error.headers)
            await reply(scope, receive, send_noting_status)
        except asyncio.CancelledError:  # The time for draining has run out.
            if status == _UNANSWERED:
                await error_reply(scope["path"], 503, "the server is stopping")(scope, receive, send_noting_status)
        finally:
            _close(scope, status, time.monotonic() - start)

    def _check_key(self, scope: Scope) -> None:
        if self._api_key and (scope["method"], scope["path"]) not in _OPEN_ROUTES:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key):
                raise HTTPException(
                    401, "send the API key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"}
                )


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
