"""Every failure as a reply in the shape that the route's protocol uses."""

import json
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from http import HTTPStatus
from typing import Any, NamedTuple

import fastapi
from fastapi.exceptions import RequestValidationError
from jax.errors import JaxRuntimeError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from hloserve.model.errors import InputError
from server.engine.request import (
    ContextLengthError,
    GenerationError,
    QueueFullError,
    UnavailableError,
    UnknownAdapterError,
)
from server.modules.served import RunTimeoutError

_TGI_TYPES = {429: "overloaded", 500: "generation", 503: "overloaded"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_MAX_COMPARED_PATH = 100
_VALIDATION_CODES = {"missing": "missing_required_parameter", "unsupported": "unsupported_parameter"}


class FieldError(InputError):
    """One field of a request is at fault. OpenAI's protocol names it in `param`, and the kind of fault in `code`."""

    def __init__(self, param: str, message: str, code: str = "invalid_value", status: int = 422) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class Failure(NamedTuple):
    """An error as a client will see it. The route's path decides which protocol's shape it takes."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        if path.startswith("/v1/"):
            kind = "invalid_request_error" if self.status < 500 else "server_error"
            code = self.code or _OPENAI_CODES.get(self.status)
            return {"error": {"message": self.message, "type": kind, "param": self.param, "code": code}}
        if path.startswith("/v2"):
            return {"error": self.message}
        return {"error": self.message, "error_type": _TGI_TYPES.get(self.status, "validation")}

    def reply(self, path: str) -> fastapi.Response:
        status = 400 if self.status == 422 and path.startswith(("/v1/", "/v2")) else self.status
        # ASCII, because the message may quote text that cannot be encoded.
        return fastapi.Response(json.dumps(self.body(path)), status, self.headers, "application/json")


def failure_of(error: Exception, path: str) -> Failure:
    match error:
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _body_failure(error.errors())
        case FieldError():
            return Failure(error.status, str(error), error.param, error.code)
        case ContextLengthError():
            param = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path, "messages")
            return Failure(422, str(error), param, "context_length_exceeded")
        case UnknownAdapterError():
            return Failure(404, str(error), code="model_not_found")
        case QueueFullError():
            return Failure(429, str(error), headers={"Retry-After": "1"})
        case RunTimeoutError():
            return Failure(504, str(error))
        case UnavailableError():
            return Failure(503, str(error))
    return Failure(422 if isinstance(error, InputError) else 500, str(error))


async def handle(http: fastapi.Request, error: Exception) -> fastapi.Response:
    path = http.scope["path"]
    failure = failure_of(error, path)
    if failure.message == HTTPStatus.NOT_FOUND.phrase:
        nearest = get_close_matches(path[:_MAX_COMPARED_PATH], [each.path for each in http.app.state.routes], n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "/openapi.json lists the routes"
        failure = failure._replace(message=f"Not Found: there is no such route; {hint}")
    if failure.status == 405:  # Starlette names only the methods of the first route.
        routes = [each for each in http.app.state.routes if each.path_regex.match(path)]
        if methods := sorted({method for route in routes for method in route.methods}):
            failure = failure._replace(headers={"Allow": ", ".join(methods)})
    return failure.reply(path)


# For the OpenAPI document, which would otherwise promise FastAPI's own shape. Every protocol's has an `error`.
_SHAPE = {"type": "object", "required": ["error"]}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "default": {"description": "A failure", "content": {"application/json": {"schema": _SHAPE}}}
}
HANDLERS: dict[Any, Any] = dict.fromkeys(
    [HTTPException, RequestValidationError, InputError, GenerationError, JaxRuntimeError], handle
)


def invalid_body(error: ValidationError) -> RequestValidationError:
    """Pydantic's error as FastAPI would raise it, for a route that validates its body itself."""
    return RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()])


def _body_failure(problems: Sequence[Mapping[str, Any]]) -> Failure:
    first = problems[0]
    if first["type"] == "json_invalid":
        place = "".join(f" at character {index}" for index in first["loc"][1:])
        return Failure(422, f"the body is not JSON: {first['ctx']['error']}{place}", code="invalid_json")
    placed = [(_place(problem), problem) for problem in problems[:16]]
    # Each member of a union reports a problem. The one that got furthest is the one that the client meant.
    placed = [pair for pair in placed if not any(other.startswith(f"{pair[0]}.") for other, _ in placed)]
    explanations = list(dict.fromkeys(_explain(place or "the body", problem) for place, problem in placed))
    place, first = placed[0]
    code = _VALIDATION_CODES.get(first["type"], "invalid_type" if first["type"].endswith("_type") else "invalid_value")
    return Failure(422, "; ".join(explanations[:4]), place or None, code)


def _place(problem: Mapping[str, Any]) -> str:
    path = [*problem["loc"][1:], *([problem["ctx"]["field"]] if problem["type"] == "unsupported" else [])]
    # Pydantic also names the member of a union that it tried, such as list[int].
    return ".".join(str(part)[:80] for part in path if part not in ("str", "int") and "[" not in str(part))


def _explain(place: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "unsupported":
        return f"{place} is not supported"
    if problem["type"] == "literal_error" and isinstance(problem["input"], str):
        return f"{place}: {problem['input'][:80]!r} is not supported, only {problem['ctx']['expected']}"
    return f"{place}: {problem['msg'][:300]}"
