"""A decoder's packed weights as one file in the disk cache, which is mapped into memory.

A later start then packs nothing, and the processes on one host share a single copy. The file has the weights end to
end, in the order of the spec, and then a checksum. It is named by its content, so equal weights are kept once, whatever
happens to the checkpoint's files. A link, named by all that decides that content, leads to it.
"""

import contextlib
import fcntl
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np
import xxhash

from hlo.compile.cache import MAX_BYTES, Cache, mark_as_used
from hlo.compile.checksum import append_checksum, checked_content
from hlo.compile.digest import digest
from hloserve.checkpoints.checkpoint import LanguageModel
from hloserve.checkpoints.writing import replacing
from hloserve.model.errors import InputError
from hloserve.model.weights.arena import ALIGNMENT, HUGE_PAGE
from hloserve.model.weights.formats import Format
from hloserve.model.weights.packed import Matrix, PackedMatrix, packed_shape
from hloserve.model.weights.placement import placed_bytes

logger = logging.getLogger("hloserve")

Weights = dict[str, Matrix]

_LEAST_PATIENCE = 30  # Seconds that another process may take to pack, beside those for the weights' size.
_SLOWEST_PACKING = 10 << 20  # Bytes a second, for quantising on a small machine.
_POLL_SECONDS = 0.05


class Link(NamedTuple):
    """The way from a checkpoint to its packed weights."""

    file: str
    model: str  # For `hloserve cache`.


def map_weights(
    source: LanguageModel, formats: Mapping[str, Format], device: jax.Device, pack: Callable[[], Weights]
) -> Weights:
    """The weights for the CPU kernels. `pack` makes them in memory, if the cache does not have them or cannot."""
    layout, cache = _Layout(source, formats), Cache()
    names = {name: format.name for name, format in formats.items()}
    link = cache.link_file(digest(source.fingerprint, source.step, names))
    if not link or not source.fingerprint or layout.nbytes > MAX_BYTES // 2:
        return pack()

    def follow_link() -> Weights | None:
        if not (found := read_link(link)):
            return None
        mark_as_used(link)
        return layout.map(link.with_name(found.file), device)

    if mapped := follow_link():
        return mapped
    with _turn_to_pack(link.with_suffix(".lock"), _LEAST_PATIENCE + layout.nbytes / _SLOWEST_PACKING):
        if mapped := follow_link():
            return mapped
        weights = pack()
        path = link.with_name(f"{layout.digest(weights)}.weights")
        try:
            if not (mapped := layout.map(path, device)):
                if shutil.disk_usage(path.parent).free < 2 * layout.nbytes:
                    raise InputError(f"the disk of {path.parent} is nearly full")
                _write(path, layout.blocks(weights))
            _write(link, [json.dumps(Link(path.name, source.name)).encode()])
        except (OSError, InputError) as error:
            logger.warning("The packed weights are not cached: %s. HLOSERVE_CACHE names another folder.", error)
            return mapped or weights
    del weights
    cache.trim()
    return mapped or layout.map(path, device) or pack()  # Someone may have emptied the cache in the meantime.


def read_link(path: Path) -> Link | None:
    return Link(*json.loads(bytes(content))) if (content := _read(path)) else None


class _Layout:
    """Where each weight lies in the file."""

    def __init__(self, source: LanguageModel, formats: Mapping[str, Format]) -> None:
        self._specs, self._formats = source.step.spec.weights, formats
        self._places: dict[str, slice] = {}
        self.nbytes = 0
        for name, weight in self._specs.items():
            size = placed_bytes(formats[name], weight.shape)
            self._places[name] = slice(self.nbytes, self.nbytes + size)
            self.nbytes += size + -size % ALIGNMENT

    def digest(self, weights: Weights) -> str:
        """A name for the file's content. SHA-256 over all of it would add seconds to a start."""
        return digest([xxhash.xxh3_128_hexdigest(_bytes_of(weights[name]).data) for name in self._places])

    def blocks(self, weights: Weights) -> Iterator[bytearray]:
        """The file's content. Linux caches what is written a huge page at a time as huge pages."""
        pending = bytearray()
        for name in self._places:
            data = _bytes_of(weights[name])
            for start in range(0, len(data), HUGE_PAGE):
                pending += data[start : start + HUGE_PAGE].data
                while len(pending) >= HUGE_PAGE:
                    yield pending[:HUGE_PAGE]
                    del pending[:HUGE_PAGE]
            pending += bytes(-len(data) % ALIGNMENT)
        yield pending

    def map(self, path: Path, device: jax.Device) -> Weights | None:
        """The weights in the file, or None if it is absent or damaged."""
        content = _read(path)
        if not content or len(content) != self.nbytes:
            return None
        mark_as_used(path)
        memory = np.frombuffer(content, np.uint8)
        return {name: self._wrap(name, memory[place], device) for name, place in self._places.items()}

    def _wrap(self, name: str, data: np.ndarray, device: jax.Device) -> Matrix:
        format, shape = self._formats[name], self._specs[name].shape
        if len(shape) == 1:
            return jax.device_put(data.view(format.dtype), device, may_alias=True)
        tiles = jax.device_put(data.reshape(packed_shape(format, *shape)), device, may_alias=True)
        return PackedMatrix(tiles, format, *shape[-2:])


def _bytes_of(weight: Matrix) -> np.ndarray:
    (array,) = jax.tree.leaves(weight)
    return np.asarray(array).reshape(-1).view(np.uint8)


def _read(path: Path) -> memoryview | None:
    try:
        with path.open("rb") as file:
            return checked_content(file)
    except OSError:
        return None


def _write(path: Path, blocks: Iterable[bytes | bytearray]) -> None:
    with replacing(path) as file:
        file.writelines(blocks)
        append_checksum(file)


@contextlib.contextmanager
def _turn_to_pack(lock: Path, patience: float) -> Iterator[None]:
    """Of replicas that start together, lets one pack while the others wait for it, but only for `patience` seconds.

    The lock only saves work. Any number of processes can safely write the same entry.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A network file system may have no locks.
            file = stack.enter_context(lock.open("ab"))
            stack.callback(lock.unlink, missing_ok=True)
            if not _try_to_lock(file):
                logger.info("Waiting up to %.0f s for another process that is packing the same weights.", patience)
                deadline = time.monotonic() + patience
                while not _try_to_lock(file) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        yield


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
