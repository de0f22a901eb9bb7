"""The Open Inference Protocol over HTTP, with Triton's extensions for binary tensors and for sequences."""

from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

import fastapi
import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt
from starlette.routing import Route

from hlo.formats.inputs import listing
from hlo.formats.program import Slot, by_key
from hlo.run import budget
from hloserve.model.errors import InputError, OutOfMemoryError, about
from server.api import tensor_json, tensor_reply, tensors
from server.api.body import Body
from server.api.errors import invalid_body
from server.api.preparing import TENSORS
from server.api.service import ready_service
from server.api.uploads import JSON_LENGTH, MAX_TENSOR_JSON_BYTES
from server.engine.request import QueueFullError
from server.modules.served import SequenceStep, ServedModel

router = fastapi.APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_LONG_JSON = 20_000  # Bytes. Longer ones are converted off the event loop.
_MAY_BE_BINARY: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}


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

    def is_binary(self, default: bool) -> bool:
        choice = self.parameters.binary_data if self.parameters else None
        return default if choice is None else choice


class Parameters(Body):
    binary_data_output: bool | None = None
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None

    def sequence_step(self, key_index: int | None) -> SequenceStep | None:
        if not self.sequence_id:
            return None
        return SequenceStep(key_index, self.sequence_id, bool(self.sequence_start), bool(self.sequence_end))


class InferBody(Body):
    id: str | None = None
    model_name: str | None = None
    parameters: Parameters | None = None
    inputs: Annotated[list[Input], Field(fail_fast=True)]
    outputs: Annotated[list[Output], Field(fail_fast=True)] | None = None


async def _version(version: str) -> None:
    """Declares the parameter in the OpenAPI document."""


_VERSION = fastapi.Depends(_version)


def _model(http: fastapi.Request) -> ServedModel:
    service, name = ready_service(http), http.path_params["name"]
    if name in service.refused:
        raise fastapi.HTTPException(400, f"{name} cannot run here: {service.refused[name]}")
    if name not in service.models or http.path_params.get("version", "1") != "1":
        raise fastapi.HTTPException(
            404, f"there is no such model; those here, as version 1, are: {', '.join(service.models) or 'none'}"
        )
    http.state.model = name
    return service.models[name]


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {"name": "hloserve", "version": version("hloserve"), "extensions": ["binary_tensor_data", "sequence"]}


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready", dependencies=[_VERSION])
async def model_ready(name: str, http: fastapi.Request) -> dict[str, Any]:
    if overdue := _model(http).overdue(ready_service(http).infer_timeout):
        raise fastapi.HTTPException(503, overdue)
    return {"name": name, "ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}", dependencies=[_VERSION])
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
    try:
        return await _infer(http)
    except OutOfMemoryError as error:
        if error.could_fit and http.app.state.service.requests_in_flight > 1:
            raise QueueFullError(f"{error} beside the other requests; try again shortly") from error
        raise


async def _infer(http: fastapi.Request) -> fastapi.Response:
    service, model, data = ready_service(http), _model(http), http.state.body
    declared = http.headers.get(JSON_LENGTH, str(len(data)))
    if not declared.isdecimal() or len(declared) > 18 or (length := int(declared)) > len(data):
        raise InputError(f"{JSON_LENGTH} must be a number of bytes within the body's {len(data)}")
    if length > MAX_TENSOR_JSON_BYTES:
        raise fastapi.HTTPException(
            413, f"the JSON is past the limit of {MAX_TENSOR_JSON_BYTES >> 20} MiB; send binary tensors"
        )
    is_long = length > _LONG_JSON or len(data) >= budget.SMALL_BYTES  # Decoding so much may have to wait for memory.
    read = partial(_read_request, model, data, length)
    body, arrays = await TENSORS.run(read) if is_long else read()
    parameters = body.parameters or Parameters()
    wanted = body.outputs or [Output(name=slot.name) for slot in model.outputs if not slot.is_state]
    slots = {each.name: _find(model.outputs, each.name, "output") for each in wanted}
    if len(slots) < len(wanted):
        raise InputError("an output is asked for twice")
    step = parameters.sequence_step(http.state.key_index)
    if step and service.is_one_of_many and any(slot.is_state for slot in model.inputs):
        raise InputError("replicas do not share a sequence's state; serve this model with one, or pass the state")
    results = await model.infer(arrays, step, service.infer_timeout)
    outputs = {name: results[slot.name] for name, slot in slots.items()}
    binary = {each.name for each in wanted if each.is_binary(default=bool(parameters.binary_data_output))}
    head = {"model_name": model.name, "model_version": "1"} | ({} if body.id is None else {"id": body.id})
    return await tensor_reply.reply(head, outputs, binary)


# Plain routes, for the application to put first. That spares each call FastAPI's routing and its parameters.
ROUTES = [
    Route(f"/v2/models/{path}/infer", infer, methods=["POST"]) for path in ("{name}", "{name}/versions/{version}")
]


@router.post("/models/{name}/infer", responses=_MAY_BE_BINARY)
@router.post("/models/{name}/versions/{version}/infer", responses=_MAY_BE_BINARY, dependencies=[_VERSION])
async def model_infer(name: str, body: InferBody, http: fastapi.Request) -> fastapi.Response:
    # The plain routes come first, so this only describes them in the OpenAPI document.
    return await infer(http)


def _find(slots: tuple[Slot, ...], name: str, side: str) -> Slot:
    if not (found := by_key(slots).get(name)):
        raise InputError(f"there is no {side} named {name[:80]}; the model has {listing(slots)}")
    return found


def _read_request(model: ServedModel, data: bytearray, length: int) -> tuple[InferBody, dict[str, np.ndarray]]:
    """The body and its input tensors. The first `length` bytes are JSON, and binary tensors follow."""
    document, long_arrays = tensor_json.cut_out_arrays(data, length)
    try:
        body = InferBody.model_validate_json(document)
    except pydantic.ValidationError as error:
        raise invalid_body(error) from error
    rest, arrays = memoryview(data)[length:], {}
    for each in body.inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        if (size is None) == (each.data is None) or (size or 0) > len(rest) or each.name in arrays:
            raise InputError(f"{each.name[:80]} must come once, with either data or a binary_data_size within the body")
        values = long_arrays.get(each.data, each.data) if isinstance(each.data, str) else each.data
        content, rest = (values, rest) if size is None else (rest[:size], rest[size:])
        if each.name not in model.model.unused:
            slot, shape = _find(model.inputs, each.name, "input"), tuple(each.shape)
            with budget.HOST.claim(tensors.decoding_bytes(slot, shape, content), "reading it"), about(each.name):
                arrays[each.name] = tensors.decode(slot, each.datatype, shape, content)
    if rest:
        raise InputError(f"{len(rest)} bytes follow the last tensor")
    return body, arrays
