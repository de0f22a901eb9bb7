"""Loading and unloading LoRA adapters while the server runs, by vLLM's routes."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import fastapi
from fastapi.responses import PlainTextResponse
from pydantic import Field

from server.api.adapter_folder import AdapterFolder
from server.api.body import Body
from server.api.errors import FieldError
from server.api.preparing import WorkQueue
from server.api.service import ready_service
from server.engine.adapter_slots import AdapterSlots

logger = logging.getLogger("hloserve")
router = fastapi.APIRouter(prefix="/v1", tags=["Adapters"])

_LOADS = WorkQueue("their adapter to be loaded", threads=1)


class UnloadBody(Body):
    lora_name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,128}$")]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"is_3d_lora_weight": (False,)}


def _changeable(http: fastapi.Request) -> tuple[AdapterFolder, AdapterSlots]:
    service = ready_service(http)
    if not service.adapter_folder or not service.engine:
        raise fastapi.HTTPException(403, "adapters can be changed only on a server that was started with --lora-folder")
    return service.adapter_folder, service.engine.adapters


@router.post("/load_lora_adapter", response_class=PlainTextResponse)
async def load_adapter(body: LoadBody, http: fastapi.Request) -> str:
    (folder, adapters), name = _changeable(http), body.lora_name
    if name in ready_service(http).tasks() and name not in adapters.names:
        raise FieldError("lora_name", f"{name} is another model's name")

    def load() -> None:
        adapters.load(folder.open(name, body.lora_path), replaces=bool(body.load_inplace))
        logger.info("Loaded the adapter %a from %a.", name, body.lora_path)

    await _LOADS.run(load)
    return f"Success: LoRA adapter '{name}' added successfully."


@router.post("/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_adapter(body: UnloadBody, http: fastapi.Request) -> str:
    _, adapters = _changeable(http)
    adapters.unload(body.lora_name)
    logger.info("Unloaded the adapter %a.", body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
