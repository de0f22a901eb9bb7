"""Reads a module's entry function into a graph. A called function becomes a region of its call."""

import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Origin, Value
from hlo.ir.module import Module
from hlo.ir.operations import call_target, callee, is_complex_constant, line_of, printed, symbol
from hlo.ir.tensors import leaf_types
from hloserve.model.errors import InputError

MAX_DEPTH = 100  # Of calls within calls.
# They say where a value lives or what it was called, and do not change it.
_HINTS = frozenset({"result_layout", "xla_shape", "mhlo.sharding", "mhlo.frontend_attributes", "mhlo.original_value"})
_READS_HINTS = re.compile(r"Sharding|SPMD\w+|xla\.sdy\.\w+Shape")  # The custom calls that `unshard` needs them of.
# Some writers leave these out, and that must not make two operations differ.
_DEFAULTS = dict.fromkeys(("indices_are_sorted", "unique_indices", "is_stable"), re.compile("false")) | {
    "precision_config": re.compile(r"\[(#\w+<precision DEFAULT>(, )?)*\]"),
    **dict.fromkeys(
        ("window_strides", "lhs_dilation", "rhs_dilation", "base_dilations", "window_dilations"),
        re.compile(r"array<i64: 1(, 1)*>"),
    ),
    "window_reversal": re.compile(r"array<i1: false(, false)*>"),
    "padding": re.compile(r"dense<0> : .*"),
}
_SYMBOLS = frozenset({"callee", "decomposition", "composite_attributes"})


def from_mlir(module: Module) -> Graph:
    """The entry function as a graph. It takes and returns only tensors: those of a tuple one by one, and no tokens."""
    entry = module.entry()
    builder, line = Builder(module), line_of(entry.location)
    builder.origin = Origin(line)
    block = _only_block(entry)
    leaves = iter([builder.argument(leaf) for each in block.arguments for leaf in leaf_types(each.type)])
    values: dict[ir.Value, Value] = {each: _assemble(builder, each.type, leaves) for each in block.arguments}
    results = _Reader(module).read_block(builder, block, values, (symbol(entry),))
    return builder.finish([leaf for result in results for leaf in _take_apart(builder, result)], line)


class _Reader:
    def __init__(self, module: Module) -> None:
        self._module, self._functions = module, module.functions()
        self._graphs: dict[str, Graph] = {}

    def read_block(
        self, builder: Builder, block: ir.Block, values: dict[ir.Value, Value], stack: tuple[str, ...]
    ) -> list[Value]:
        *body, end = (each.operation for each in block.operations)
        for op in body:
            values.update(zip(op.results, self._read_operation(builder, op, values, stack), strict=True))
        return [self._operand(builder, operand, values) for operand in end.operands]

    def _read_operation(
        self, builder: Builder, op: ir.Operation, values: dict[ir.Value, Value], stack: tuple[str, ...]
    ) -> list[Value]:
        operands = [self._operand(builder, operand, values) for operand in op.operands]
        builder.origin = Origin(line_of(op.location))
        if is_complex_constant(op):
            return [_complex_constant(builder, op)]
        captured = list(_captured(op)) if len(op.regions) else []
        regions = [self._region(_only_block(op, region), captured, builder.origin.line, stack) for region in op.regions]
        regions += [self._function(name, stack) for name in _called(op)]
        operands += [self._operand(builder, outer, values) for outer in captured]
        return builder.add(op.name, operands, op.results.types, _attributes(op), regions, len(captured))

    def _operand(self, builder: Builder, operand: ir.Value, values: dict[ir.Value, Value]) -> Value:
        if operand not in values:  # A constant from outside the region.
            origin = builder.origin
            (values[operand],) = self._read_operation(builder, operand.owner.operation, values, ())  # type: ignore[union-attr]
            builder.origin = origin
        return values[operand]

    def _region(self, block: ir.Block, captured: list[ir.Value], line: int, stack: tuple[str, ...]) -> Graph:
        builder = Builder(self._module)
        values = {each: builder.argument(each.type) for each in (*block.arguments, *captured)}
        return builder.finish(self.read_block(builder, block, values, stack), line)

    def _function(self, name: str, stack: tuple[str, ...]) -> Graph:
        if name not in self._graphs:
            if not (function := self._functions.get(name)):
                raise InputError(f"it calls @{name}, which it does not define")
            line = line_of(function.location)
            if name in stack or len(stack) > MAX_DEPTH:
                raise InputError(f"line {line}: the function is recursive")
            self._graphs[name] = self._region(_only_block(function), [], line, (*stack, name))
        return self._graphs[name]


