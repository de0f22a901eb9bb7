"""Time limits for connections, which uvicorn lacks: a client must keep sending its request and reading its reply."""

import asyncio
import math
from typing import Any

from server.api.upgrades import NoUpgradeProtocol

PATIENCE_SECONDS = 30.0
_SLOWEST_UPLOAD = 10_000  # Bytes a second. Or a client could hold a connection with a byte every half minute.


class TimedProtocol(NoUpgradeProtocol):
    """Uvicorn's HTTP protocol, with deadlines for reading and for writing.

    Idle time between requests is left to uvicorn's keep-alive limit.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._request_deadline = math.inf
        self._is_mid_request = False
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_more(0)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        if self.timeout_keep_alive_task:  # A new request begins, with the whole of its time.
            self._request_deadline = math.inf
        super().data_received(data)
        if self._is_mid_request or not self.cycle or self.cycle.response_complete:
            self._expect_more(len(data))
        else:  # The request is whole, and it is the server's turn.
            self._request_deadline = math.inf

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_mid_request = True

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_mid_request = False

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_writing(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _expect_more(self, received: int) -> None:
        """Extends the request's deadline by the time that these bytes have earned."""
        earned = self._request_deadline + received / _SLOWEST_UPLOAD
        self._request_deadline = min(earned, self.loop.time() + PATIENCE_SECONDS)
        self._read_timer = self._read_timer or self.loop.call_at(self._request_deadline, self._check_reading)

    def _check_reading(self) -> None:
        self._read_timer = None
        is_answering = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        if self._is_mid_request and (self.pipeline or is_answering):  # It is pipelined, and its turn has not come.
            self._request_deadline = self.loop.time() + PATIENCE_SECONDS
        if self._request_deadline <= self.loop.time():
            self.transport.close()
        elif self._request_deadline < math.inf:
            self._read_timer = self.loop.call_at(self._request_deadline, self._check_reading)

    def _check_writing(self, unsent_before: float) -> None:
        """Drops a client that has read nothing since the last check."""
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        else:
            self._write_timer = self.loop.call_later(PATIENCE_SECONDS, self._check_writing, unsent)
