"""Runs a Core ML function's statements under JAX's tracer, which gives StableHLO.

A Core ML type is the least precision that a value may have, so float16 is computed in float32. As it is written,
a norm overflows float16 on the activations of real models.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hlo.formats.coreml.mil import Blob, MilFunction, Statement
from hlo.formats.coreml.operations import MOVING, OPERATIONS, Layers, Value
from hlo.formats.coreml.values import stored_weight, tensor_type, unpack, written_value
from hlo.formats.program import Weight
from hlo.formats.read import Module
from hlo.formats.tracing import lower_with_constants
from hlo.ir.operations import walk
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError, about

_SMALL = 4096  # Elements. Known values of up to this size are computed while converting.
_SCOPE = re.compile(r"mil_line_(\d+)")
_MAX_NESTING = 8

Fetch = Callable[[Weight], Value]


@dataclass(frozen=True)
class Constant:
    """A weight as the program uses it, which may be made from several as they are stored."""

    statement: Statement
    key: Hashable
    stored: tuple[Weight, ...]
    build: Callable[[Fetch], Value]
    depth: int = 0


class SourceText(NamedTuple):
    lines: list[str]
    sha256: str


class Converter:
    """One Core ML function, sorted into its constants and its body, and ready to be traced for any input types."""

    def __init__(self, function: MilFunction, folder: Path, source: SourceText) -> None:
        self.function, self._source = function, source
        self.constants: dict[str, Constant] = {}
        self._known: dict[str, Value] = {}
        self.body: list[Statement] = []
        for statement in function.statements:
            with about(f"line {statement.line}"):
                if statement.literal:
                    self._add_literal(statement, folder)
                elif statement.operation.startswith("constexpr_"):
                    self.constants[str(statement.name)] = self._expression(statement)
                else:
                    self.body.append(statement)

    def _add_literal(self, statement: Statement, folder: Path) -> None:
        assert statement.literal
        assert statement.name
        type, value = statement.literal
        if type != statement.type:
            raise InputError(f"{statement.name} is declared with another type than its value's")
        if isinstance(value, Blob):
            weight = stored_weight(type, value, folder)
            self.constants[statement.name] = Constant(
                statement, weight, (weight,), lambda get: unpack(get(weight), type)
            )
        elif isinstance(array := written_value(statement.literal), str) or array.dtype.kind != "f" or array.size < 2:
            self._known[statement.name] = array
        else:
            weight = Weight.of(array)
            self.constants[statement.name] = Constant(statement, weight, (weight,), lambda get: get(weight))

    def _expression(self, statement: Statement) -> Constant:
        """The weight that a `constexpr_` statement decompresses from other constants."""
        names = [name for _, name in statement.uses()]
        if unknown := [name for name in names if name not in self.constants and name not in self._known]:
            raise InputError(f"{statement.operation} takes only constants, and {unknown[0]} is not one")
        parts = {name: self.constants[name] for name in names if name in self.constants}
        if (depth := 1 + max((each.depth for each in parts.values()), default=0)) > _MAX_NESTING:
            raise InputError(f"compressed weights are nested deeper than the limit of {_MAX_NESTING}")

        def build(get: Fetch) -> Value:
            values = {name: parts[name].build(get) if name in parts else self._known[name] for name in names}
            return _apply(statement, values, folds=True)

        key = (
            statement.operation,
            *((key, parts[name].key if name in parts else name) for key, name in statement.uses()),
        )
        return Constant(statement, key, tuple(each for part in parts.values() for each in part.stored), build, depth)

    def evaluate(self, inputs: Mapping[str, Value], constant: Callable[[Constant], Value]) -> dict[str, Value]:
        """Runs the body, and returns the outputs and the final states. `constant` gives each weight's value."""
        values = self._known | dict(inputs)

        def value_of(name: str) -> Value:
            if name not in values:
                values[name] = constant(self.constants[name])
            return values[name]

        states = [name for name, type in self.function.inputs.items() if type.is_state]
        declared = self.function.declared()
        for statement in self.body:
            operands = {name: value_of(name) for _, name in statement.uses()}
            if not statement.operation.endswith("_state"):
                values[str(statement.name)] = _apply(statement, operands)
                continue
            state, data = (str(statement.arguments.get(key)) for key in ("input", "data"))
            if state not in states:
                raise InputError(f"line {statement.line}: {state} is not a state")
            moved = statement.name or data
            if moved not in declared or declared[moved].element != declared[state].element:
                raise InputError(f"line {statement.line}: {moved} does not have the element type of {state}")
            if statement.name:
                values[statement.name] = values[state]
            elif getattr(new := operands[data], "shape", None) != (old := values[state]).shape:
                raise InputError(f"line {statement.line}: {data} does not have the shape of {state}")
            else:
                values[state] = new if isinstance(new, Layers) or isinstance(old, Layers) else new.astype(old.dtype)
        return {name: value_of(name) for name in (*self.function.outputs, *states)}

    def lower(self, function: Callable[..., Sequence[Value]], types: Sequence[TensorType]) -> Module:
        """Traces `function` to a module, in which each operation has the line of the statement that it came from."""

        def main(*arguments: jax.Array) -> list[jax.Array]:
            with jax.disable_jit():  # Inner functions would be shared between lines.
                return list(function(*arguments))

        arguments = (jax.ShapeDtypeStruct(*type) for type in types)
        parsed: Any = lower_with_constants(jax.jit(main, keep_unused=True), *arguments).compiler_ir()
        for op in walk(parsed.operation):
            scope = _SCOPE.search(str(op.location))
            op.location = ir.Location.file("-", int(scope[1]) if scope else self.function.line, 1, parsed.context)
        return Module(parsed, self._source.lines, self._source.sha256, "Core ML program")


