"""Reads a checkpoint's files, and says which one is at fault when that fails."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import xxhash
from pydantic import BaseModel, ValidationError

from hloserve.model.errors import InputError
from hloserve.model.machine import out_of_memory

Schema = TypeVar("Schema", bound=BaseModel)

_LFS_POINTER = b"version https://git-lfs"
_SAMPLES, _SAMPLE_BYTES = 32, 1024


def local_path(source: str | Path) -> Path:
    try:
        (path := Path(source).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"{source}: {getattr(error, 'strerror', error)}") from error
    return path


def fingerprint(files: Iterable[Path]) -> str | None:
    """Tells these files from any others and from their own later states, without reading them whole."""
    try:
        return repr([_describe(file) for file in sorted(files) if file.is_file()])
    except OSError:
        return None


def _describe(path: Path) -> tuple[object, ...]:
    """A file's status and a checksum of some samples, since reproducible images give different files one status."""
    status = path.stat()
    with path.open("rb") as file:
        offsets = (status.st_size * index // _SAMPLES for index in range(_SAMPLES))
        checksum = xxhash.xxh3_128_hexdigest(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets))
    if status.st_size <= _SAMPLES * _SAMPLE_BYTES:  # The samples cover it, so its status has nothing to add.
        return path.name, status.st_size, checksum
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Parsers raise many kinds of error on a damaged file; all become one that names the file."""
    try:
        if path.is_fifo() or path.is_char_device():  # It might never end.
            raise InputError("it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):  # From a dataclass's own checks.
            raise InputError(f"{path}: {cause}") from error
        found = f", not {first['input']!r:.60}" if first["loc"] and first["type"] != "missing" else ""
        raise InputError(": ".join([str(path), *map(str, first["loc"][:1]), first["msg"] + found])) from error
    except BaseException as error:  # A panic of a library in Rust is no Exception.
        if shortage := out_of_memory(error):
            raise InputError(f"{path}: {shortage}") from error
        if not isinstance(error, Exception):
            raise
        raise InputError(f"{path} is truncated or damaged: {error}") from error


class _Versioned(BaseModel):
    format_version: int


def format_version(path: Path) -> int:
    """The format version that one of hloserve's own manifests states."""
    return read_json(path, _Versioned).format_version


def read_json(path: Path, schema: type[Schema], version: int | None = None) -> Schema:
    """A JSON file, checked against a schema.

    Our own formats give their newest `version`, which is looked at first: a later one may have other fields.
    """
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
        if version and not 1 <= (found := _Versioned.model_validate_json(text).format_version) <= version:
            raise InputError(f"it has format version {found}, and this hloserve reads up to {version}; upgrade it")
        return schema.model_validate_json(text)


def read_json_if_there(path: Path, schema: type[Schema]) -> Schema:
    """A JSON file, checked against a schema. Without the file, every field has its default."""
    return read_json(path, schema) if path.exists() else schema()
