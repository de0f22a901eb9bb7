"""The tuned CPU kernels: the C++ in native/, called through jax.ffi."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from types import MappingProxyType
from typing import Any, cast

import jax
import numpy as np

from model.config import LlamaConfig
from model.kernels.interface import Attend, Kernels, Linear, Norm
from model.packed import Matrix, PackedMatrix
from model.paging import PAGE, Limits, Step, StepShape, whole_table_shapes

LIBRARY = resources.files("model.kernels") / "libhloserve_kernels.so"
_VECTOR = 16  # A head is cached in whole vectors.
_HANDLERS = ("project", "gated", "accumulate", "attend", "reserve")


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, fastest first. Empty if the package was built without a compiler."""
    if not LIBRARY.is_file():
        return ()
    library = ctypes.CDLL(str(LIBRARY))
    for handler in _HANDLERS:
        symbol = f"hloserve_{handler}"
        jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(library, symbol)), platform="cpu")
    library.hloserve_isa_name.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.hloserve_isa_name, itertools.count()))
    return tuple(name.decode() for name in names)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


class CpuKernels(Kernels):
    packs_floats = True
    # Little is left for XLA to compute, and its threads would only take cores from ours.
    compiler_options = MappingProxyType({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.instruction_set, self.threads = instruction_set, threads
        self.name = f"{instruction_set} kernels on {threads} thread{'s' * (threads > 1)}"

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, ())  # Rows past the live count cost nothing.

    def call(self, handler: str, results: Any, aliases: dict[int, int] | None = None) -> Any:
        call = jax.ffi.ffi_call(f"hloserve_{handler}", results, input_output_aliases=aliases)
        isa = instruction_sets().index(self.instruction_set)
        return partial(call, isa=np.int32(isa), threads=np.int32(self.threads))

    def linear(self, live: jax.Array) -> Linear:
        return _CpuLinear(self, live)

    def attention(self, step: Step, rope_table: jax.Array) -> Attend[jax.Array]:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = [part.reshape(len(part), -1) for part in (q, k, v)]
            results = [_floats(*rows[0].shape), jax.ShapeDtypeStruct(cache.shape, cache.dtype)]
            mixed, cache = self.call("attend", results, aliases={4: 1})(
                step.live, *rows, cache, rope_table, step.positions, step.sequences, step.page_table
            )
            return mixed.reshape(q.shape), cache

        return attend

    def cache_shape(self, config: LlamaConfig, pages: int) -> tuple[int, ...]:
        return pages, config.kv_heads, 2, PAGE * (config.head_dim + -config.head_dim % _VECTOR)

    def empty_cache(self, config: LlamaConfig, pages: int, dtype: np.dtype) -> jax.Array:
        shape = jax.ShapeDtypeStruct(self.cache_shape(config, pages), dtype)
        return cast(jax.Array, jax.ffi.ffi_call("hloserve_reserve", shape)())


@dataclass(frozen=True)
class _CpuLinear:
    kernels: CpuKernels
    live: jax.Array

    def project(self, x: jax.Array, norm: Norm, matrices: Sequence[Matrix]) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        for _, run in itertools.groupby(cast(Sequence[PackedMatrix], matrices), lambda matrix: matrix.format):
            alike = list(run)
            outputs += self._normed("project", [_floats(len(x), matrix.rows) for matrix in alike], x, norm, alike)
        return outputs

    def gated(self, x: jax.Array, norm: Norm, gate: Matrix, up: Matrix) -> jax.Array:
        gate, up = cast(PackedMatrix, gate), cast(PackedMatrix, up)
        if gate.format != up.format:
            gates, ups = self.project(x, norm, [gate, up])
            return jax.nn.silu(gates) * ups
        return self._normed("gated", [_floats(len(x), gate.rows)], x, norm, [gate, up])[0]

    def accumulate(self, residual: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
        matrix = cast(PackedMatrix, matrix)
        call = self.kernels.call("accumulate", _floats(*residual.shape))
        return cast(jax.Array, call(self.live, x, residual, matrix.tiles, format=np.int32(matrix.format.code)))

    def _normed(
        self, handler: str, results: list[jax.ShapeDtypeStruct], x: jax.Array, norm: Norm, matrices: list[PackedMatrix]
    ) -> list[jax.Array]:
        tiles = [matrix.tiles for matrix in matrices]
        attributes = {"format": np.int32(matrices[0].format.code), "epsilon": np.float32(norm.eps)}
        return list(self.kernels.call(handler, results)(self.live, x, norm.weight, *tiles, **attributes))
