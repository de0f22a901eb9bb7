"""A program's weights on a device, each once, however many functions and sizes use it."""

from collections.abc import Hashable, Sequence
from threading import Lock

import jax
import numpy as np

from hlo.formats.program import Weight
from hlo.ir.graph import Node
from hlo.ir.slice import constant_array
from hlo.ir.xla import to_device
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

    def constants(self, constants: Sequence[Node]) -> list[jax.Array]:
        """MLIR keeps one copy of each attribute, so equal constants of different functions are held once."""
        keys = [node.attributes["value"] for node in constants]
        for key, node in zip(keys, constants, strict=True):
            if key not in self.arrays:
                self.arrays[key] = to_device(np.array(constant_array(node)), self.device)
        return [self.arrays[key] for key in keys]
