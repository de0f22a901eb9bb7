"""A program's weights on a device, each once, however many functions and sizes use it."""

import tempfile
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from threading import Lock

import jax
import numpy as np
from jaxlib.mlir import ir
from rich.filesize import decimal

from hlo.compile.digest import digest
from hlo.formats.program import Weight
from hlo.ir.graph import Node
from hlo.ir.slice import aligned_empty, constant_array
from hlo.ir.tensors import TensorType
from hlo.ir.xla import to_device
from hloserve.model.devices import device_memory
from hloserve.model.errors import InputError
from hloserve.model.weights.arena import Arena

_LARGE = 1 << 16  # Bytes.


class WeightStore:
    def __init__(self, device: jax.Device) -> None:
        self.device, self.memory = device, device_memory(device)
        self.arrays: dict[Hashable, jax.Array] = {}
        self.held: dict[str, Mapping[str, jax.Array]] = {}  # What the tuner has folded and packed, by its content.
        self.lock = Lock()
        self._arena = Arena()
        self._users: Counter[Hashable] = Counter()  # Of each constant and each held value, by its key.
        self._digests: dict[Hashable, str] = {}
        self._context: ir.Context | None = None  # Of the constants that have a digest.
        self._kept: dict[Weight, np.ndarray] = {}

    def keep(self, weights: Iterable[Weight]) -> None:
        """Copies the weights that are not loaded yet to an unnamed file, where nobody can change or remove them."""
        waiting = [each for each in dict.fromkeys(weights) if each.is_file and each not in self.arrays]
        if not (size := sum(each.type.nbytes for each in waiting)):
            return
        try:
            with tempfile.TemporaryFile() as file:
                for each in waiting:
                    file.write(np.ascontiguousarray(each.read()).reshape(-1).view(np.uint8).data)
                file.flush()
                memory = np.memmap(file, mode="r")
        except OSError as error:
            raise InputError(
                f"cannot keep a copy of {decimal(size)} of weights in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from error
        for each, end in zip(waiting, accumulate(each.type.nbytes for each in waiting), strict=True):
            self._kept[each] = memory[end - each.type.nbytes : end].view(each.type.dtype).reshape(each.type.shape)

    @property
    def nbytes(self) -> int:
        held = (array for parts in self.held.values() for array in parts.values())
        return sum(array.nbytes for array in (*self.arrays.values(), *held))

    def digest(self, weight: Weight | Node) -> str:
        """The digest of the values of a weight or a constant."""
        key = weight.attributes["value"] if isinstance(weight, Node) else weight
        # A key keeps its whole context alive, and a Core ML program has a new one for each size.
        if isinstance(key, ir.Attribute) and key.context is not self._context:
            self._digests = {each: known for each, known in self._digests.items() if isinstance(each, Weight)}
            self._context = key.context
        if key not in self._digests:
            self._digests[key] = digest(self.read(weight))
        return self._digests[key]

    def read(self, weight: Weight | Node) -> np.ndarray:
        """The values of a weight or a constant on the host. It is not placed on the device."""
        if isinstance(weight, Node):
            return constant_array(weight)
        if weight in self.arrays:
            return np.asarray(self.arrays[weight])
        return self._kept[weight] if weight in self._kept else weight.read()

    def host_bytes_to_load(self, weights: Iterable[Weight | Node]) -> int:
        """The host memory that these weights and constants would add, if they were placed on the device."""
        sizes: dict[Hashable, int] = {}
        for each in weights:
            key, type = (each.attributes["value"], each.result.type) if isinstance(each, Node) else (each, each.type)
            if key not in self.arrays:
                sizes[key] = type.nbytes
        return sum(sizes.values()) if self.device.platform == "cpu" else 0

    def place(self, arrays: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
        """Copies of these arrays on the device, which the store does not keep."""
        return {name: self._copy(array) for name, array in arrays.items()}

    def weight(self, weight: Weight) -> jax.Array:
        if weight not in self.arrays:
            # A copy, or a mapped file that someone rewrites would change the model while it is served.
            self.arrays[weight] = self._copy(self._kept.pop(weight) if weight in self._kept else weight.read())
        return self.arrays[weight]

    def constants(self, constants: Sequence[Node]) -> list[jax.Array]:
        """The constants on the device. MLIR keeps one copy of each attribute, so equal ones are held once."""
        keys = [node.attributes["value"] for node in constants]
        for key, node in zip(keys, constants, strict=True):
            if key not in self.arrays:
                self.arrays[key] = self._copy(constant_array(node))
        return [self.arrays[key] for key in keys]

    def retain(self, arguments: Iterable[str | jax.Array]) -> dict[Hashable, int]:
        """Counts one more user of the constants and held values among these. Returns their bytes by their keys."""
        groups: dict[Hashable, Iterable[jax.Array]] = {key: parts.values() for key, parts in self.held.items()}
        groups |= {key: [array] for key, array in list(self.arrays.items()) if not isinstance(key, Weight)}
        used = set(map(id, arguments))
        sizes = {key: sum(x.nbytes for x in group) for key, group in groups.items() if used & set(map(id, group))}
        self._users.update(sizes.keys())
        self._arena = Arena()  # A mapping goes only with its last array, so the next user's must lie in another.
        return sizes

    def release(self, keys: Iterable[Hashable]) -> None:
        """Undoes `retain`, and lets go of what nobody uses any more."""
        for key in keys:
            self._users[key] -= 1
            if not self._users[key]:
                holder: dict = self.held if key in self.held else self.arrays
                del self._users[key], holder[key]

    def _copy(self, array: np.ndarray) -> jax.Array:
        is_worth_huge_pages = self.device.platform == "cpu" and array.nbytes >= _LARGE
        if is_worth_huge_pages:
            return to_device(self._arena.copy(array), self.device)
        copy = aligned_empty(TensorType(array.shape, array.dtype))
        copy[...] = array
        return to_device(copy, self.device)
