"""/v1/models."""

import fastapi

from server.api.call import Json
from server.api.choosing import Tasks
from server.api.errors import FieldError
from server.api.service import ready_service

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])


def _tasks(http: fastapi.Request) -> Tasks:
    tasks = ready_service(http).text_models.tasks()
    http.state.model = next(iter(tasks))  # For the metrics.
    return tasks


def _describe(name: str, task: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "hloserve", "task": task}


@router.get("/models")
async def list_models(http: fastapi.Request) -> Json:
    return {"object": "list", "data": [_describe(*each) for each in _tasks(http).items()]}


@router.get("/models/{name:path}")
async def get_model(name: str, http: fastapi.Request) -> Json:
    if name not in (tasks := _tasks(http)):
        raise FieldError("model", f"the models here are: {', '.join(tasks)}", "model_not_found", 404)
    return _describe(name, tasks[name])
