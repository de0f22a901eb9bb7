"""The server's log: its level, its format, and the id of the request that each line is about."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

# Set while a request is handled. A thread that works for many requests passes `extra={"request_id": ...}` instead.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure(level: Level, format: Format) -> None:
    """Libraries log through the same handler, from warnings up, so that every line has the format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    handler.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger = logging.getLogger("hloserve")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(level.upper())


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
