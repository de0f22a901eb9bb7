"""Copies part of a graph into a module of its own, and runs that on the CPU."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func
from rich.filesize import decimal

from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.operations import SHARDING_HINTS, call_target, is_collective, is_elided, talks_to_host, walk
from hlo.ir.tensors import TensorType
from hlo.ir.xla import compile_module, memory_needed, to_device
from model.errors import InputError
from model.machine import usable_memory

_SMALL = 1_000_000  # Elements. Below this, optimising takes longer than it saves.
# XLA's own spellings of operations that StableHLO lacks. No other custom call is ever run.
_PURE_CALLS = frozenset({"mhlo.erf", "mhlo.tan", "mhlo.topk"})


def check_runnable(nodes: Sequence[Node]) -> None:
    for node in nodes:
        for op in walk(node.op):
            dialect, _, name = op.name.partition(".")
            if name == "while":
                raise InputError(f"line {node.line}: {op.name} is a loop; export with the layers unrolled")
            if talks_to_host(op):
                raise InputError(f"line {node.line}: {call_target(op) or op.name} is an exchange with the host")
            if is_collective(op):
                raise InputError(f"line {node.line}: {op.name} is for several devices; export for one")
            if name == "custom_call" and call_target(op) not in _PURE_CALLS:
                raise InputError(f"line {node.line}: what the custom call @{call_target(op)} computes is not known")
            if dialect not in ("stablehlo", "chlo", "mhlo") and op.name != "arith.constant":
                raise InputError(f"line {node.line}: {op.name} is not a StableHLO operation")
        if is_elided(node.op):
            raise InputError(f"line {node.line}: the constant's values were left out when the module was printed")


def check_memory(needed: int) -> None:
    if needed > (limit := usable_memory() * 3 // 4):
        raise InputError(
            f"one stage needs {decimal(needed)} of memory, and {decimal(limit)} can be used here; "
            "export with a smaller batch, length or cache"
        )


def aligned_empty(type: TensorType) -> np.ndarray:
    """An array that XLA can read without a copy."""
    size = type.size * type.dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(type.dtype).reshape(type.shape)


def on_cpu(array: np.ndarray | jax.Array) -> jax.Array:
    return to_device(array, jax.devices("cpu")[0])


class Slice:
    """Computes `outputs` from `inputs`. An accelerator's faster, coarser float32 would hide faults."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._executable = _compile(str(_as_module(inputs, outputs)), sum(each.type.size for each in inputs) < _SMALL)
        check_memory(memory_needed(self._executable))

    def __call__(self, arrays: Sequence[np.ndarray | jax.Array]) -> list[np.ndarray]:
        return [np.asarray(output) for output in self._executable.execute([on_cpu(array) for array in arrays])]


@lru_cache(maxsize=128)  # Two dumps of one model have most of their stages in common.
def _compile(text: str, is_small: bool) -> xla_client.LoadedExecutable:
    return compile_module(text, jax.devices("cpu")[0], quickly=is_small)


def _as_module(inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Module:
    with outputs[0].ir_type.context, ir.Location.unknown():
        module = ir.Module.create()
        types = ([value.ir_type for value in inputs], [value.ir_type for value in outputs])
        function = func.FuncOp("main", ir.FunctionType.get(*types), ip=ir.InsertionPoint(module.body))
        block = function.regions[0].blocks.append(*types[0])
        copies = dict(zip(inputs, block.arguments, strict=True))
        end = ir.InsertionPoint(block)
        for node in ancestors(outputs, stop=inputs):
            copy = node.op.clone(end).operation
            operands = [copies[operand] for operand in node.operands]
            for index in range(len(copy.operands)):
                copy.operands[index] = operands[index]
            outer = dict(zip(node.captured, operands[len(copy.operands) :], strict=True))
            for op in walk(copy):
                for index, operand in enumerate(op.operands):
                    if operand in outer:
                        op.operands[index] = outer[operand]
                for hint in SHARDING_HINTS:
                    if hint in op.attributes:
                        del op.attributes[hint]
            copies.update(zip(node.results, copy.results, strict=True))
        func.ReturnOp([copies[value] for value in outputs], ip=end)
    return module
