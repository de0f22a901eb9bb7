"""The disk cache: compiled programs, packed weights and verdicts, each in a file named by what it was made from.

A compiled program is machine code, so the folder is used only if nobody but this user can write to it. Any entry may
be deleted at any time. One that cannot be read or written, or that fails its checksum, counts as absent.
"""

import contextlib
import json
import logging
import os
import platform
import re
import stat
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import ByteSize, TypeAdapter, ValidationError

from hlo.compile.checksum import append_checksum, checked_content
from hlo.compile.digest import digest
from hloserve.checkpoints.writing import remove_abandoned, replacing
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import LIBRARY

logger = logging.getLogger("hloserve")

FORMAT_VERSION = 1
_DEFAULT_SIZE = "20GiB"  # The packed weights of a few 7B models.
_OWN_NAME = re.compile(r"[0-9a-f]{40}\.(npz|weights|link|lock)")  # Nothing else in the folder is ever touched.
_SAMPLES, _SAMPLE_BYTES = 4, 1 << 16  # Each is twice the window in which deflate finds repeats.
_REPETITIVE = 8  # Times that an array must shrink to be worth deflating. Weights and code do not, and would be slow.
_HEADER = "header"  # The entry's member with its format version, and the types of the others, which are bytes.


def _size_limit() -> int:
    setting = os.environ.get("HLOSERVE_CACHE_SIZE") or _DEFAULT_SIZE
    try:
        return int(TypeAdapter(ByteSize).validate_python(setting))
    except ValidationError as error:
        raise InputError(f"HLOSERVE_CACHE_SIZE must be a size such as 500MB or 20GiB, not {setting!r}") from error


MAX_BYTES = _size_limit()  # Beyond this, the entries that were used longest ago make way.


def cache_folder() -> Path | None:
    """The cache's folder, or None if HLOSERVE_CACHE is set but empty."""
    if (chosen := os.environ.get("HLOSERVE_CACHE")) is not None:
        return Path(chosen).expanduser() / "tuned" if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "hloserve" / "tuned"


def own_files(folder: Path) -> dict[Path, os.stat_result]:
    """The cache's files in its folder, with the one that was used last in front."""
    files = {}
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
            if _OWN_NAME.fullmatch(file.name) and stat.S_ISREG((status := file.lstat()).st_mode):
                files[file] = status
    return dict(sorted(files.items(), key=lambda pair: -pair[1].st_mtime))


def trim_folder(folder: Path, limit: int) -> None:
    """Removes what killed processes left half written, and the files from where they come to `limit` bytes."""
    remove_abandoned(folder, _OWN_NAME.pattern)
    total = 0
    for file, status in own_files(folder).items():
        if (total := total + status.st_size) >= limit:
            file.unlink(missing_ok=True)


def describe_target(device: jax.Device) -> tuple[object, ...]:
    """All that a compiled program depends on beside its module."""
    facts = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    features = next((line for line in facts if line.startswith(("flags", "Features"))), platform.processor())
    compiler = jax.__version__, jax.lib.__version__, device.client.platform_version, os.environ.get("XLA_FLAGS")
    return *compiler, device.device_kind, device.id, platform.machine(), features


class Cache:
    """The cache's entries, by their keys. Opening it removes what killed processes left half written."""

    def __init__(self) -> None:
        self._folder = None
        try:
            if folder := cache_folder():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                status = folder.stat()
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    raise PermissionError(0, "others can write to it", str(folder))
                self._folder = folder
                remove_abandoned(folder, _OWN_NAME.pattern)
        except (OSError, RuntimeError) as error:  # The second is for a user without a home.
            logger.warning("Nothing is cached on disk: %s. HLOSERVE_CACHE names another folder.", error)

    def read(self, key: str) -> dict[str, np.ndarray] | None:
        if not (file := self._file(key)):
            return None
        try:
            with file.open("rb") as stream:
                # The archive's own checksums leave out its directory, and come only after NumPy has parsed a header.
                if not checked_content(stream):
                    return None
                with np.load(stream, allow_pickle=False) as entry:
                    header = json.loads(entry[_HEADER].tobytes())
                    if header["format_version"] != FORMAT_VERSION:
                        return None
                    arrays = {
                        name: entry[name].view(jnp.dtype(dtype)).reshape(shape)
                        for name, (dtype, shape) in header["types"].items()
                    }
        except (OSError, TypeError):  # The second is for a type that this JAX does not know by its name.
            return None
        mark_as_used(file)
        return arrays

    def write(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        if not (file := self._file(key)):
            return
        types = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        members = {name: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for name, array in arrays.items()}
        members[_HEADER] = as_array(json.dumps({"format_version": FORMAT_VERSION, "types": types}).encode())
        save = np.savez_compressed if _is_repetitive(max(members.values(), key=len)) else np.savez
        try:
            with replacing(file, is_durable=False) as stream:
                save(stream, **members)  # type: ignore[arg-type]
                append_checksum(stream)
        except (OSError, InputError) as error:
            logger.warning("Nothing is cached on disk: %s", error)
            self._folder = None

    def link_file(self, key: str) -> Path | None:
        """Where an entry belongs that only names a file of weights beside it."""
        return (file := self._file(key)) and file.with_suffix(".link")

    def trim(self) -> None:
        if self._folder:
            with contextlib.suppress(OSError):  # It may be on a read-only volume.
                trim_folder(self._folder, MAX_BYTES)

    def _file(self, key: str) -> Path | None:
        return self._folder and self._folder / f"{digest(_code_digest(), key)}.npz"


def mark_as_used(file: Path) -> None:
    """Puts an entry last among those that `Cache.trim` removes."""
    with contextlib.suppress(OSError):  # It may be on a read-only volume.
        os.utime(file)


def as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _is_repetitive(data: np.ndarray) -> bool:
    """Whether these bytes are large and shrink to little, as the masks do that a module has for each size."""
    if len(data) < _SAMPLES * _SAMPLE_BYTES:
        return False
    samples = (part[:_SAMPLE_BYTES] for part in np.array_split(data, _SAMPLES))
    return all(len(zlib.compress(each.data, 1)) * _REPETITIVE < _SAMPLE_BYTES for each in samples)


@cache
def _code_digest() -> str:
    """A hash of the code that decides what an entry holds. A version number would miss an edited checkout."""
    root = Path(__file__).parents[2]
    parts = "hloserve/checkpoints", "hloserve/model", "hlo", "server/engine", "server/encoders"
    files = sorted(file for part in parts for file in (root / part).rglob("*.py"))
    return digest(*(as_array(each.read_bytes()) for each in (*files, LIBRARY) if each.is_file()))
