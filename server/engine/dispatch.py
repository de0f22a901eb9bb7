"""The two ways in which a compiled step is given its weights and KV caches."""

import contextlib
import copy
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from model.devices import own_devices
from model.kernels import command_buffer
from model.sharding import join
from model.weights.arena import HUGE_PAGE
from server.engine.plan import Plan
from server.engine.step import Parameters, StepProgram

# Takes the ids that the last step chose on the device, if any, and the step's description. Gives the logits.
StepCall = Callable[[Any, np.ndarray], jax.Array]


class Dispatch(Protocol):
    """Holds a runner's KV caches, and calls its steps."""

    def make_caches(self) -> None:
        """Replaces the caches with empty ones."""

    def with_parameters(self, parameters: Parameters) -> Self:
        """A dispatch of other parameters with the same caches. Only one of the two may run steps from then on."""

    def lower(self, program: StepProgram) -> Lowered: ...

    def caller(self, compiled: Compiled) -> StepCall:
        """A function that runs a program which `lower` made, in this process or an earlier one."""


class ArgumentDispatch:
    """The dispatch that works with any kernels and devices: every array is an argument, and the caches are donated."""

    def __init__(self, plan: Plan, parameters: Parameters, devices: Sequence[jax.Device]) -> None:
        self._plan, self._parameters, self._devices = plan, parameters, devices
        self._caches: list[jax.Array] = []

    def make_caches(self) -> None:
        plan, devices = self._plan, self._devices

        def part(pages: int, device: jax.Device) -> jax.Array:
            with jax.default_device(device):
                return jax.device_put(plan.kernels.empty_cache(plan.shard, pages, plan.cache_dtype), device)

        self._caches = []  # The old ones go first, since two sets might not fit.
        self._caches = [
            join(devices, *(part(pages, device) for device in own_devices(devices))) for pages in plan.layer_pages
        ]

    def with_parameters(self, parameters: Parameters) -> Self:
        other = copy.copy(self)
        other._parameters = parameters
        return other

    def lower(self, program: StepProgram) -> Lowered:
        *_, chosen, description = program.argument_shapes(self._parameters.weights)
        return program.function.lower(self._parameters, self._caches, chosen, description)

    def caller(self, compiled: Compiled) -> StepCall:
        def call(chosen: Any, description: np.ndarray) -> jax.Array:
            logits, self._caches = compiled(self._parameters, self._caches, chosen, description)
            return logits

        return call


class CommandBufferDispatch:
    """The arrays are bound by their addresses. This is for the CPU kernels on one device."""

    def __init__(self, plan: Plan, parameters: Parameters, device: jax.Device) -> None:
        self._arrays, self._structure = jax.tree.flatten(parameters)
        self._plan, self._device = plan, device

    def make_caches(self) -> None:
        plan = self._plan
        types = {
            pages: jax.eval_shape(partial(plan.kernels.empty_cache, plan.shard, pages, plan.cache_dtype))
            for pages in set(plan.layer_pages)
        }
        self._caches = [
            jax.device_put(_untouched(types[pages]), self._device, may_alias=True) for pages in plan.layer_pages
        ]
        self._bind()

    def with_parameters(self, parameters: Parameters) -> Self:
        other = copy.copy(self)
        other._arrays, other._structure = jax.tree.flatten(parameters)
        other._bind()
        return other

    def _bind(self) -> None:
        self._addresses = jax.device_put(command_buffer.address_table(self._arrays, self._caches), self._device)

    def lower(self, program: StepProgram) -> Lowered:
        def step(arrays: list[jax.Array], caches: list[jax.Array], description: jax.Array) -> jax.Array:
            logits, _ = program.run(jax.tree.unflatten(self._structure, arrays), caches, None, description)
            return logits

        description = jax.ShapeDtypeStruct((program.length,), np.int32)
        recorded = command_buffer.record(step, self._arrays, self._caches, description)
        passed = {index: self._arrays[index] for index in recorded.passed}
        return jax.jit(recorded.function).lower(self._addresses, passed, description)

    def caller(self, compiled: Compiled) -> StepCall:
        (_, indices, _), _ = compiled.args_info
        passed = {index: self._arrays[index] for index in indices}
        # No array is donated, so nothing else would make a step wait for the one before it.
        return lambda _, description: compiled(self._addresses, passed, description).block_until_ready()


def _untouched(type: jax.ShapeDtypeStruct) -> np.ndarray:
    """An array that takes memory only as it is written.

    Its start is on small pages, so that short texts take little, and the rest on huge ones, which are read faster.
    """
    memory = mmap.mmap(-1, type.size * type.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no huge pages, or no rest.
        memory.madvise(mmap.MADV_HUGEPAGE, HUGE_PAGE)
    return np.frombuffer(memory, type.dtype).reshape(type.shape)
