"""The Open Inference Protocol over HTTP, with Triton's extensions for binary tensors and for sequences."""

import json
import zlib
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

import fastapi
import numpy as np
import pydantic
from fastapi.exceptions import RequestValidationError
from pydantic import Field, NonNegativeInt
from starlette.routing import Route

from hlo.formats.inputs import Arrays, listing
from hlo.formats.program import Slot, by_key
from hlo.ir.tensors import TensorType
from model.errors import InputError, about
from server.api import tensors
from server.api.body import Body
from server.api.gate import MAX_TENSOR_BYTES
from server.api.preparing import TENSORS
from server.api.service import ready_service
from server.modules.served import ServedModel, Turn

router = fastapi.APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_JSON_LENGTH = "Inference-Header-Content-Length"
_LONG_JSON = 20_000  # Bytes or values. Longer ones are converted off the event loop.
_MAX_JSON_BYTES = 64 << 20


class InputParameters(Body):
    binary_data_size: NonNegativeInt | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"shared_memory_region": ()}


class Input(Body):
    name: str
    datatype: str
    shape: Annotated[list[NonNegativeInt], Field(fail_fast=True, max_length=32)]
    data: Any = None
    parameters: InputParameters | None = None


class OutputParameters(Body):
    binary_data: bool | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"classification": (0,), "shared_memory_region": ()}


class Output(Body):
    name: str
    parameters: OutputParameters | None = None


class Parameters(Body):
    binary_data_output: bool | None = None
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class InferBody(Body):
    id: str | None = None
    model_name: str | None = None
    parameters: Parameters | None = None
    inputs: Annotated[list[Input], Field(fail_fast=True)]
    outputs: Annotated[list[Output], Field(fail_fast=True)] | None = None


def _model(http: fastapi.Request) -> ServedModel:
    service, name = ready_service(http), http.path_params["name"]
    if name in service.refused:
        raise fastapi.HTTPException(400, f"{name} cannot run here: {service.refused[name]}")
    if name not in service.models or http.path_params.get("version", "1") != "1":
        raise fastapi.HTTPException(
            404, f"there is no such model; those here, as version 1, are: {', '.join(service.models) or 'none'}"
        )
    return service.models[name]


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {"name": "hloserve", "version": version("hloserve"), "extensions": ["binary_tensor_data", "sequence"]}


@router.get("/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def ready(http: fastapi.Request) -> dict[str, bool]:
    ready_service(http)
    return {"ready": True}


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(name: str, http: fastapi.Request) -> dict[str, Any]:
    return {"name": _model(http).name, "ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(name: str, http: fastapi.Request) -> dict[str, Any]:
    model = _model(http)
    return {
        "name": name,
        "versions": ["1"],
        "platform": "stablehlo",
        "inputs": [tensors.describe(slot.name, slot.type) for slot in model.inputs if not slot.default],
        "outputs": [tensors.describe(slot.name, slot.type) for slot in model.outputs if not slot.is_state],
    }


async def infer(http: fastapi.Request) -> fastapi.Response:
    model, data = _model(http), await http.body()
    if encoding := http.headers.get("content-encoding"):
        data = await TENSORS.run(_decompress, data, encoding)
    declared = http.headers.get(_JSON_LENGTH, str(len(data)))
    if not declared.isdecimal() or len(declared) > 18 or (length := int(declared)) > len(data):
        raise InputError(f"{_JSON_LENGTH} must be a number of bytes within the body's {len(data)}")
    if length > _MAX_JSON_BYTES:
        raise fastapi.HTTPException(
            413, f"the JSON is past the limit of {_MAX_JSON_BYTES >> 20} MiB; send binary tensors"
        )
    read = partial(_read_request, model, data, length)
    body, arrays = await TENSORS.run(read) if length > _LONG_JSON else read()
    parameters = body.parameters or Parameters()
    wanted = [
        (_find(model.outputs, each.name, "output"), each.name, each.parameters and each.parameters.binary_data)
        for each in body.outputs or [Output(name=slot.name) for slot in model.outputs if not slot.is_state]
    ]
    if len({name for _, name, _ in wanted}) < len(wanted):
        raise InputError("an output is asked for twice")
    turn = parameters.sequence_id and Turn(
        parameters.sequence_id, bool(parameters.sequence_start), bool(parameters.sequence_end)
    )
    if turn and ready_service(http).is_one_of_many and any(slot.is_state for slot in model.inputs):
        raise InputError("replicas do not share a sequence's state; serve this model with one, or pass the state")
    results = await model.infer(arrays, turn or None)
    outputs = {name: results[slot.name] for slot, name, _ in wanted}
    binary = {name for _, name, choice in wanted if (parameters.binary_data_output if choice is None else choice)}
    head = {"model_name": model.name, "model_version": "1"} | ({} if body.id is None else {"id": body.id})
    values = sum(array.size for name, array in outputs.items() if name not in binary)
    reply = partial(_reply, head, outputs, binary)
    return await TENSORS.run(reply) if values > _LONG_JSON else reply()


# Plain routes, for the application to put first. That spares each call FastAPI's routing and its parameters.
ROUTES = [
    Route(f"/v2/models/{path}/infer", infer, methods=["POST"]) for path in ("{name}", "{name}/versions/{version}")
]


def _decompress(data: bytes, encoding: str) -> bytes:
    try:
        if encoding not in ("gzip", "deflate"):
            raise fastapi.HTTPException(415, "Content-Encoding must be gzip or deflate")
        plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MAX_TENSOR_BYTES + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}") from error
    if len(plain) > MAX_TENSOR_BYTES:
        raise fastapi.HTTPException(413, f"the body is larger than the limit of {MAX_TENSOR_BYTES:,} bytes")
    return plain


def _find(slots: tuple[Slot, ...], name: str, side: str) -> Slot:
    if not (found := by_key(slots).get(name)):
        raise InputError(f"there is no {side} named {name[:80]}; the model has {listing(slots)}")
    return found


def _read_request(model: ServedModel, data: bytes, length: int) -> tuple[InferBody, dict[str, np.ndarray]]:
    try:
        body = InferBody.model_validate_json(data[:length])
    except pydantic.ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from error
    rest, arrays = memoryview(data)[length:], {}
    for each in body.inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        if (size is None) == (each.data is None) or (size or 0) > len(rest) or each.name in arrays:
            raise InputError(f"{each.name[:80]} must come once, with either data or a binary_data_size within the body")
        content, rest = (each.data, rest) if size is None else (rest[:size], rest[size:])
        if each.name not in model.model.unused:
            slot = _find(model.inputs, each.name, "input")
            with about(each.name):
                arrays[each.name] = tensors.decode(slot, each.datatype, tuple(each.shape), content)
    if rest:
        raise InputError(f"{len(rest)} bytes follow the last tensor")
    return body, arrays


def _reply(head: dict[str, Any], outputs: Arrays, binary: set[str]) -> fastapi.Response:
    described, parts = [], []
    for name, array in outputs.items():
        entry, flat = tensors.describe(name, TensorType(array.shape, array.dtype)), tensors.encode(array)
        if name in binary:
            parts.append(flat.view(np.uint8).data)
        described.append(
            entry | ({"parameters": {"binary_data_size": flat.nbytes}} if name in binary else {"data": flat.tolist()})
        )
    text = json.dumps(head | {"outputs": described}).encode()
    if not binary:
        return fastapi.Response(text, media_type="application/json")
    headers = {_JSON_LENGTH: str(len(text))}
    return fastapi.Response(b"".join([text, *parts]), headers=headers, media_type="application/octet-stream")
