"""A decoder's packed weights as one file in the disk cache, which is mapped into memory.

A later start then packs nothing, and the processes on one host share a single copy. The file has the weights end to
end, in the order of the spec, and then a checksum. It is named by its content, so equal weights are kept once, whatever
happens to the checkpoint's files. A link, named by all that decides that content, leads to it.
"""

import contextlib
import fcntl
import json
import logging
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np
import xxhash

from hlo.compile.cache import MAX_BYTES, Cache, mark_as_used
from hlo.compile.checksum import CHECKSUM_BYTES, append_checksum, checked_content
from hlo.compile.digest import digest
from hloserve.checkpoints.checkpoint import LanguageModel, read_tensors
from hloserve.checkpoints.writing import WriteError, replacing
from hloserve.model.weights.arena import ALIGNMENT, HUGE_PAGE
from hloserve.model.weights.formats import Format
from hloserve.model.weights.packed import Matrix, PackedMatrix, packed_shape
from hloserve.model.weights.placement import packed_pieces, placed_bytes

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
    source: LanguageModel, formats: Mapping[str, Format], device: jax.Device, threads: int
) -> Weights | None:
    """The weights for the CPU kernels, packed now if the cache does not have them. None if it cannot hold them."""
    layout, cache = _Layout(source, formats), Cache()
    names = {name: format.name for name, format in formats.items()}
    link = cache.link_file(digest(source.fingerprint, source.step, names))
    if not link or not source.fingerprint or layout.nbytes > MAX_BYTES // 2:
        return None

    def follow_link() -> Weights | None:
        if not (found := read_link(link)):
            return None
        mark_as_used(link)
        return layout.map(link.with_name(found.file), device)

    def pack() -> Iterator[np.ndarray]:
        specs = source.step.spec.weights
        yield from packed_pieces(read_tensors({name: source.tensors[name] for name in specs}), specs, formats, threads)

    if mapped := follow_link():
        return mapped
    with _turn_to_pack(link.with_suffix(".lock"), _LEAST_PATIENCE + layout.nbytes / _SLOWEST_PACKING):
        if mapped := follow_link():
            return mapped
        path: Path | None
        try:
            if shutil.disk_usage(link.parent).free >= 2 * layout.nbytes:
                path = _write_weights(link.parent, pack())
            elif not (path := _find_weights(link.parent, layout.nbytes, pack())):
                raise WriteError(f"the disk of {link.parent} is nearly full")
            with replacing(link, is_durable=False) as file:
                file.write(json.dumps(Link(path.name, source.name)).encode())
                append_checksum(file)
        except (OSError, WriteError) as error:
            logger.warning("The packed weights are not cached: %s. HLOSERVE_CACHE names another folder.", error)
            return None
    cache.trim()
    return layout.map(path, device)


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


def _read(path: Path) -> memoryview | None:
    try:
        with path.open("rb") as file:
            return checked_content(file)
    except OSError:
        return None


def _write_weights(folder: Path, pieces: Iterable[np.ndarray]) -> Path:
    """Writes the pieces as they come, and then names the file by them."""
    unnamed, content = folder / f"{digest(secrets.token_hex())}.weights", xxhash.xxh3_128()
    with replacing(unnamed, is_durable=False) as file:
        for page in _huge_pages(pieces):
            content.update(page)
            file.write(page)
        path = _named_by(folder, content)
        append_checksum(file, path.name)
    if _read(path):  # Other processes may have it mapped.
        unnamed.unlink()
    else:
        unnamed.rename(path)
    return path


def _find_weights(folder: Path, size: int, pieces: Iterable[np.ndarray]) -> Path | None:
    """The file that has these pieces already. They are made only if some file is of their size."""
    if not any(each.stat().st_size == size + CHECKSUM_BYTES for each in folder.glob("*.weights")):
        return None
    content = xxhash.xxh3_128()
    for piece in pieces:
        content.update(piece.data)
    return path if _read(path := _named_by(folder, content)) else None


def _named_by(folder: Path, content: xxhash.xxh3_128) -> Path:
    return folder / f"{digest(content.hexdigest())}.weights"


def _huge_pages(pieces: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """The same bytes in one reused buffer. Linux caches what is written a huge page at a time as huge pages."""
    page, filled = np.empty(HUGE_PAGE, np.uint8), 0
    for piece in pieces:
        while filled + len(piece) >= HUGE_PAGE:
            page[filled:], piece = np.split(piece, [HUGE_PAGE - filled])
            filled = 0
            yield page.data
        page[filled : filled + len(piece)] = piece
        filled += len(piece)
    yield page[:filled].data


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
