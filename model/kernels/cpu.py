"""The tuned CPU kernels: the C++ in native/, called through jax.ffi."""

import ctypes
import itertools
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from types import MappingProxyType
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.errors import InputError
from hloserve.model.kernels import calls
from hloserve.model.kernels.activations import Activation, ActivationLike
from hloserve.model.kernels.calls import Call, CpuMatrix, Epilogue, Layer
from hloserve.model.kernels.interface import (
    Attend,
    Experts,
    KernelName,
    Kernels,
    Linear,
    Norm,
    Projection,
    Recurrence,
    Residual,
)
from hloserve.model.kernels.scores import SCORE_CHANGES, PackedSpec, PagedChanges, ScoreChange
from hloserve.model.paging import (
    PAGE,
    Q8_0_CACHE,
    AttentionSpec,
    Limits,
    StateSlots,
    Step,
    StepShape,
    whole_table_shapes,
)
from hloserve.model.rope import Mixing, Rotations
from hloserve.model.spec import Routing
from hloserve.model.weights.adapters import Selection
from hloserve.model.weights.formats import BLOCK, Format

LIBRARY = resources.files("hloserve.model.kernels") / "libhloserve_kernels.so"
_VECTOR = 16  # A head is cached in whole vectors.
HANDLERS = (
    *("project", "gated", "experts", "routed", "map_rows", "convolve", "winograd", "slide", "flash", "flash_packed"),
    *("attend", "reserve"),  # Those of the paged KV cache. The others above are in hloserve.model.kernels.calls.
    "replay",  # That of hloserve.model.kernels.command_buffer.
)
_NO_ROTATIONS, _NO_FLOATS = np.zeros((0, 0), np.complex64), np.zeros(0, np.float32)
_SCORE_BLOCK = 128  # The keys for which XLA computes the tensors of the scores' changes at a time.

# How a product may round its activations, in the order of Precision in native/arguments.h.
#   float32  Only for quantised weights. Those in 16 bits are widened, as a module that computes in float32 requires.
#   usual    Also to bfloat16 for weights in 16 bits, on processors that have such products.
#   coarse   Also more coarsely for q8_0, on processors where that is faster (native/coarse_tiles.h).
Precision = Literal["float32", "usual", "coarse"]


