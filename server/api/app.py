"""The HTTP application."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from importlib.metadata import version

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.routing import Route

from server.api import (
    adapters,
    errors,
    feature_extraction,
    inference,
    model_config,
    monitoring,
    playground,
    predict,
    rerank,
    tgi,
)
from server.api.anthropic import messages
from server.api.gate import Gate
from server.api.openai import chat, completions, embeddings, models, responses
from server.api.openai.response_store import ResponseStore
from server.api.records import PROBE_PATHS, Recorder
from server.api.service import Service

_TEXT_ROUTES = tgi, completions, chat, responses, messages, adapters
_ENCODER_ROUTES = embeddings, rerank, predict, feature_extraction
_TENSOR_ROUTES = inference, model_config
_ROUTERS = [each.router for each in (*_TENSOR_ROUTES, *_TEXT_ROUTES, *_ENCODER_ROUTES, models, playground, monitoring)]
ROUTES = [*inference.ROUTES, *(each for router in _ROUTERS for each in router.routes if isinstance(each, Route))]


def create_app(
    service: Service, api_keys: Sequence[str], allowed_origins: Collection[str], *, share_cache_across_users: bool
) -> fastapi.FastAPI:
    app = fastapi.FastAPI(
        title="hloserve",
        version=version("hloserve"),
        exception_handlers=errors.HANDLERS,
        responses=errors.DOCUMENTED,
        docs_url=None,
        redoc_url=None,
        # Traces only, and only if the OTEL_* variables name an endpoint. FastAPI's logs could quote a prompt.
        telemetry={
            "auto_configure": True,
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "exclude": lambda scope: scope["path"] in PROBE_PATHS,
        },
    )
    app.state.service, app.state.registry, app.state.routes = service, CollectorRegistry(), ROUTES
    app.state.responses = defaultdict(ResponseStore)  # By the index of the API key.
    app.state.share_cache_across_users = share_cache_across_users
    ProcessCollector(registry=app.state.registry)
    app.router.routes[:0] = inference.ROUTES
    for router in _ROUTERS:
        app.include_router(router)

    # From the inside out.
    app.add_middleware(Gate, service=service, api_keys=api_keys, allowed_origins=allowed_origins)
    if allowed_origins:  # Outside the gate, since a preflight has no key and a refusal must be readable too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(allowed_origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )
    app.add_middleware(Recorder, routes=ROUTES, registry=app.state.registry)
    return app
