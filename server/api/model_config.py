"""Triton's extension of the Open Inference Protocol that gives a model's configuration."""

from collections.abc import Iterable

import fastapi

from server.api import inference
from server.api.call import Json

router = fastapi.APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


@router.get("/models/{name}/config")
async def model_config(name: str, http: fastapi.Request) -> Json:
    """The model's metadata as Triton's `ModelConfig`. A `max_batch_size` of 0 says that `dims` are whole shapes."""
    metadata = await inference.model_metadata(name, http)
    return {
        "name": name,
        "platform": metadata["platform"],
        "backend": "hloserve",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": 0,
        "input": _tensors(metadata["inputs"], format="FORMAT_NONE", optional=False),
        "output": _tensors(metadata["outputs"]),
    }


@router.get("/models/{name}/versions/{version}/config")
async def version_config(name: str, version: str, http: fastapi.Request) -> Json:
    return await model_config(name, http)


def _tensors(described: Iterable[Json], **fields: object) -> list[Json]:
    return [
        {"name": each["name"], "data_type": f"TYPE_{each['datatype']}", "dims": each["shape"], **fields}
        for each in described
    ]
