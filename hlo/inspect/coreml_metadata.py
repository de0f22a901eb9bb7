"""Describes a compiled Core ML model from its metadata.json alone."""

from pathlib import Path
from typing import Annotated, Literal, NoReturn

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Json, RootModel
from pydantic.alias_generators import to_camel, to_snake

from hlo.formats.coreml.mil import SUPPORTED
from hlo.formats.coreml.program import MAX_BYTES
from hlo.formats.program import Function, Program, Slot
from hlo.formats.read import read_limited
from hlo.inspect.summary import FunctionSummary, Summary, bucket_lengths, describe_slots
from hlo.ir.tensors import TensorType
from hloserve.checkpoints.files import read_json, reading
from hloserve.model.errors import InputError

_ALONE = "this file describes a model and does not hold it; name its .mlmodelc folder"


class _Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Feature(_Record):
    name: str
    data_type: Literal["Float16", "Float32", "Double", "Int8", "Int32"]
    shape: Json[list[int]]  # Of a flexible one, the default.


class _Function(_Record):
    name: str = "main"
    input_schema: list[_Feature]
    output_schema: list[_Feature]
    state_schema: list[_Feature] = []
    ml_program_operation_type_histogram: dict[str, int] = {}
    functions: list["_Function"] = []


class _Metadata(RootModel):
    root: Annotated[list[_Function], Field(min_length=1)]


def summarise_metadata(path: Path, device: str) -> Summary:
    with reading(path):
        if b"ProgramOperationTypeHistogram" not in read_limited(path, MAX_BYTES):
            raise InputError("it is neither a module nor the metadata.json of a compiled Core ML program")
    model = read_json(path, _Metadata).root[0]
    functions, summaries = [], []
    for each in model.functions or [model]:
        inputs, outputs = (
            _slots(schema) + _slots(each.state_schema, is_state=True)
            for schema in (each.input_schema, each.output_schema)
        )
        functions.append(Function(each.name, inputs, outputs, _cannot_lower))
        counts = sorted(each.ml_program_operation_type_histogram.items(), key=lambda pair: -pair[1])
        operations = {to_snake(name.rpartition(".")[2]).replace("_1_d", "_1d"): count for name, count in counts}
        unknown = [name for name in operations if name not in SUPPORTED]
        obstacle = f"these operations are not supported: {', '.join(unknown)}" if unknown else _ALONE
        summaries.append(
            FunctionSummary(each.name, describe_slots(inputs), describe_slots(outputs), operations, obstacle)
        )
    program = Program(path, "Core ML metadata", {each.name: each for each in functions})
    return Summary(str(path), program.form, device, summaries, bucket_lengths(program))


def _slots(features: list[_Feature], *, is_state: bool = False) -> tuple[Slot, ...]:
    types = (TensorType(tuple(each.shape), np.dtype(each.data_type.lower())) for each in features)
    return tuple(Slot(each.name, each.name, type, None, is_state) for each, type in zip(features, types, strict=True))


def _cannot_lower(types: object) -> NoReturn:
    raise InputError(_ALONE)
