"""Opens a .mlmodelc folder, or its model.mil."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp

from hlo.formats.coreml.convert import Converter, SourceText
from hlo.formats.coreml.dump import make_dump
from hlo.formats.coreml.mil import parse_mil
from hlo.formats.coreml.values import tensor_type
from hlo.formats.program import Function, Lowered, Program, Slot, Weight, check_ranges
from hlo.formats.read import read_limited
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError, about

MAX_BYTES = 32 << 20


def open_coreml(path: Path) -> Program:
    file = path / "model.mil" if path.is_dir() else path
    if path.is_dir() and not file.is_file():
        raise InputError("it has no model.mil; only ML programs are read, not Core ML's older neural networks")
    data = read_limited(file, MAX_BYTES)
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    source = SourceText(text.split("\n"), hashlib.sha256(data).hexdigest())
    functions = {each.name: _function(Converter(each, file.parent, source)) for each in parse_mil(text)}
    return Program(path, "Core ML program", functions)


def _function(converter: Converter) -> Function:
    mil = converter.function
    declared = mil.declared()
    states = [name for name, type in mil.inputs.items() if type.is_state]

    def slots(side: str, names: list[str]) -> tuple[Slot, ...]:
        made = []
        for index, name in enumerate(dict.fromkeys([*names, *states])):
            type, is_state = tensor_type(declared[name]), name in states
            if is_state and not type.is_static:
                raise InputError(f"the state {name} must have a fixed size")
            made.append(Slot(name, f"{side}_{index}", type, Weight.zeros(type) if is_state else None, is_state))
        return tuple(made)

    with about(f"line {mil.line}"):
        inputs = slots("input", [name for name in mil.inputs if name not in states])
        outputs = slots("output", mil.outputs)
        for slot in inputs:
            shape, limits = mil.default_shapes.get(slot.name), mil.ranges.get(slot.name)
            is_shape_wrong = shape and (not slot.type.admits(shape) or min(shape) < 0)
            if is_shape_wrong or (limits and len(limits) != len(slot.type.shape)):
                raise InputError(f"the flexible shapes of {slot.name} do not fit its type")
    weights = list(dict.fromkeys(each for constant in converter.constants.values() for each in constant.stored))

    def call(*arrays: jax.Array) -> list[jax.Array]:
        stored = dict(zip(weights, arrays[len(inputs) :], strict=True))
        given = {slot.name: array for slot, array in zip(inputs, arrays, strict=False)}
        results = converter.evaluate(given, lambda constant: constant.build(stored.__getitem__))
        return [jnp.asarray(results[slot.name]).astype(slot.type.dtype) for slot in outputs]

    @lru_cache(1)  # A size is checked, and then compiled.
    def lower_for(types: tuple[TensorType, ...]) -> Lowered:
        check_ranges({slot.name: type for slot, type in zip(inputs, types, strict=True)}, mil.ranges)
        module = converter.lower(call, [*types, *(weight.type for weight in weights)])
        return Lowered(module, [*(slot.name for slot in inputs), *weights])

    def lower(types: Mapping[str, TensorType]) -> Lowered:
        return lower_for(tuple(types[slot.name] for slot in inputs))

    return Function(
        mil.name,
        inputs,
        outputs,
        lower,
        usual_shapes=mil.default_shapes,
        ranges=mil.ranges,
        own_dump=partial(make_dump, converter),
        weights=tuple(weights),
    )
