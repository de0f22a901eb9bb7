"""The HTTP application."""

from collections.abc import Collection
from importlib.metadata import version

import fastapi
import prometheus_client
from fastapi.middleware.cors import CORSMiddleware

from server.api import errors, inference, playground, tgi
from server.api.anthropic import messages
from server.api.gate import Gate
from server.api.openai import chat, completions, responses
from server.api.openai.response_store import ResponseStore
from server.api.service import Service, ready_service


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
    for routes in (inference, tgi, completions, chat, responses, messages, playground):
        app.include_router(routes.router)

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
