"""What every request must pass: its origin, its key and the limits on its body. Its work ends when its client goes."""

import asyncio
import logging
import os
import secrets
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hloserve.model.machine import out_of_memory
from server.api import origins
from server.api.errors import Failure, failure_of
from server.api.records import HEALTH_PATHS
from server.api.service import STOPPING, Service
from server.api.uploads import MAX_BODY_BYTES, Uploads

logger = logging.getLogger("hloserve")

_OPEN_ROUTES = {("GET", path) for path in (*HEALTH_PATHS, "/", "/openapi.json")}


class Gate:
    """Middleware that checks a request's origin and key, reads its body, and cancels its work if the client goes.

    Routes know the client only by `state.key_index`, its key's place among the server's, so no key can reach a log.
    """

    def __init__(
        self, app: ASGIApp, service: Service, api_keys: Sequence[str], allowed_origins: Collection[str]
    ) -> None:
        self._app, self._service, self._allowed_origins = app, service, allowed_origins
        self._api_keys = [os.fsencode(key) for key in api_keys]  # The bytes that the operator gave.
        self._uploads = Uploads()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, state, has_answered = scope["path"], scope.setdefault("state", {}), False

        async def send_noting_answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        self._service.requests_in_flight += 1
        try:
            self._check_origin(scope)
            state["key_index"] = self._find_key(scope)
            async with self._uploads.read(scope, receive) as body:
                # Routes that look at this take only JSON, and `curl -d` calls it a form.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
                state["body"] = body  # For the route of tensors, since the copy that ASGI asks for would take long.
                copy = bytes(body) if len(body) <= MAX_BODY_BYTES else b""
                await self._run_while_wanted(scope, copy, receive, send_noting_answer)
        except HTTPException as error:
            await failure_of(error, path).reply(path)(scope, receive, send)
        except asyncio.CancelledError:  # The time for draining has run out.
            if not has_answered:
                await Failure(503, STOPPING).reply(path)(scope, receive, send)
        except Exception as error:
            if has_answered or not (shortage := out_of_memory(error)):
                raise
            logger.warning("A request failed: %s", shortage)
            await Failure(503, shortage, headers={"Retry-After": "1"}).reply(path)(scope, receive, send)
        finally:
            self._service.requests_in_flight -= 1
            state.pop("body", None)  # The connection keeps the scope until its next request.
            for generation in state.get("generations", ()):
                generation.cancel()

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
        if not origins.is_permitted(scope, self._allowed_origins, has_key=bool(self._api_keys)):
            raise HTTPException(403, "pages of this origin may not use the server; name it with --allow-origin")

    def _find_key(self, scope: Scope) -> int | None:
        """The index of the request's key, or None if it needs none."""
        if not self._api_keys or (scope["method"], scope["path"]) in _OPEN_ROUTES:
            return None
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for sent in (headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            for index, key in enumerate(self._api_keys):
                if secrets.compare_digest(sent.encode("latin-1").strip(), key):
                    return index
        message = "send the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
