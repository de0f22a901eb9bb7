"""The checksum at the end of each of the disk cache's files. It covers the file's name and every byte before it."""

import contextlib
import logging
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import xxhash

from hloserve.model.machine import usable_threads

logger = logging.getLogger("hloserve")

CHECKSUM_BYTES = 32  # 128 bits in hexadecimal, which a zip reader cannot mistake for the end of its directory.
_TASK_BYTES = 16 << 20  # Hashed by one thread. Long enough for the disk to be read in sequence.


def append_checksum(file: BinaryIO, name: str | None = None) -> None:
    """Ends a file that is being written. `name` is the one that it will get, if it is to be renamed."""
    file.flush()
    with (path := Path(file.name)).open("rb") as written:
        file.write(_checksum(name or path.name, _map(written)))


def checked_content(file: BinaryIO) -> memoryview | None:
    """An open file's content, mapped into memory. If it is damaged, the file is removed and the result is None."""
    path, whole = Path(file.name), _map(file)
    content = whole[:-CHECKSUM_BYTES]
    if whole[-CHECKSUM_BYTES:] == _checksum(path.name, content):
        return content
    logger.warning("%s in the disk cache is damaged, and is made again.", path)
    with contextlib.suppress(OSError):  # It may be on a read-only volume.
        path.unlink()
    return None


def _map(file: BinaryIO) -> memoryview:
    if not os.fstat(file.fileno()).st_size:  # An empty file cannot be mapped.
        return memoryview(b"")
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)  # Before the first read, which decides the size of the pages.
    return memoryview(mapping)


def _checksum(name: str, content: memoryview) -> bytes:
    parts = [content[start : start + _TASK_BYTES] for start in range(0, len(content), _TASK_BYTES)]
    if len(parts) > 1:
        with ThreadPoolExecutor(usable_threads()) as pool:
            hashes = list(pool.map(_hash, parts))
    else:  # A module may have hundreds of small entries, which are hashed sooner than threads start.
        hashes = [_hash(content)]
    return _hash(b"".join([os.fsencode(name), *hashes]))


def _hash(data: bytes | memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(data)  # It releases the interpreter's lock.
    return hasher.hexdigest().encode()
