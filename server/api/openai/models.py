"""/v1/models. OpenAI's clients and Anthropic's ask the same route, so a model has the fields of both."""

from typing import Annotated

import fastapi

from server.api.call import Json
from server.api.errors import FieldError
from server.api.paging import page
from server.api.service import ready_service

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])


def _described(http: fastapi.Request) -> dict[str, Json]:
    models = ready_service(http).text_models
    tasks = models.tasks()
    http.state.model = next(iter(tasks))  # For the metrics.
    contexts = {name: each.engine.limits.max_context for name, each in models.items()}
    return {name: _describe(name, task, contexts.get(name)) for name, task in tasks.items()}


def _describe(name: str, task: str, context: int | None) -> Json:
    for_openai = {"object": "model", "created": 0, "owned_by": "hloserve"}
    for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": name, "lifecycle": "active"}
    return {"id": name, **for_openai, **for_anthropic, "max_input_tokens": context, "task": task}


@router.get("/models")
async def list_models(
    http: fastapi.Request,
    limit: Annotated[int | None, fastapi.Query(ge=1)] = None,
    after_id: str | None = None,
    before_id: str | None = None,
) -> Json:
    return page(list(_described(http).values()), limit, after_id, before_id)


@router.get("/models/{name:path}")
async def get_model(name: str, http: fastapi.Request) -> Json:
    if name not in (models := _described(http)):
        raise FieldError("model", f"the models here are: {', '.join(models)}", "model_not_found", 404)
    return models[name]
