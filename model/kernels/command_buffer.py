"""Command buffers: a run of the CPU kernels' custom calls as one custom call, as CUDA graphs are on a GPU.

JAX and XLA spend about 3 microseconds on each argument of a program and on each custom call in it, which is a fifth of
a small model's step. So a traced step is rewritten. Each run of kernels becomes one call of `hloserve_replay`
(native/command_buffer.cc), which calls the same handlers with the same operands and attributes. Weights and KV caches
are bound: the kernels find them in a table of addresses, and they are no longer arguments.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from hloserve.model.kernels.cpu import HANDLERS, LIBRARY

_TARGETS = [f"hloserve_{name}" for name in HANDLERS]
_FIRST_HANDLER, _FIRST_ARRAY = 1, 1 + len(_TARGETS)  # In the address table, which starts with the process's key.
_ALIGNMENT = 64
# XLA_FFI_DataType in xla/ffi/api/c_api.h.
_DATA_TYPES = {
    **{"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8, "uint64": 9},
    **{"float16": 10, "float32": 11, "float64": 12, "complex64": 15, "bfloat16": 16},
}


class _Space(IntEnum):
    BOUND = 0
    OPERAND = 1
    RESULT = 2


class _Place(NamedTuple):
    """Where a kernel finds a value: in a bound array, or in an operand or result of the command buffer."""

    space: _Space
    number: int
    offset: int = 0


class Recorded(NamedTuple):
    """A rewritten function. It takes the address table, a dict of the weights in `passed`, and the inputs."""

    function: Callable[..., list[jax.Array]]
    passed: list[int]  # The indices of the weights that XLA's own operations read, so that they remain arguments.


def address_table(weights: Sequence[jax.Array], caches: Sequence[jax.Array]) -> np.ndarray:
    """The first argument of a `Recorded` function. The caller must keep the arrays alive while it uses the table."""
    library = ctypes.CDLL(str(LIBRARY))
    library.hloserve_process_key.restype = ctypes.c_uint64
    handlers = [ctypes.cast(getattr(library, target), ctypes.c_void_p).value for target in _TARGETS]
    arrays = [each.block_until_ready().unsafe_buffer_pointer() for each in (*weights, *caches)]
    return np.array([library.hloserve_process_key(), *handlers, *arrays], np.uint64).view(np.uint32)


def record(function: Callable[..., Any], weights: list[jax.Array], caches: list[jax.Array], *inputs: Any) -> Recorded:
    """Rewrites `function(weights, caches, *inputs)`. Only kernels may use the caches, and they update them in place."""
    traced = jax.make_jaxpr(function)(weights, caches, *inputs)
    arrays, given = traced.jaxpr.invars[: len(weights) + len(caches)], traced.jaxpr.invars[len(weights) + len(caches) :]
    bound = {var: _Place(_Space.BOUND, number) for number, var in enumerate(arrays, _FIRST_ARRAY)}
    table_type = jax.ShapeDtypeStruct((2 * (_FIRST_ARRAY + len(arrays)),), np.uint32)
    (table,) = jax.make_jaxpr(lambda table: None)(table_type).jaxpr.invars

    for equation in filter(_is_kernel, traced.jaxpr.eqns):
        for operand, result in equation.params["input_output_aliases"]:
            bound[equation.outvars[result]] = bound[equation.invars[operand]]

    # From the end, since a command buffer gives back only the values that later equations read.
    equations: list[JaxprEqn] = []
    needed = set(_variables(traced.jaxpr.outvars))
    for part in reversed(_split_into_runs(traced.jaxpr.eqns)):
        rewritten = _CommandBuffer(bound, table).replace(part, needed) if _is_kernel(part[0]) else part
        needed.update(var for equation in rewritten for var in _variables(equation.invars))
        equations[:0] = rewritten

    passed = [index for index, var in enumerate(arrays[: len(weights)]) if var in needed]
    if len(needed & bound.keys()) > len(passed):
        raise TypeError("a KV cache that is bound by its address cannot be read by XLA's operations")
    arguments = [table, *(arrays[index] for index in passed), *given]
    jaxpr = traced.jaxpr.replace(
        invars=arguments, eqns=equations, debug_info=traced.jaxpr.debug_info.with_unknown_names()
    )
    evaluate = jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))
    return Recorded(lambda *arguments: evaluate(*jax.tree.leaves(arguments)), passed)


def _is_kernel(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "ffi_call" and equation.params["target_name"] in _TARGETS


def _is_reshape(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "reshape" and equation.params["dimensions"] is None


def _variables(values: Iterable[Var | Literal]) -> list[Var]:
    return [each for each in values if isinstance(each, Var)]


def _split_into_runs(equations: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    """Runs of kernels and of reshapes between them, and XLA's own equations, each by itself.

    An equation that reads nothing of the current run is moved before it, so that runs are long.
    """
    parts: list[list[JaxprEqn]] = []
    run: list[JaxprEqn] = []
    made: set[Var] = set()
    for equation in equations:
        reads_run = not made.isdisjoint(_variables(equation.invars))
        if _is_kernel(equation) or (reads_run and _is_reshape(equation)):
            run.append(equation)
            made.update(equation.outvars)
            continue
        if reads_run:
            parts.append(run)
            run, made = [], set()
        parts.append([equation])
    return [*parts, run] if run else parts


@dataclass
class _Scratch:
    """The memory of values that stay inside a command buffer. It is reused, so it stays in the processor's cache."""

    size: int = 0
    free: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # Offsets, by the size.

    def take(self, size: int) -> int:
        if self.free[size]:
            return self.free[size].pop()
        offset = self.size
        self.size += size + -size % _ALIGNMENT
        return offset


