"""The chat page at GET /, put together as one document from the files beside this one."""

import base64
import hashlib
from importlib import resources

import fastapi
from fastapi.responses import HTMLResponse

router = fastapi.APIRouter()


def _read(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _read("page.css"), _read("markdown.js") + _read("page.js")
_PAGE = f'{_read("page.html")}<style>{_STYLE}</style>\n<script type="module">{_SCRIPT}</script>\n'
# The page may run only its own script, load nothing from elsewhere, and talk only to this server.
_POLICY = (
    f"default-src 'none'; script-src {_hash_source(_SCRIPT)}; style-src {_hash_source(_STYLE)}; "
    "connect-src 'self'; img-src data:"
)


@router.get("/", response_class=HTMLResponse)
async def playground() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})
