"""Says why a function cannot run on a device, without compiling or loading anything."""

from collections.abc import Mapping

import jax
from rich.filesize import decimal

from hlo.formats.program import Function, Lowered, Weight
from hlo.ir.passes.pipeline import flatten
from hlo.ir.support import first_unsupported
from hlo.ir.tensors import TensorType
from hloserve.model.devices import platform_of
from hloserve.model.errors import InputError


def why_unsupported(lowered: Lowered, device: jax.Device) -> str | None:
    """The first reason why the function cannot run on the device, with what to do about it."""
    try:
        graph = flatten(lowered.module)
    except InputError as error:
        return str(error)
    missing = (each.missing for each in lowered.arguments if isinstance(each, Weight) and each.missing)
    return first_unsupported(graph, platform_of(device)) or next(missing, None)


def memory_shortfall(needed: int, memory: int) -> str | None:
    if needed <= memory:
        return None
    return (
        f"it needs at least {decimal(needed)} of memory, and the device has {decimal(memory)}; "
        "use a larger one, or export with smaller sizes or narrower types"
    )


def boundary_bytes(function: Function, lowered: Lowered, types: Mapping[str, TensorType]) -> dict[str, int]:
    """The bytes of a function's inputs, weights and outputs."""
    weights = {each for each in lowered.arguments if isinstance(each, Weight)}
    return {
        "inputs": sum(type.nbytes for type in types.values()),
        "weights": sum(weight.type.nbytes for weight in weights),
        "outputs": sum(slot.type.nbytes for slot in function.outputs),
    }