def _apply(statement: Statement, values: Mapping[str, Value], *, folds: bool = False) -> Value:
    """Computes one statement. Known operands use NumPy if they are small or `folds` is set, and all else JAX."""
    assert statement.type
    is_moving = statement.operation in MOVING
    with about(f"line {statement.line}"), about(statement.operation), jax.named_scope(f"mil_line_{statement.line}"):
        declared = tensor_type(statement.type)
        cast_to = values.get(str(statement.arguments.get("dtype")))
        if statement.operation == "cast" and str(cast_to) != statement.type.element:
            raise InputError(f"its dtype is not {statement.type.element}, which {statement.name} is declared as")
        try:
            is_known = all(
                isinstance(each, str) or (isinstance(each, np.ndarray) and (folds or each.size <= _SMALL))
                for each in values.values()
            )
            ready = {name: each if is_moving else _widened(each, is_known) for name, each in values.items()}
            arguments = {
                key: ready[names] if isinstance(names, str) else [ready[name] for name in names]
                for key, names in statement.arguments.items()
            }
            with np.errstate(all="ignore"):
                result = OPERATIONS[statement.operation](np if is_known else jnp, **arguments)
                if not isinstance(result, Layers):
                    result = result if isinstance(result, jax.Array) else np.asarray(result)
                    if not (is_moving and declared.is_float):
                        result = result.astype(np.float32 if declared.is_float else declared.dtype)
        except InputError:
            raise
        except Exception as error:  # NumPy and JAX refuse bad arguments in many ways.
            raise InputError(str(error).partition("\n")[0].rpartition("() ")[2][:200]) from error
        if not declared.admits(result.shape):
            raise InputError(f"it gives {list(result.shape)}, but {statement.name} is declared as {declared}")
    return result


def _widened(value: Value, is_known: bool) -> Value:
    if isinstance(value, str):
        return value
    if isinstance(value, Layers):
        value = jnp.stack(value.parts)
    elif not is_known and value.size > _SMALL:
        value = jnp.asarray(value)
    return value.astype(np.float32) if value.dtype == np.float16 else value
