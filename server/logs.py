"""The server's log: its level, its format, and the id of the request that each line is about."""

import contextlib
import json
import logging
import os
import select
import threading
import time
from collections import deque
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal, NamedTuple

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

MAX_BACKLOG_BYTES = 4 << 20  # About 40,000 requests' lines, which bridges the restart of a log collector.
_FLUSH_SECONDS = 1  # What a reader that has stalled may add to the server's exit.
_STALLED_SECONDS = 0.1  # A reader that is this far behind is not waited for, even with an error.
_STANDARD_ERROR = 2

# Set while a request is handled. A thread that works for many requests passes `extra={"request_id": ...}` instead.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure(level: Level, format: Format) -> None:
    """Libraries log through the same handler, from warnings up, so that every line has the format."""
    handler = BackgroundHandler(_STANDARD_ERROR)
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger = logging.getLogger("hloserve")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(level.upper())


class _Line(NamedTuple):
    text: bytes
    logged_at: float


class BackgroundHandler(logging.Handler):
    """A handler whose lines are written by a thread of its own, so that a stalled reader holds up nobody.

    Once the backlog is full, lines are dropped until it has been read, and then one line says how many.

    It writes to a descriptor. A thread that is stuck in `sys.stderr`, as a `QueueListener`'s would be, holds locks
    that Python needs in order to exit.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._changed = descriptor, threading.Condition()
        self._backlog: deque[_Line] = deque()
        self._backlog_bytes = self._dropped = 0
        threading.Thread(target=self._write_backlog, name="hloserve-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:  # As in logging's own handlers, a bad message must not fail its caller.
            self.handleError(record)
            return
        with self._changed:
            if self._dropped or self._backlog_bytes >= MAX_BACKLOG_BYTES:
                self._dropped += 1
                return
            self._backlog.append(_Line(text, now := time.monotonic()))
            self._backlog_bytes += len(text)
            self._changed.notify_all()
            if record.levelno >= logging.ERROR:  # It may be the last thing that the process does.
                self._changed.wait_for(lambda: not self._backlog, self._backlog[0].logged_at + _STALLED_SECONDS - now)

    def flush(self) -> None:
        """Waits a moment for the backlog to be written. `logging.shutdown` calls this as Python exits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            self._write(self._backlog[0].text)
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft().text)
                if self._dropped and not self._backlog:
                    dropped, self._dropped = self._dropped, 0
                    message = f"{dropped} lines of the log were dropped, because it was not read in time."
                    self.emit(logging.LogRecord("hloserve", logging.WARNING, __file__, 0, message, None, None))
                self._changed.notify_all()

    def _write(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # The reader has gone, or the disk is full.
            while line:
                try:
                    line = line[os.write(self._descriptor, line) :]
                except BlockingIOError:  # The parent process may have made the pipe non-blocking.
                    select.select([], [self._descriptor], [])


def _request_of(record: logging.LogRecord) -> str | None:
    return getattr(record, "request_id", None) or request_id.get()


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 (logging's name)
        return f"{record.message} request_id={id}" if (id := _request_of(record)) else record.message


class _JsonFormatter(logging.Formatter):
    """One object on each line. `extra={"fields": ...}` adds keys to it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": _request_of(record),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})
