"""The routes for health checks and for Prometheus."""

import fastapi
import prometheus_client

from server.api.service import Service, ready_service

router = fastapi.APIRouter(tags=["Monitoring"])


def _check_live(service: Service) -> None:
    if service.fault:
        raise fastapi.HTTPException(503, service.fault)


@router.get("/health")
async def health(http: fastapi.Request) -> dict[str, str]:
    _check_live(ready_service(http))
    return {"status": "ready"}


@router.get("/v2/health/ready")
async def ready(http: fastapi.Request) -> dict[str, bool]:
    _check_live(ready_service(http))
    return {"ready": True}


@router.get("/v2/health/live")
async def live(http: fastapi.Request) -> dict[str, bool]:
    """Fails only if the server should be restarted, so not while it loads or drains."""
    _check_live(http.app.state.service)
    return {"live": True}


@router.get("/metrics", response_class=fastapi.Response)
async def metrics(http: fastapi.Request) -> fastapi.Response:
    """Still answered once the engine has died, when it is needed most."""
    service: Service = http.app.state.service
    registries = [http.app.state.registry, service.metrics.registry]
    if service.engine:
        registries.append(service.engine.loop.metrics.registry)
    text = b"".join(map(prometheus_client.generate_latest, registries))
    return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
