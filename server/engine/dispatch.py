"""The two ways in which a compiled step is given its weights and KV caches."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from model.kernels import command_buffer
from server.engine.step import Parameters, StepProgram

# Takes the ids that the last step chose on the device, if any, and the step's description. Gives the logits.
StepCall = Callable[[Any, np.ndarray], jax.Array]


class Dispatch(Protocol):
    def set_caches(self, caches: list[jax.Array]) -> None: ...

    def lower(self, program: StepProgram) -> Lowered: ...

    def caller(self, compiled: Compiled) -> StepCall:
        """For a program that `lower` made, in this process or an earlier one."""


class ArgumentDispatch:
    """Every array is an argument, and the caches are donated. This works with any kernels and devices."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._caches: list[jax.Array] = []

    def set_caches(self, caches: list[jax.Array]) -> None:
        self._caches = caches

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

    def __init__(self, parameters: Parameters, device: jax.Device) -> None:
        self._arrays, self._structure = jax.tree.flatten(parameters)
        self._device = device

    def set_caches(self, caches: list[jax.Array]) -> None:
        self._caches = caches
        self._addresses = jax.device_put(command_buffer.address_table(self._arrays, caches), self._device)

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
