"""The sizes of a function that are kept compiled, within a number and a budget of bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

import jax

from hlo.compile.weight_store import WeightStore
from hlo.ir.slice import forget_compiled
from hlo.ir.tensors import TensorType

MAX_SIZES = 32  # Each has a megabyte or more of code, which XLA does not report.
MAX_TABLE_BYTES = 256 << 20  # Eight of the largest tables that are computed at load.
_MEMORY_PARTS = 16  # On a small device, the tables get only one of so many parts of its memory.

Compiled = TypeVar("Compiled")


class Size(NamedTuple):
    """What a function is compiled for."""

    types: tuple[TensorType, ...]
    replaced_defaults: frozenset[str] = frozenset()


class Sizes(Generic[Compiled]):
    """What was compiled for each recent size. The least recently used makes way, with the arrays that only it uses."""

    def __init__(self, store: WeightStore) -> None:
        self._store, self._lock = store, Lock()
        self._compiled: OrderedDict[Size, Compiled] = OrderedDict()
        self._arrays: dict[Size, Mapping[Hashable, int]] = {}  # Their bytes, by their keys in the store.

    def __len__(self) -> int:
        return len(self._compiled)

    def find(self, size: Size) -> Compiled | None:
        with self._lock:
            if size in self._compiled:
                self._compiled.move_to_end(size)
            return self._compiled.get(size)

    def add(self, size: Size, compiled: Compiled, arguments: Iterable[str | jax.Array]) -> None:
        """Keeps a new size. The caller holds the store's lock."""
        budget = min(MAX_TABLE_BYTES, self._store.memory // _MEMORY_PARTS)
        with self._lock:
            self._compiled[size], self._arrays[size] = compiled, self._store.retain(arguments)
            while len(self) > MAX_SIZES or self._table_bytes() > budget:
                oldest, _ = self._compiled.popitem(last=False)
                self._store.release(self._arrays.pop(oldest))
                forget_compiled()  # Tuning leaves a megabyte of compiled slices there for each size.

    def _table_bytes(self) -> int:
        """The bytes of the arrays that depend on the size. The others are weights, which every size needs."""
        tables: dict[Hashable, int] = {}
        # A request that replaces a default has other weights, which are no more a size's own for that.
        for replaced in {size.replaced_defaults for size in self._arrays}:
            alike = [arrays for size, arrays in self._arrays.items() if size.replaced_defaults == replaced]
            weights = set(alike[0]).intersection(*alike)
            tables |= {key: nbytes for arrays in alike for key, nbytes in arrays.items() if key not in weights}
        return sum(tables.values())
