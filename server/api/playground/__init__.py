"""The chat page at GET /, put together as one document from the files beside this one, and its two routes."""

import base64
import hashlib
from importlib import resources
from typing import Annotated

import fastapi
from fastapi.responses import HTMLResponse
from pydantic import Field

from server.api.body import Body
from server.api.call import Json, json_reply
from server.api.playground.markdown import to_html
from server.api.preparing import WorkQueue
from server.api.service import TextModel, ready_service

router = fastapi.APIRouter()

_FORMATTING = WorkQueue("their Markdown to be formatted", threads=1)


def _read(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _read("page.css"), "".join(map(_read, ["server.js", "turn.js", "page.js"]))
_PAGE = f'{_read("page.html")}<style>{_STYLE}</style>\n<script type="module">{_SCRIPT}</script>\n'
# The page may run only its own script, load nothing from elsewhere, and talk only to this server.
_POLICY = (
    f"default-src 'none'; script-src {_hash_source(_SCRIPT)}; style-src {_hash_source(_STYLE)}; "
    "connect-src 'self'; img-src data:"
)


@router.get("/", response_class=HTMLResponse)
async def playground() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})


@router.get("/playground/server", include_in_schema=False)
async def describe_server(http: fastapi.Request) -> fastapi.Response:
    service = ready_service(http)
    models = list(map(_describe, service.text_models.values())) if service.engine else []
    return json_reply({"models": models, "module": service.module, "cannot_generate": service.no_engine})


def _describe(model: TextModel) -> Json:
    engine = model.engine
    return {
        "name": model.name,
        "dtype": engine.facts.dtype,
        "kernels": engine.facts.kernels,
        "context": engine.limits.max_context,
        "has_chat_template": bool(engine.tokenizer.chat_template),
    }


class MarkdownBody(Body):
    text: Annotated[str, Field(max_length=100_000)]


@router.post("/playground/markdown", include_in_schema=False)
async def format_markdown(body: MarkdownBody) -> fastapi.Response:
    return json_reply({"html": await _FORMATTING.run(to_html, body.text)})
