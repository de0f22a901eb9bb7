"""Shows how the CPU kernels divide their work, for any number of threads, on a machine that has fewer."""

import ctypes
from collections.abc import Callable

import jax
import numpy as np

from hloserve.model.kernels.cpu import library

_ROOM = 1 << 21  # For numbers: one for each loop and one for each task.


def trace_loops(run: Callable[[], object]) -> list[np.ndarray]:
    """The seconds of each task of each parallel loop in `run`. Nothing else may use the kernels meanwhile.

    The work is cut as it would be for the kernels' threads, and then one thread does all of it.
    """
    numbers = np.zeros(_ROOM)
    library().hloserve_trace(numbers.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(_ROOM - 1))
    try:
        jax.block_until_ready(run())
    finally:
        library().hloserve_trace(None, ctypes.c_int64(0))
    loops = []
    while count := int(numbers[0]):
        loops.append(numbers[1 : 1 + count])
        numbers = numbers[1 + count :]
    return loops
