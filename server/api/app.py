"""The HTTP application."""

from collections.abc import Collection
from importlib import resources
from importlib.metadata import version

import fastapi
import prometheus_client
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse

from server.api import errors, inference, tgi
from server.api.anthropic import messages
from server.api.gate import Gate
from server.api.openai import chat, completions, responses
from server.api.openai.response_store import ResponseStore
from server.api.service import Service, ready_service

# The page may load nothing from elsewhere, and talk only to this server.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


def create_app(service: Service, api_key: str | None = None, allowed_origins: Collection[str] = ()) -> fastapi.FastAPI:
    app = fastapi.FastAPI(
        title="hloserve", version=version("hloserve"), exception_handlers=errors.HANDLERS, docs_url=None, redoc_url=None
    )
    app.state.service, app.state.responses = service, ResponseStore()
    app.add_middleware(Gate, api_key=api_key, allowed_origins=allowed_origins)
    if allowed_origins:  # Outside the gate, since a preflight has no key and a refusal must be readable too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(allowed_origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )
    app.router.routes[:0] = inference.ROUTES
    for router in (inference.router, tgi.router, completions.router, chat.router, responses.router, messages.router):
        app.include_router(router)
    page = (resources.files("server.api") / "playground.html").read_text(encoding="utf-8")

    @app.get("/", response_class=HTMLResponse)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/health")
    async def health(http: fastapi.Request) -> dict[str, str]:
        ready_service(http)
        return {"status": "ready"}

    @app.get("/metrics", response_class=fastapi.Response)
    async def metrics() -> fastapi.Response:
        """Still answered once the engine has died, when it is needed most."""
        registries = [service.metrics.registry, *([service.engine.loop.metrics.registry] if service.engine else [])]
        text = b"".join(map(prometheus_client.generate_latest, registries))
        return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app
