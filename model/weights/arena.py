"""Host memory on huge pages, for weights. A model reads all of them in each step, which overflows the TLB."""

import contextlib
import mmap

import numpy as np

HUGE_PAGE = 2 << 20
ALIGNMENT = 64  # What XLA needs to use host memory without a copy.
_LEAST_MAPPING = 16 * HUGE_PAGE


class Arena:
    """Hands out arrays end to end from large mappings. A mapping is freed with the last array in it."""

    def __init__(self, expected_bytes: int = 0) -> None:
        self._mapping_bytes = max(expected_bytes + HUGE_PAGE, _LEAST_MAPPING)
        self._free = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        """An array of `size` bytes."""
        if size > len(self._free):
            self._free = _map(max(size, self._mapping_bytes))
        taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken

    def copy(self, array: np.ndarray) -> np.ndarray:
        copy = self.take(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy


def _map(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE :][:size]