@cache
def library() -> ctypes.CDLL:
    """The native library, with its custom calls registered."""
    loaded = ctypes.CDLL(str(LIBRARY))
    for handler in (*HANDLERS, "recur"):  # XLA owns its states, so no command buffer takes it.
        symbol = f"hloserve_{handler}"
        jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(loaded, symbol)), platform="cpu")
    loaded.hloserve_isa_name.restype = ctypes.c_char_p
    return loaded


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor runs, fastest first. HLOSERVE_INSTRUCTION_SET names the first.

    Empty if the package was built without a compiler.
    """
    names, first = _supported_sets(), os.environ.get("HLOSERVE_INSTRUCTION_SET")
    if first and first not in names:
        raise InputError(f"HLOSERVE_INSTRUCTION_SET is {first!r}, and this processor runs {', '.join(names) or 'none'}")
    return names[names.index(first) :] if first else names


@cache
def _supported_sets() -> tuple[str, ...]:
    if not LIBRARY.is_file():
        return ()
    names = itertools.takewhile(bool, map(library().hloserve_isa_name, itertools.count()))
    return tuple(name.decode() for name in names)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def unwritten(type: jax.ShapeDtypeStruct) -> jax.Array:
    """An array with undefined values, which takes memory only as it is written."""
    return cast(jax.Array, jax.ffi.ffi_call("hloserve_reserve", type)())


class CpuKernels(Kernels):
    packs_floats = True
    quantises_cache = True
    skips_padding = True
    # Little is left for XLA to compute, and its threads would only take cores from ours.
    compiler_options = MappingProxyType({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})

    def __init__(self, instruction_set: str, threads: int, precision: Precision = "usual") -> None:
        self.instruction_set, self.threads, self.precision = instruction_set, threads, precision
        self.name = f"{instruction_set} kernels on {threads} thread{'s' * (threads > 1)}"

    def fallback(self, failed: Collection[KernelName]) -> Kernels | None:
        slower = _supported_sets()[_supported_sets().index(self.instruction_set) + 1 :]
        return CpuKernels(slower[0], self.threads, self.precision) if slower else None

    def with_precision(self, precision: Precision) -> "CpuKernels":
        return CpuKernels(self.instruction_set, self.threads, precision)

    def saturating_tokens(self, format: Format) -> int:
        in_tiles = self.instruction_set == "amx" and format.bits == 16
        return 256 if in_tiles else super().saturating_tokens(format)

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, ())  # Rows past the live count cost nothing.

    def call(self, handler: str, results: Any, aliases: dict[int, int] | None = None) -> Any:
        call = jax.ffi.ffi_call(f"hloserve_{handler}", results, input_output_aliases=aliases)
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return partial(call, **self.attributes())
        # jaxlib 0.11.2 crashes on an empty constant that enters a shard_map, so each is made inside it.
        return lambda *operands, **attributes: call(
            *(each if each.size else jax.lax.full(each.shape, 0, each.dtype) for each in operands),
            **self.attributes() | attributes,
        )

    def attributes(self) -> dict[str, Any]:
        """The attributes that every custom call has."""
        return {"isa": np.int32(_supported_sets().index(self.instruction_set)), "threads": np.int32(self.threads)}

    def attributes_of(self, call: Call) -> dict[str, Any]:
        return self.attributes() | {
            "precision": np.int32(get_args(Precision).index(self.precision)),
            "integers": np.array(call.integers, np.int64),
            "floats": np.array(call.floats, np.float32),
        }

    def run(self, call: Call) -> list[jax.Array]:
        results = [_floats(*shape) for shape in call.results]
        return self.call(call.handler, results)(*call.operands, **self.attributes_of(call))

    def packed_attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        starts: jax.Array,
        spec: PackedSpec,
        changes: Sequence[ScoreChange] = (),
    ) -> jax.Array:
        return self.run(calls.flash_packed(q, k, v, starts, spec, changes))[0]

    def recur(
        self, operands: Recurrence, step: Step, slots: StateSlots, states: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        call = calls.recur(operands, step, slots, states)
        in_place = self.call(call.handler, [_floats(*shape) for shape in call.results], aliases={0: 0})
        states, results = in_place(*call.operands, **self.attributes_of(call))
        return results, states

    def linear(self, live: jax.Array, adapters: Selection | None = None) -> Linear:
        return _CpuLinear(self, live, adapters)

    def attention(
        self, step: Step, spec: AttentionSpec, rotations: Rotations, changes: PagedChanges | None = None
    ) -> Attend[jax.Array]:
        mixing = rotations if isinstance(rotations, Mixing) else None
        listed = changes(jnp.arange(_SCORE_BLOCK)) if changes else []  # For their kinds, and their tensors' shapes.
        operands = (
            _NO_ROTATIONS if rotations is None or mixing else rotations,
            mixing.factors if mixing else _NO_FLOATS,
            step.positions,
            step.sequences,
            step.page_table,
            _score_tensors(step, changes, listed) if changes else _NO_FLOATS,
        )
        attributes = {
            "window": np.int32(spec.window or 0),
            "scale": np.float32(spec.score_scale),
            "cap": np.float32(spec.score_cap or 0),
            "partners": np.array(mixing.partners if mixing else (), np.int64),
            "changes": np.array(
                [(list(SCORE_CHANGES).index(x.name), x.tensor is not None) for x in listed], np.int64
            ).ravel(),
            "numbers": np.array([each.number for each in listed], np.float32),
        }

        def attend(
            q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, sinks: jax.Array | None = None
        ) -> tuple[jax.Array, jax.Array]:
            rows = [part.reshape(len(part), -1) for part in (q, k, v)]
            results = [_floats(*rows[0].shape), jax.ShapeDtypeStruct(cache.shape, cache.dtype)]
            call = self.call("attend", results, aliases={4: 1})
            mixed, cache = call(
                step.live, *rows, cache, *operands, _NO_FLOATS if sinks is None else sinks, **attributes
            )
            return mixed.reshape(q.shape), cache

        return attend

    def cache_shape(self, spec: AttentionSpec, pages: int) -> tuple[int, ...]:
        return pages, spec.kv_heads, 2, PAGE * (spec.head_dim + -spec.head_dim % _VECTOR)

    def page_bytes(self, spec: AttentionSpec, dtype: np.dtype) -> int:
        return math.prod(self._cache_type(spec, 1, dtype).shape) * dtype.itemsize

    def empty_cache(self, spec: AttentionSpec, pages: int, dtype: np.dtype) -> jax.Array:
        return unwritten(self._cache_type(spec, pages, dtype))

    def _cache_type(self, spec: AttentionSpec, pages: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """The layouts are described at HeadPages in native/isa.h."""
        if dtype != Q8_0_CACHE:
            return jax.ShapeDtypeStruct(self.cache_shape(spec, pages), dtype)
        blocks, block_bytes = math.ceil(spec.head_dim / BLOCK), BLOCK + np.dtype(np.float16).itemsize
        return jax.ShapeDtypeStruct((pages, spec.kv_heads, 2, PAGE * blocks * block_bytes), dtype)


def _score_tensors(step: Step, changes: PagedChanges, listed: Sequence[ScoreChange]) -> jax.Array | np.ndarray:
    """The changes' tensors, as [blocks of keys, changes, tokens, heads or 1, keys]. Unused blocks are not written."""
    if not (shapes := [each.tensor.shape for each in listed if each.tensor is not None]):
        return _NO_FLOATS
    shape, blocks = max(shapes), -(-step.page_table.shape[1] * PAGE // _SCORE_BLOCK)

    def write_block(index: jax.Array, tensors: jax.Array) -> jax.Array:
        own = changes(index * _SCORE_BLOCK + jnp.arange(_SCORE_BLOCK))
        block = jnp.stack([jnp.broadcast_to(each.tensor, shape) for each in own if each.tensor is not None])
        return jax.lax.dynamic_update_index_in_dim(tensors, block, index, 0)

    empty = unwritten(_floats(blocks, len(shapes), *shape))
    return jax.lax.fori_loop(0, (step.positions * step.is_live()).max() // _SCORE_BLOCK + 1, write_block, empty)


@dataclass(frozen=True)
class _CpuLinear:
    kernels: CpuKernels
    live: jax.Array
    adapters: Selection | None

    def project(
        self,
        x: jax.Array,
        norm: Norm | None,
        projections: Sequence[Projection],
        scale: float = 1.0,
        cap: float | None = None,
        *,
        activation: ActivationLike = None,
    ) -> list[jax.Array]:
        curve = Activation.of(activation)
        after = Epilogue(activation=Activation("soft_cap", cap) if cap else curve, scale=scale)
        layers = [self._layer(each, after) for each in projections]
        results = self.kernels.run(calls.project(x, norm, layers, self.live, self.adapters))
        if cap and curve.name:  # An epilogue has only one curve.
            results = [self._run(calls.map_rows(each, None, Epilogue(activation=curve), self.live)) for each in results]
        return results

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: ActivationLike
    ) -> jax.Array:
        layers = self._layer(gate, Epilogue(activation=Activation.of(activation))), self._layer(up, Epilogue())
        return self._run(calls.gated(x, norm, *layers, self.live, self.adapters))

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        layer = self._layer(projection, _adding(residual))
        return self._run(calls.project(x, None, [layer], self.live, self.adapters))

    def experts(self, x: jax.Array, choices: jax.Array, projection: Projection) -> jax.Array:
        return self._run(calls.experts(x, choices, cast(CpuMatrix, projection.matrix), projection.bias, self.live))

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        stacks, curve = cast(Sequence[CpuMatrix], experts), Activation.of(activation)
        return self._run(calls.routed(x, norm, scores, stacks, routing, curve, residual, self.live))

    def normalise(self, x: jax.Array, norm: Norm, residual: Residual | None = None) -> jax.Array:
        return self._run(calls.map_rows(x, norm, _adding(residual), self.live))

    def _layer(self, projection: Projection, after: Epilogue) -> Layer:
        matrix, bias, low_rank = projection
        places = low_rank.places if low_rank and self.adapters else ()
        return Layer(cast(CpuMatrix, matrix), after._replace(bias=bias), places)

    def _run(self, call: Call) -> jax.Array:
        (result,) = self.kernels.run(call)
        return result


def _adding(residual: Residual | None) -> Epilogue:
    return Epilogue(residual=residual.stream, scale=residual.scale) if residual else Epilogue()
