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

from hloserve.model.devices import own_devices
from hloserve.model.kernels import command_buffer
from hloserve.model.kernels.cpu import unwritten
from hloserve.model.sharding import join
from hloserve.model.step import Caches, Parameters
from hloserve.model.weights.arena import HUGE_PAGE
from server.engine.plan import Plan
from server.engine.runners.step import StepProgram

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
        self._caches = Caches([], [])

    def make_caches(self) -> None:
        def part(device: jax.Device) -> Caches:
            with jax.default_device(device):
                return jax.device_put(self._plan.empty_caches(), device)

        self._caches = Caches([], [])  # The old ones go first, since two sets might not fit.
        self._caches = jax.tree.map(partial(join, self._devices), *map(part, own_devices(self._devices)))

    def with_parameters(self, parameters: Parameters) -> Self:
        other = copy.copy(self)
        other._parameters = parameters
        return other

    def lower(self, program: StepProgram) -> Lowered:
        *_, chosen, description = program.argument_shapes(self._parameters.weights)
        arrays, structure = jax.tree.flatten(self._parameters)
        return program.jitted(structure).lower(arrays, self._caches, chosen, description)

    def caller(self, compiled: Compiled) -> StepCall:
        arrays = jax.tree.leaves(self._parameters)

        def call(chosen: Any, description: np.ndarray) -> jax.Array:
            logits, self._caches = compiled(arrays, self._caches, chosen, description)
            return logits

        return call


class CommandBufferDispatch:
    """The weights and KV caches are bound by their addresses. This is for the CPU kernels on one device."""

    def __init__(self, plan: Plan, parameters: Parameters, device: jax.Device) -> None:
        self._arrays, self._structure = jax.tree.flatten(parameters)
        self._plan, self._device = plan, device

    def make_caches(self) -> None:
        types = jax.eval_shape(self._plan.empty_caches)
        self._pages = [jax.device_put(_untouched(each), self._device, may_alias=True) for each in types.pages]
        # XLA's own operations update the states, so those are donated to it.
        with jax.default_device(self._device):
            self._states = [jax.device_put(unwritten(each), self._device) for each in types.states]
        self._bind()

    def with_parameters(self, parameters: Parameters) -> Self:
        other = copy.copy(self)
        other._arrays, other._structure = jax.tree.flatten(parameters)
        other._bind()
        return other

    def _bind(self) -> None:
        self._addresses = jax.device_put(command_buffer.address_table(self._arrays, self._pages), self._device)

    def lower(self, program: StepProgram) -> Lowered:
        def step(
            arrays: list[jax.Array], pages: list[jax.Array], states: list[jax.Array], description: jax.Array
        ) -> Any:
            parameters = jax.tree.unflatten(self._structure, arrays)
            logits, caches = program.run(parameters, Caches(pages, states), None, description)
            return logits, *caches.states

        description = jax.ShapeDtypeStruct((program.length,), np.int32)
        recorded = command_buffer.record(step, self._arrays, self._pages, self._states, description)
        passed = {index: self._arrays[index] for index in recorded.passed}
        return jax.jit(recorded.function, donate_argnums=2).lower(self._addresses, passed, self._states, description)

    def caller(self, compiled: Compiled) -> StepCall:
        (_, indices, *_), _ = compiled.args_info
        passed = {index: self._arrays[index] for index in indices}

        def call(_: Any, description: np.ndarray) -> jax.Array:
            logits, *self._states = compiled(self._addresses, passed, self._states, description)
            return logits.block_until_ready()  # Nothing else would make a step wait for the one before it.

        return call


def _untouched(type: jax.ShapeDtypeStruct) -> np.ndarray:
    """An array that takes memory only as it is written.

    Its start is on small pages, so that short texts take little, and the rest on huge ones, which are read faster.
    """
    memory = mmap.mmap(-1, type.size * type.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no huge pages, or no rest.
        memory.madvise(mmap.MADV_HUGEPAGE, HUGE_PAGE)
    return np.frombuffer(memory, type.dtype).reshape(type.shape)
