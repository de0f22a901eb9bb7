"""Turns one function of a module into what XLA compiles: a `main` of fixed sizes, for one device."""

import io
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import jax
from jax.extend.mlir import refine_polymorphic_shapes
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from hlo.formats.read import Module, run_passes
from hlo.ir.operations import (
    SHARDING_HINTS,
    call_target,
    callee,
    constant_value,
    function_type,
    is_placement,
    line_of,
    symbol,
    walk,
)
from hlo.ir.tensors import leaf_types
from hlo.ir.xla import first_line
from hlo.run.checks import CHECKS, Check
from model.errors import InputError

_LARGE = 4096  # Elements of a constant that is worth keeping out of the compiled code.


class Prepared(NamedTuple):
    code: bytes
    constants: list[ir.Attribute]  # `main` takes their values after its own arguments.
    checks: list[Check]  # `main` returns the two operands of each after its own results.


def prepare(module: Module, arguments: Sequence[tuple[int, ...] | int]) -> Prepared:
    """Each of `arguments` is the shape of a tensor that the entry function takes, or a number to compile in."""
    with module.parsed.context, ir.Location.unknown():
        copy = module.parsed.operation.clone(ip=False).operation
        try:
            main = _wrap_entry(copy, symbol(module.entry()), arguments)
            _inline_calls(main, ir.SymbolTable(copy))
            run_passes(copy, "symbol-dce")
            _drop_annotations(copy)
            constants, checks = _lift_constants(main), _return_checks(main)
            if module.is_dynamic:
                run_passes(copy, "func.func(shape-legalize-to-stablehlo)")
            copy.write_bytecode(stream := io.BytesIO())
            code = refine_polymorphic_shapes(stream.getvalue()) if module.is_dynamic else stream.getvalue()
        except (ir.MLIRError, jax.errors.JaxRuntimeError) as error:
            raise InputError(f"the module does not take these shapes: {first_line(error)}") from error
    return Prepared(code, constants, checks)


def constants_module(constants: Sequence[ir.Attribute]) -> bytes:
    """Returns them. XLA decodes types that MLIR's bindings cannot."""
    with constants[0].context, ir.Location.unknown():
        module = ir.Module.create()
        main = func.FuncOp("main", ([], [each.type for each in constants]), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.regions[0].blocks.append()):
            func.ReturnOp([stablehlo.constant(each) for each in constants])
        module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def _wrap_entry(module: ir.Operation, name: str, arguments: Sequence[tuple[int, ...] | int]) -> ir.Operation:
    """A new `main` has none of the old one's attributes, so no argument is donated or sharded."""
    body = module.regions[0].blocks[0]
    for attribute in list(module.attributes):
        del module.attributes[attribute]
    functions = {symbol(op): op for op in _body(module) if op.name == "func.func"}
    for function in functions.values():
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    if "main" in functions:
        renamed = max(functions, key=len) + "_"
        ir.SymbolTable.replace_all_symbol_uses("main", renamed, module)
        ir.SymbolTable.set_symbol_name(functions["main"], renamed)
    entry, type = symbol(functions[name]), function_type(functions[name])

    main = func.FuncOp("main", ([], []), ip=ir.InsertionPoint(body))
    block = main.regions[0].blocks.append()
    with ir.InsertionPoint(block):
        leaves = []
        for leaf, given in zip((leaf for each in type.inputs for leaf in leaf_types(each)), arguments, strict=True):
            if isinstance(given, int):
                value = stablehlo.constant(ir.Attribute.parse(f"dense<{given}> : {leaf}"))
            else:
                value = block.add_argument(
                    ir.RankedTensorType.get(given, ir.RankedTensorType(leaf).element_type), ir.Location.unknown()
                )
            leaves.append(value if value.type == leaf else stablehlo.convert(leaf, value))
        remaining = iter(leaves)
        call = func.CallOp(type.results, entry, [_assemble(each, remaining) for each in type.inputs])
        func.ReturnOp([leaf for result in call.results for leaf in _take_apart(result)])
    _update_type(main.operation)
    return main.operation


