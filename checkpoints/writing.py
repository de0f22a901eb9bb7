"""Output that appears whole or not at all."""

import fcntl
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hloserve.checkpoints.files import local_path
from hloserve.model.errors import InputError

_LONGEST_WRITE = 3600  # Seconds. Where no lock shows whether a writer is alive, it is taken to be for so long.


class WriteError(InputError):
    """An output cannot be written."""


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields the folder to fill. Nothing is overwritten."""
    with _explained(out := local_path(out)):
        if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
            raise InputError(f"{out} already exists; remove it or choose another name")
    with _staged(out) as folder:
        folder.mkdir()
        yield folder


@contextmanager
def replacing(out: Path, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Yields the file to write. Unless it `is_durable`, nothing waits for the disk, and a power cut may damage it."""
    if (out := local_path(out)).exists() and not out.is_file():  # Such as /dev/null, which must not be replaced.
        with _explained(out), out.open("wb") as file:
            yield file
    else:
        with _staged(out, is_durable=is_durable) as path, path.open("wb") as file:
            yield file


def remove_abandoned(folder: Path, names: str) -> None:
    """Removes what killed processes left of the outputs in `folder` whose names match the pattern `names`."""
    is_staging = re.compile(rf"\.(?:{names})\.partial-\w+").fullmatch
    with suppress(OSError):
        for staging in [folder / each.name for each in os.scandir(folder) if is_staging(each.name)]:
            with suppress(OSError), _locked(staging) as has_lock:  # It fails if the writer is alive.
                # An empty one may be so new that its writer has not locked it yet.
                if (has_lock and any(staging.iterdir())) or time.time() - staging.stat().st_mtime > _LONGEST_WRITE:
                    shutil.rmtree(staging)


@contextmanager
def _locked(staging: Path, *, waits: bool = False) -> Iterator[bool]:
    """Locks a folder until the context or the process ends. Yields False on a file system without such locks."""
    descriptor = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            has_lock = True
        except BlockingIOError:
            raise
        except OSError:
            has_lock = False
        yield has_lock
    finally:
        os.close(descriptor)


@contextmanager
def _staged(out: Path, *, is_durable: bool = True) -> Iterator[Path]:
    with _explained(out), _interruptible():
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(out.parent, re.escape(out.name))
        staging = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
        try:
            with _locked(staging, waits=True):
                yield staging / out.name
                for path in staging.rglob("*") if is_durable else ():
                    _flush(path)
                (staging / out.name).rename(out)
            if is_durable:
                _flush(out.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Turns Ctrl-C and SIGTERM into exceptions, so that a partial result is removed before the command ends."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGINT, signal.SIGTERM) if is_main and signal.getsignal(each) is signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


@contextmanager
def _explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {out}: {error.strerror or error}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
