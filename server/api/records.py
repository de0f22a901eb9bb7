"""What is recorded of every request: its id, a line in the log, a count, and attributes and phases in its trace."""

import logging
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server import logs
from server.api.errors import Failure
from server.engine.generation import Generation

logger = logging.getLogger("hloserve")

HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")
# These are asked every few seconds, so they are logged only for debugging.
PROBE_PATHS = (*HEALTH_PATHS, "/metrics", "/playground/server", "/playground/markdown")
_UNANSWERED = 499
_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class Recorder:
    """Middleware that logs, counts and traces each request. Routes pass it their model and tokens in `state`."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], registry: CollectorRegistry) -> None:
        self._app, self._routes = app, routes
        labels = ["model", "route", "status"]
        self._requests = Counter("hloserve_http_requests", "HTTP requests that have ended.", labels, registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        start, status, reset = time.monotonic(), _UNANSWERED, logs.request_id.set(id)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                headers["x-request-id"] = id
                if scope["path"].startswith("/v1/messages"):
                    headers["request-id"] = id  # Where Anthropic's clients look.
            elif not message.get("more_body"):
                _trace(scope, id)  # The last of the reply ends the span.
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            logger.exception("A request failed unexpectedly")
            if status != _UNANSWERED:
                raise
            reply = Failure(500, "the server failed; its log has the cause").reply(scope["path"])
            await reply(scope, receive, send_with_id)
        finally:
            _trace(scope, id)
            self._log_and_count(scope, status, time.monotonic() - start)
            logs.request_id.reset(reset)

    def _log_and_count(self, scope: Scope, status: int, seconds: float) -> None:
        path, state = scope["path"], scope.get("state", {})
        model, counts = state.get("model", ""), _token_counts(state)
        # Labels come from the routes and the served models, never from the request, so their number is bounded.
        route = next((each.path_format for each in self._routes if each.path_regex.match(path)), "other")
        self._requests.labels(model, route, status).inc()
        request = {"method": scope["method"], "path": quote(path[:200], errors="replace"), "status": status}
        line = [*map(str, request.values()), f"{seconds:.3f}s", *(f"{key}={value}" for key, value in counts.items())]
        fields = request | {"seconds": round(seconds, 3), "model": model or None} | counts
        level = logging.DEBUG if path in PROBE_PATHS else logging.INFO
        logger.log(level, "%s", " ".join(line), extra={"fields": fields})


def _trace(scope: Scope, id: str) -> None:
    if not (span := trace.get_current_span()).is_recording():
        return
    state = scope.get("state", {})
    span.set_attribute("hloserve.request_id", id)
    if model := state.get("model"):
        span.set_attribute("gen_ai.response.model", model)
    if counts := _token_counts(state):
        span.set_attribute("gen_ai.usage.input_tokens", counts["prompt_tokens"])
    if generations := state.get("generations"):
        span.set_attribute("gen_ai.usage.output_tokens", counts["generated_tokens"])
        _trace_phases(generations[0])


def _token_counts(state: dict[str, Any]) -> dict[str, Any]:
    if not (generations := state.get("generations")):
        return {"prompt_tokens": state["encoded_tokens"]} if "encoded_tokens" in state else {}
    return {
        "prompt_tokens": sum(len(each.request.prompt) for each in generations),
        "generated_tokens": sum(each.generated for each in generations),
        "outcome": generations[0].outcome,
    }


def _trace_phases(generation: Generation) -> None:
    """Adds a generation's phases as spans. They are made afterwards, so that the engine's thread does no tracing."""
    now, tracer = time.monotonic(), trace.get_tracer("hloserve")
    epoch = time.time_ns() - int(now * 1e9)
    moments = [generation.submitted_at, generation.scheduled_at, generation.first_token_at, now]
    for name, start, end in zip(("queue", "prefill", "decode"), moments, moments[1:], strict=False):
        if start:
            tracer.start_span(name, start_time=epoch + int(start * 1e9)).end(epoch + int((end or now) * 1e9))
