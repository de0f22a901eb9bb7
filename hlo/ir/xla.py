"""Hands modules and arrays to XLA exactly as they are."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jaxlib import lapack, xla_client
from jaxlib.mlir import ir

from hloserve.model.errors import InputError

_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}


def compile_module(
    code: str | bytes, device: jax.Device, *, quickly: bool = False, overrides: Mapping[str, Any] | None = None
) -> xla_client.LoadedExecutable:
    options = _options_for(device)
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),  # XLA would otherwise skip a rounding that the module asks for.
        *(_quick_options(device) if quickly else ()),
        *(overrides or {}).items(),
    ]
    _bind_lapack(code)
    try:
        return device.client.compile_and_load(code, xla_client.DeviceList((device,)), options)
    except jax.errors.JaxRuntimeError as error:
        raise InputError(f"XLA cannot compile the module: {first_line(error)}") from error


def load_executable(serialised: bytes, device: jax.Device) -> xla_client.LoadedExecutable:
    """The reverse of an executable's `serialize`."""
    _bind_lapack(serialised)
    return device.client.deserialize_executable(serialised, xla_client.DeviceList((device,)), _options_for(device))


def _options_for(device: jax.Device) -> xla_client.CompileOptions:
    return get_compile_options(num_replicas=1, num_partitions=1, device_assignment=np.array([[device]]))


def _bind_lapack(code: str | bytes) -> None:
    """Loads LAPACK's routines if the code calls any. JAX does so only as it lowers one, and XLA would call null."""
    if ("lapack_" in code) if isinstance(code, str) else (b"lapack_" in code):
        lapack.prepare_lapack_call("potrf_ffi", np.float32)


@cache
def _quick_options(device: jax.Device) -> list[tuple[str, Any]]:
    """Those of the options for quick compilation that this version of XLA knows.

    Together they compile a small module in a sixth of the time.
    """
    known = []
    for name, value in _QUICK.items():
        with suppress(InputError):
            compile_module("func.func @main() { return }", device, overrides={name: value})
            known.append((name, value))
    return known


def memory_needed(executable: xla_client.LoadedExecutable) -> int:
    sizes = executable.get_compiled_memory_stats()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def to_device(array: np.ndarray | jax.Array, device: jax.Device) -> jax.Array:
    if type(array) is np.ndarray:  # The call that `jax.device_put` ends in. Its way there is 0.2 ms of every request.
        shape = jax.core.ShapedArray(array.shape, array.dtype)
        sharding = jax.sharding.make_single_device_sharding(device)
        return xla_client.batched_device_put(shape, sharding, [array], [device], True, enable_x64=True)
    with jax.enable_x64(True):  # Or 64-bit values would be narrowed.
        return jax.device_put(array, device, may_alias=True)


def first_line(error: Exception) -> str:
    """The first line of an error from MLIR or XLA, with its location as a line of the user's file."""
    text = error.error_diagnostics[0].message if isinstance(error, ir.MLIRError) else str(error)
    line = text.strip().partition("\n")[0][:400]
    return re.sub(r"^(?:[A-Z_]+: )?(?:.*?)-:(\d+):\d+: error: (?:[A-Z_]+: )?", r"line \1: ", line)
