"""The routes for health checks and for Prometheus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import fastapi
import prometheus_client
from fastapi.responses import PlainTextResponse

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


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: fastapi.Request) -> fastapi.Response:
    """The metrics for Prometheus. They are still served once the engine has died."""
    service: Service = http.app.state.service
    registries = [http.app.state.registry, service.metrics.registry, *(each.metrics.registry for each in service.loops)]
    text = prometheus_client.generate_latest(_Merged(registries))
    return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@dataclass
class _Merged:
    """Several models' metrics with each name once. Samples that no label tells apart are added up."""

    registries: Sequence[prometheus_client.CollectorRegistry]

    def collect(self) -> Iterable[prometheus_client.Metric]:
        families: dict[str, prometheus_client.Metric] = {}
        for family in (family for registry in self.registries for family in registry.collect()):
            if (merged := families.setdefault(family.name, family)) is family:
                continue
            places = {(each.name, *each.labels.values()): index for index, each in enumerate(merged.samples)}
            for sample in family.samples:
                if (index := places.get((sample.name, *sample.labels.values()))) is None:
                    merged.samples.append(sample)
                elif not sample.name.endswith("_created"):  # Which is a time.
                    merged.samples[index] = sample._replace(value=merged.samples[index].value + sample.value)
        return families.values()
