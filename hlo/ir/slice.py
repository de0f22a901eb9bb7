"""Runs a slice of a graph on the CPU. An accelerator's faster, coarser float32 would hide faults."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir
from rich.filesize import decimal

from hlo.ir.graph import Graph, Node, Value, ancestors
from hlo.ir.module import Module
from hlo.ir.tensors import TensorType
from hlo.ir.workarounds import safe_module, safe_options
from hlo.ir.xla import compile_module, memory_needed, to_device
from hloserve.model.errors import InputError
from hloserve.model.machine import usable_memory

Array = np.ndarray | jax.Array

_SMALL = 100_000  # Elements. Below this, optimising takes longer than it saves.
_NUMPY_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()))  # noqa: SIM905


class Slice:
    """The part of a graph that computes `outputs` from `inputs`, compiled. It is not optimised if `quickly`."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value], *, quickly: bool = False) -> None:
        holder = Module(ir.Module.create(ir.Location.unknown(outputs[0].ir_type.context)), [], "")
        module = safe_module(Graph(list(inputs), ancestors(outputs, stop=inputs), list(outputs), holder, 0))
        size = max(sum(each.type.size for each in values) for values in (inputs, outputs))
        self._executable, needed = _compile(module.operation.get_asm(), quickly or size < _SMALL)
        check_memory(needed)

    def __call__(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        return [np.asarray(output) for output in self.on_device([on_cpu(array) for array in arrays])]

    def on_device(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return self._executable.execute(arrays)


@lru_cache(maxsize=2048)  # Layers repeat, and two versions of one model have most of their slices in common.
def _compile(text: str, is_small: bool) -> tuple[xla_client.LoadedExecutable, int]:
    device = jax.devices("cpu")[0]
    executable = compile_module(text, device, quickly=is_small, overrides=safe_options(device))
    return executable, memory_needed(executable)


def forget_compiled() -> None:
    _compile.cache_clear()


def evaluate(values: Sequence[Value]) -> list[np.ndarray]:
    """Computes values that depend on no argument."""
    return Slice([], values)([]) if values else []


def constant_array(node: Node) -> np.ndarray:
    """A constant's values. One that has the same value everywhere takes no memory."""
    attribute, type = node.attributes["value"], node.result.type
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        return np.broadcast_to(splat_value(node), type.shape)
    if type.dtype in _NUMPY_TYPES and type.size:
        return np.asarray(attribute).reshape(type.shape)
    return evaluate(node.results)[0]  # XLA decodes the types that MLIR's bindings cannot.


def splat_value(node: Node) -> np.ndarray:
    """The one value of a constant that has it everywhere."""
    element = node.attributes["value"].get_splat_value()  # type: ignore[attr-defined]
    return np.array(element.value).astype(node.result.type.dtype)


def check_memory(needed: int) -> None:
    """Raises InputError if this many bytes are more than three quarters of the machine's memory."""
    if needed > 1 << 26 and needed > (limit := usable_memory() * 3 // 4):
        raise InputError(
            f"one part of the module needs {decimal(needed)} of memory, and {decimal(limit)} can be used here; "
            "export with a smaller batch, length or cache"
        )


def aligned_empty(type: TensorType) -> np.ndarray:
    """An array that XLA can read without a copy."""
    raw = np.empty(type.nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: type.nbytes].view(type.dtype).reshape(type.shape)


def on_cpu(array: Array) -> jax.Array:
    return array if isinstance(array, jax.Array) else to_device(array, jax.devices("cpu")[0])
