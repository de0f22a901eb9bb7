"""What the routes share: the models, once they are ready."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import fastapi

from hloserve.model.errors import InputError
from server.api.adapter_folder import AdapterFolder
from server.api.choosing import Tasks, choose_model
from server.chat.turn import Chat
from server.encoders.loop import EncoderLoop
from server.encoders.served import ServedEncoder
from server.engine.engine import Engine
from server.engine.loop import Loop
from server.engine.options import INFER_TIMEOUT
from server.modules.served import ModuleMetrics, ServedModel

STOPPING = "the server is stopping"


@dataclass(frozen=True)
class TextModel:
    """What a request for text chooses by name. Several may share an engine, as adapters share their base."""

    name: str
    engine: Engine
    chat: Chat
    adapter: str | None = None  # As in `Request`.


class TextModels(dict[str, TextModel]):
    """The models that generate text, by name. The first is the default."""

    def __init__(self, models: Mapping[str, TextModel], other_tasks: Tasks, *, may_change: bool) -> None:
        super().__init__(models)
        self._other_tasks, self._may_change = other_tasks, may_change

    @property
    def base(self) -> TextModel:
        return next(iter(self.values()))

    def tasks(self) -> Tasks:
        return dict.fromkeys(self, "generate") | self._other_tasks

    def choose(self, name: str | None) -> TextModel:
        return self[choose_model(self.tasks(), "generate", name, may_change=self._may_change)]


@dataclass
class Service:
    """The server's state: its models, and whether it is loading, serving or draining."""

    is_loaded: bool = False
    is_draining: bool = False
    requests_in_flight: int = 0
    infer_timeout: float = INFER_TIMEOUT
    is_one_of_many: bool = False  # Whether other replicas serve the same clients.
    device: str = ""
    engine: Engine | None = None
    further_engines: list[Engine] = field(default_factory=list)  # Of the decoders after the first.
    adapter_folder: AdapterFolder | None = None  # For the first decoder.
    no_engine: str = ""  # Why nothing generates.
    encoders: dict[str, ServedEncoder] = field(default_factory=dict)
    module: dict[str, Any] | None = None  # The verdict on the module that generates, or fails to.
    models: dict[str, ServedModel] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # Why other models cannot run.
    metrics: ModuleMetrics = field(default_factory=ModuleMetrics)

    @property
    def engines(self) -> list[Engine]:
        return [self.engine, *self.further_engines] if self.engine else []

    @property
    def loops(self) -> list[Loop | EncoderLoop]:
        """The threads of the models that take texts."""
        return [*(each.loop for each in self.engines), *(each.loop for each in self.encoders.values())]

    @cached_property
    def chats(self) -> list[Chat]:
        return list(map(Chat, self.engines))

    @property
    def text_models(self) -> TextModels:
        if not self.engine and not self.encoders:
            raise InputError(self.no_engine)
        models = {
            adapter or chat.engine.name: TextModel(adapter or chat.engine.name, chat.engine, chat, adapter)
            for chat in self.chats
            for adapter in (None, *chat.engine.adapters.names)
        }
        other_tasks: Tasks = {name: each.pipeline.task for name, each in self.encoders.items()}
        return TextModels(models, other_tasks, may_change=bool(self.adapter_folder))

    def tasks(self) -> Tasks:
        return self.text_models.tasks() if self.engine or self.encoders else {}

    @property
    def trouble(self) -> str | None:
        """Why no request is taken."""
        if self.is_draining:
            return STOPPING
        if not self.is_loaded:
            return "the model is still loading"
        return None if all(loop.is_running for loop in self.loops) else "the engine has stopped"

    @property
    def fault(self) -> str | None:
        """Why the server needs a restart. Its other models may still answer."""
        if self.is_draining or not self.is_loaded:
            return None
        stuck = (model.overdue(self.infer_timeout) for model in self.models.values())
        return self.trouble or next(filter(None, stuck), None)

    def close(self) -> bool:
        """Stops every model. Returns False if a module is still running."""
        for engine in self.engines:
            engine.close()
        for encoder in self.encoders.values():
            encoder.loop.stop()
        return all([model.worker.stop(seconds=1) for model in self.models.values()])  # noqa: C419


def ready_service(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    if service.trouble:
        raise fastapi.HTTPException(503, service.trouble, None if service.is_loaded else {"Retry-After": "1"})
    return service


async def ready_models(http: fastapi.Request) -> TextModels:
    models = ready_service(http).text_models
    http.state.model = models.choose(None).name  # For the metrics, until the request has made its choice.
    return models


def ready_encoder(http: fastapi.Request, task: str, name: str | None) -> ServedEncoder:
    service = ready_service(http)
    http.state.model = chosen = choose_model(service.tasks(), task, name)
    return service.encoders[chosen]


ReadyModels = Annotated[TextModels, fastapi.Depends(ready_models)]