def _only_block(op: ir.Operation, region: ir.Region | None = None) -> ir.Block:
    blocks = list((op.regions[0] if region is None else region).blocks)
    if not blocks:
        raise InputError(f"line {line_of(op.location)}: the function is declared but has no body")
    if len(blocks) > 1:
        branch = blocks[0].operations[-1].operation
        raise InputError(
            f"line {line_of(branch.location)}: {branch.name} is control flow that XLA cannot read; "
            "export with stablehlo.while and stablehlo.if"
        )
    return blocks[0]


def _called(op: ir.Operation) -> list[str]:
    if "called_computations" in op.attributes:
        return [ir.FlatSymbolRefAttr(each).value for each in ir.ArrayAttr(op.attributes["called_computations"])]
    return [name] if (name := callee(op)) else []


def _captured(op: ir.Operation) -> dict[ir.Value, None]:
    """The outer values that an operation's regions use, as an ordered set.

    Scalar constants are copied into the region instead, as XLA requires in a reduction.
    """
    inner: set[ir.Value] = set()
    outer: dict[ir.Value, None] = {}

    def visit(op: ir.Operation) -> None:
        for block in (block for region in op.regions for block in region.blocks):
            inner.update(block.arguments)
            for each in block.operations:
                outer.update((x, None) for x in each.operands if x not in inner and not _is_small_constant(x))
                visit(each.operation)
                inner.update(each.results)

    visit(op)
    return outer


def _is_small_constant(value: ir.Value) -> bool:
    is_constant = isinstance(value, ir.OpResult) and value.owner.operation.name.endswith(".constant")
    return is_constant and all(size == 1 for size in getattr(value.type, "shape", ()))


def _attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """The attributes that affect what an operation computes, less any that have their default value."""
    needs_hints = op.name == "mhlo.bitcast" or _READS_HINTS.fullmatch(call_target(op) or "")

    def is_kept(name: str) -> bool:
        is_foreign = "." in name and not name.startswith("mhlo.")  # XLA cannot read other tools' attributes.
        is_default = name in _DEFAULTS and _DEFAULTS[name].fullmatch(str(op.attributes[name]))
        return not (is_foreign or is_default or name in _SYMBOLS or (name in _HINTS and not needs_hints))

    return {name: op.attributes[name] for name in op.attributes if is_kept(name)}


def _complex_constant(builder: Builder, op: ir.Operation) -> Value:
    """Builds a complex constant from its real and imaginary parts, since MLIR's bindings cannot read its attribute."""
    type = ir.RankedTensorType(op.results[0].type)
    part = ir.ComplexType(type.element_type).element_type
    if not (found := re.search(r"dense<([^>]*)>", printed(op))):
        raise InputError(f"line {builder.origin.line}: the values of the constant were left out of the file")
    shape = "".join(f"{size}x" for size in type.shape)
    halves: list[str]
    if found[1].startswith('"0x'):
        width = ir.FloatType(part).width // 4
        numbers = re.findall(f".{{{width}}}", found[1][3:-1])
        halves = [f'"0x{"".join(numbers[index::2])}"' for index in (0, 1)]
    else:
        halves = [re.sub(r"\(([^,]*),([^)]*)\)", group, found[1]) for group in (r"\1", r"\2")]
    attributes = [ir.Attribute.parse(f"dense<{half}> : tensor<{shape}{part}>", builder.context) for half in halves]
    parts = [builder.add("stablehlo.constant", [], [each.type], {"value": each})[0] for each in attributes]
    return builder.op("complex", parts, type)


def _assemble(builder: Builder, type: ir.Type, leaves: Iterator[Value]) -> Value:
    """A value of this type, which may be a tuple or a token, built from the next tensors in `leaves`."""
    if isinstance(type, ir.TupleType):
        parts = [_assemble(builder, type.get_type(index), leaves) for index in range(type.num_types)]
        return builder.op("tuple", parts, type)
    return next(leaves) if leaf_types(type) else builder.op("after_all", [], type)


def _take_apart(builder: Builder, value: Value) -> Iterator[Value]:
    """The tensors in a value, which may be a tuple or a token."""
    if isinstance(value.ir_type, ir.TupleType):
        for index in range(value.ir_type.num_types):
            attributes = {"index": ir.Attribute.parse(f"{index} : i32", builder.context)}
            (part,) = builder.add("stablehlo.get_tuple_element", [value], [value.ir_type.get_type(index)], attributes)
            yield from _take_apart(builder, part)
    elif leaf_types(value.ir_type):
        yield value
