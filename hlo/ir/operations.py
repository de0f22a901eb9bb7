"""Helpers for reading MLIR's own operations, before they become a graph."""

import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from hloserve.model.errors import InputError


def walk(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operation and all those inside it."""
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from walk(inner.operation)


def printed(op: ir.Operation) -> str:
    return str(op.get_asm(use_local_scope=True))


def line_of(location: ir.Location) -> int:
    match = re.search(r":(\d+):\d+", str(location))
    return int(match[1]) if match else 0


def call_target(op: ir.Operation) -> str | None:
    """What a custom call calls, or None for any other operation."""
    return _name(op, "call_target_name") if op.name.endswith("hlo.custom_call") else None


def callee(op: ir.Operation) -> str | None:
    """The function that a call or a composite stands for."""
    key = {"func.call": "callee", "stablehlo.composite": "decomposition", "mhlo.composite": "decomposition"}
    return ir.FlatSymbolRefAttr(op.attributes[key[op.name]]).value if op.name in key else None


def is_complex_constant(op: ir.Operation) -> bool:
    """Whether it is a constant of complex numbers, whose value MLIR's bindings fail to read."""
    is_constant = op.name.endswith(".constant") and len(op.results) == 1
    return is_constant and isinstance(getattr(op.results[0].type, "element_type", None), ir.ComplexType)


def constant_value(op: ir.Operation) -> ir.Attribute | None:
    is_readable = op.name.endswith(".constant") and "value" in op.attributes and not is_complex_constant(op)
    return op.attributes["value"] if is_readable else None


def symbol(function: ir.Operation) -> str:
    return _name(function, "sym_name")


def _name(op: ir.Operation, key: str) -> str:
    try:
        return ir.StringAttr(op.attributes[key]).value_bytes.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"line {line_of(op.location)}: a name is not UTF-8") from error


def function_type(function: ir.Operation) -> ir.FunctionType:
    return ir.FunctionType(ir.TypeAttr(function.attributes["function_type"]).value)
