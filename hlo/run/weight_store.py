"""A program's weights on a device, each once, however many functions and sizes use it."""

from collections.abc import Hashable, Sequence
from threading import Lock

import jax
import numpy as np
from jaxlib.mlir import ir

from hlo.formats.program import Weight
from hlo.ir.xla import compile_module, to_device
from hlo.run.prepare import constants_module
from model.devices import device_memory


class WeightStore:
    def __init__(self, device: jax.Device) -> None:
        self.device, self.memory = device, device_memory(device)
        self.arrays: dict[Hashable, jax.Array] = {}
        self.lock = Lock()

    def weight(self, weight: Weight) -> jax.Array:
        if weight not in self.arrays:
            # A copy, or a mapped file that someone rewrites would change the model while it is served.
            self.arrays[weight] = to_device(np.array(weight.read()), self.device)
        return self.arrays[weight]

    def constants(self, constants: Sequence[ir.Attribute]) -> list[jax.Array]:
        if new := [each for each in constants if each not in self.arrays]:
            values = compile_module(constants_module(new), self.device, quickly=True).execute([])
            self.arrays.update(zip(new, values, strict=True))
        return [self.arrays[each] for each in constants]
