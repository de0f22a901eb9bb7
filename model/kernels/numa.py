"""Keeps each of the CPU kernels' threads on one NUMA node, together with the weights that it reads."""

import ctypes
import logging
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from hloserve.model import machine
from hloserve.model.kernels.cpu import library
from hloserve.model.weights.packed import Matrix, PackedMatrix

logger = logging.getLogger("hloserve")


def spread_over_nodes(weights: Iterable[Matrix], threads: int) -> None:
    """Gives each node an equal share of the threads, and of every packed matrix's rows.

    Does nothing unless the process may use several nodes, and as many processors of each. The weights may be the
    pages of a file, even read-only. A page that another process has mapped stays where it is.
    """
    nodes = machine.numa_nodes()
    if not 1 < len(nodes) <= threads or len({len(node.cpus) for node in nodes}) > 1:
        return
    # Here, because jaxlib may fail when two threads ask for an array's address at once.
    matrices = [(each.tiles.unsafe_buffer_pointer(), each) for each in weights if isinstance(each, PackedMatrix)]

    def place(index: int, node: machine.Node) -> None:
        _move_share(matrices, index, len(nodes), node.number)
        cpus = (ctypes.c_int * len(node.cpus))(*node.cpus)
        _check(library().hloserve_pin_threads(threads, index, len(nodes), cpus, len(cpus)))

    try:
        with ThreadPoolExecutor(len(nodes)) as pool:
            list(pool.map(place, range(len(nodes)), nodes))
    except OSError as error:  # A container may forbid the system call.
        logger.warning("The weights could not be spread over the %d NUMA nodes: %s.", len(nodes), error.strerror)


def _move_share(matrices: Sequence[tuple[int, PackedMatrix]], index: int, nodes: int, number: int) -> None:
    for address, matrix in matrices:
        *stack, panels, tiles, tile_bytes = matrix.tiles.shape
        panel_bytes = tiles * tile_bytes
        for expert in range(math.prod(stack)):
            start = ctypes.c_void_p(address + expert * panels * panel_bytes)
            sizes = ctypes.c_int64(panels), ctypes.c_int64(panel_bytes)
            _check(library().hloserve_move_panels(start, *sizes, index, nodes, number))


def _check(errno: int) -> None:
    if errno:
        raise OSError(errno, os.strerror(errno))
