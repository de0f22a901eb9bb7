"""What the routes share: the models, once they are ready."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import fastapi

from model.errors import InputError
from server.chat.turn import Chat
from server.engine.engine import Engine
from server.modules.served import ModuleMetrics, ServedModel
from server.settings import Settings

STOPPING = "the server is stopping"


@dataclass(frozen=True)
class TextModel:
    """What a request for text chooses by name. Several may share an engine, as adapters share their base."""

    name: str
    engine: Engine
    chat: Chat
    adapter: int = 0  # As in `Request`.


class TextModels(dict[str, TextModel]):
    """By name. The first is the base model."""

    @property
    def base(self) -> TextModel:
        return next(iter(self.values()))

    def choose(self, name: str | None) -> TextModel:
        """Any other name means the base, since many clients send that of a hosted model."""
        return self.get(name or "", self.base)


@dataclass
class Service:
    is_loaded: bool = False
    is_draining: bool = False
    requests_in_flight: int = 0
    infer_timeout: float = Settings.infer_timeout
    is_one_of_many: bool = False  # Replicas.
    device: str = ""
    engine: Engine | None = None
    no_engine: str = ""  # Why nothing generates.
    module: dict[str, Any] | None = None  # The verdict on the module that generates, or fails to.
    models: dict[str, ServedModel] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # Why other models cannot run.
    metrics: ModuleMetrics = field(default_factory=ModuleMetrics)

    @cached_property
    def text_models(self) -> TextModels:
        if not (engine := self.engine):
            raise InputError(self.no_engine)
        chat, names = Chat(engine), [engine.name, *engine.limits.adapters]
        return TextModels({name: TextModel(name, engine, chat, number) for number, name in enumerate(names)})

    @property
    def trouble(self) -> str | None:
        """Why no request is taken."""
        if self.is_draining:
            return STOPPING
        if not self.is_loaded:
            return "the model is still loading"
        return "the engine has stopped" if self.engine and not self.engine.loop.is_running else None

    @property
    def fault(self) -> str | None:
        """Why the server needs a restart. Its other models may still answer."""
        if self.is_draining or not self.is_loaded:
            return None
        stuck = (model.overdue(self.infer_timeout) for model in self.models.values())
        return self.trouble or next(filter(None, stuck), None)

    def close(self) -> bool:
        """False if a module is still running."""
        if self.engine:
            self.engine.close()
        return all([model.worker.stop(seconds=1) for model in self.models.values()])  # noqa: C419


def ready_service(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    if service.trouble:
        raise fastapi.HTTPException(503, service.trouble, None if service.is_loaded else {"Retry-After": "1"})
    return service


async def ready_models(http: fastapi.Request) -> TextModels:
    models = ready_service(http).text_models
    http.state.model = models.base.name  # For the metrics, until the request has made its choice.
    return models


ReadyModels = Annotated[TextModels, fastapi.Depends(ready_models)]
