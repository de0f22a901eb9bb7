"""Every failure as a reply in the shape that the route's protocol uses."""

import json
from collections.abc import Mapping
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from jax.errors import JaxRuntimeError
from starlette.exceptions import HTTPException

from model.errors import InputError
from server.engine.request import GenerationError, QueueFullError

_TGI_TYPES = {429: "overloaded", 500: "generation", 503: "overloaded"}


def error_body(path: str, status: int, message: str) -> dict[str, Any]:
    if path.startswith("/v1/"):
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    if path.startswith("/v2"):
        return {"error": message}
    return {"error": message, "error_type": _TGI_TYPES.get(status, "validation")}


def error_reply(path: str, status: int, message: str, headers: Mapping[str, str] | None = None) -> fastapi.Response:
    if status == 422 and path.startswith(("/v1/", "/v2")):
        status = 400
    # ASCII, because the message may quote text that cannot be encoded.
    return fastapi.Response(json.dumps(error_body(path, status, message)), status, headers, "application/json")


def status_of(error: Exception) -> int:
    return 422 if isinstance(error, InputError) else 500


async def handle(http: fastapi.Request, error: Exception) -> fastapi.Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        return error_reply(path, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return error_reply(path, 422, "; ".join(list(dict.fromkeys(map(_explain, error.errors()[:8])))[:4]))
    if isinstance(error, QueueFullError):
        return error_reply(path, 429, str(error), {"Retry-After": "1"})
    return error_reply(path, status_of(error), str(error))


HANDLERS: dict[Any, Any] = dict.fromkeys(
    [HTTPException, RequestValidationError, InputError, GenerationError, JaxRuntimeError], handle
)


def _explain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        place = "".join(f" at character {index}" for index in problem["loc"][1:])
        return f"the body is not JSON: {problem['ctx']['error']}{place}"
    # Pydantic also names the member of a union that it tried, such as list[int].
    parts = [str(part)[:80] for part in problem["loc"][1:] if part not in ("str", "int") and "[" not in str(part)]
    place = ".".join(parts) or "the body"
    return f"{place} is not supported" if problem["type"] == "extra_forbidden" else f"{place}: {problem['msg']}"