class _CommandBuffer:
    """Builds the custom call that stands for one run. Its first result is its scratch memory."""

    def __init__(self, bound: dict[Var, _Place], table: Var) -> None:
        self._places = dict(bound)
        self._operands: list[Any] = [table]
        self._results: list[Var] = []
        self._scratch = _Scratch()
        self._attributes: dict[str, Any] = {}
        self._first_attributes: dict[Any, int] = {}  # Calls with equal attributes share them.
        self._calls: list[int] = []

    def replace(self, run: list[JaxprEqn], needed: set[Var]) -> list[JaxprEqn]:
        """The equations that compute those of the run's values that are `needed`."""
        needed, reshapes = set(needed), []
        for equation in filter(_is_reshape, reversed(run)):
            if equation.outvars[0] in needed:
                needed.update(_variables(equation.invars))
                reshapes.append(equation)
        self._add_calls(run, needed)
        return [self._equation(), *reversed(reshapes)]

    def _add_calls(self, run: list[JaxprEqn], needed: set[Var]) -> None:
        origins: dict[Var, Var] = {}  # For a reshaped value, the kernel's result whose memory it shares.
        last_uses: dict[Var, JaxprEqn] = {}
        for equation in run:
            for var in _variables(equation.invars):
                origin = origins.get(var, var)
                last_uses[origin] = equation
                if _is_reshape(equation):
                    origins[equation.outvars[0]] = origin

        in_scratch: list[Var] = []
        for equation in run:
            if _is_reshape(equation):
                self._places[equation.outvars[0]] = self._place_of(equation.invars[0])
                continue
            for var in equation.outvars:
                if var in self._places:
                    continue
                if var in needed:
                    self._results.append(var)
                    self._places[var] = _Place(_Space.RESULT, len(self._results))
                else:
                    in_scratch.append(var)
                    self._places[var] = _Place(_Space.RESULT, 0, self._scratch.take(_bytes_of(var)))
            self._add_call(equation)
            for var in [each for each in in_scratch if last_uses.get(each, equation) is equation]:
                in_scratch.remove(var)
                self._scratch.free[_bytes_of(var)].append(self._places[var].offset)

    def _add_call(self, equation: JaxprEqn) -> None:
        attributes = equation.params["attributes"]
        if attributes not in self._first_attributes:
            prefix = f"{len(self._first_attributes):05}."  # XLA sorts attributes by name.
            self._first_attributes[attributes] = len(self._attributes)
            # JAX wraps an array to make it hashable.
            self._attributes |= {prefix + name: getattr(value, "val", value) for name, value in attributes}
        handler = _FIRST_HANDLER + _TARGETS.index(equation.params["target_name"])
        self._calls += [handler, self._first_attributes[attributes], len(attributes)]
        self._calls += [len(equation.invars), len(equation.outvars)]
        for value in (*equation.invars, *equation.outvars):
            aval: Any = value.aval
            self._calls += [*self._place_of(value), _DATA_TYPES[aval.dtype.name], aval.ndim, *aval.shape]

    def _place_of(self, value: Var | Literal) -> _Place:
        """A value from before the run becomes an operand, unless it is bound or empty."""
        if not _bytes_of(value):
            return _Place(_Space.RESULT, 0)
        if isinstance(value, Var) and value in self._places:
            return self._places[value]
        place = _Place(_Space.OPERAND, len(self._operands))
        self._operands.append(value)
        if isinstance(value, Var):
            self._places[value] = place
        return place

    def _equation(self) -> JaxprEqn:
        scratch = jax.ShapeDtypeStruct((self._scratch.size,), np.uint8)
        call = jax.ffi.ffi_call("hloserve_replay", [scratch, *map(_type_of, self._results)])
        attributes = self._attributes | {"calls": np.array(self._calls, np.int64)}
        traced = jax.make_jaxpr(lambda *operands: call(*operands, **attributes))(*map(_type_of, self._operands))
        (equation,) = traced.jaxpr.eqns
        return equation.replace(invars=self._operands, outvars=[equation.outvars[0], *self._results])


def _type_of(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype)


def _bytes_of(value: Any) -> int:
    return value.aval.size * value.aval.dtype.itemsize