def _assemble(type: ir.Type, leaves: Iterator[ir.Value]) -> ir.Value:
    if isinstance(type, ir.TupleType):
        return stablehlo.tuple([_assemble(type.get_type(index), leaves) for index in range(type.num_types)])
    return next(leaves) if leaf_types(type) else stablehlo.create_token()


def _take_apart(value: ir.Value) -> list[ir.Value]:
    if isinstance(value.type, ir.TupleType):
        parts = [stablehlo.get_tuple_element(value, index) for index in range(value.type.num_types)]
        return [leaf for part in parts for leaf in _take_apart(part)]
    return [value] if leaf_types(value.type) else []


def _update_type(main: ir.Operation) -> None:
    block = main.regions[0].blocks[0]
    types = [each.type for each in block.arguments], [each.type for each in block.operations[-1].operands]
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def _inline_calls(main: ir.Operation, functions: ir.SymbolTable) -> None:
    """Those that lead to large constants or to checks. jaxlib's MLIR has no inliner for func.call."""

    @cache
    def matters(name: str) -> bool:
        return any(_is_large(op) or call_target(op) in CHECKS or is_wanted(op) for op in _body(functions[name]))

    def is_wanted(op: ir.Operation) -> bool:
        return op.name == "func.call" and matters(str(callee(op)))

    while calls := list(filter(is_wanted, _body(main))):
        for call in calls:
            copy = functions[str(callee(call))].clone(ip=False)
            for argument, operand in zip(copy.regions[0].blocks[0].arguments, call.operands, strict=True):
                argument.replace_all_uses_with(operand)
            *body, end = _body(copy)
            for op in body:
                op.move_before(call)
            for result, value in zip(call.results, end.operands, strict=True):
                result.replace_all_uses_with(value)
            call.erase()
            copy.erase()


def _body(function: ir.Operation | ir.OpView) -> list[ir.Operation]:
    return [each.operation for each in function.regions[0].blocks[0].operations]


def _is_large(op: ir.Operation) -> bool:
    value = constant_value(op)
    return isinstance(value, ir.DenseElementsAttr) and len(value) >= _LARGE and not value.is_splat


def _drop_annotations(module: ir.Operation) -> None:
    for op in list(walk(module)):
        for name in list(op.attributes):
            is_foreign = "." in name and not name.startswith("mhlo.")  # XLA cannot read other tools' attributes.
            if is_foreign or name in (*SHARDING_HINTS, "arg_attrs", "res_attrs"):
                del op.attributes[name]
        if is_placement(op) or op.name in ("sdy.mesh", "sdy.sharding_group"):
            for result, operand in zip(op.results, op.operands, strict=False):
                result.replace_all_uses_with(operand)
            op.erase()


def _lift_constants(main: ir.Operation) -> list[ir.Attribute]:
    """As arguments, weights are held once for all functions and sizes, and XLA cannot expand compressed ones."""
    block = main.regions[0].blocks[0]
    lifted: dict[ir.Attribute, ir.Value] = {}
    for op in filter(_is_large, _body(main)):
        if (value := op.attributes["value"]) not in lifted:
            lifted[value] = block.add_argument(value.type, op.location)
        op.results[0].replace_all_uses_with(lifted[value])
        op.erase()
    _update_type(main)
    return list(lifted)


def _return_checks(main: ir.Operation) -> list[Check]:
    block, checks = main.regions[0].blocks[0], []
    *body, end = _body(main)
    results = list(end.operands)
    for op in body:
        if (target := call_target(op)) in CHECKS and (len(op.operands), len(op.results)) == (2, 0):
            checks.append(Check(str(target), line_of(op.location)))
            results += op.operands
            op.erase()
    end.erase()
    func.ReturnOp(results, ip=ir.InsertionPoint(block))
    _update_type(main)
    return checks
