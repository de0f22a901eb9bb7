"""Declines a client's offer to upgrade its connection, and answers the request in HTTP/1.1, as RFC 9110 allows.

Java's `HttpClient` offers HTTP/2 by default. httptools takes the offer as accepted, and skips the request's body.
So such a request is parsed again without the offer.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _OfferError(Exception):
    """The end of the headers of a request that offers an upgrade. Its argument is the number of bytes read."""


class _Parser(httptools.HttpRequestParser):
    """A parser that reports an offer by an exception which uvicorn does not catch."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn sets its own.

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if _has_offer(self):
                raise _OfferError(*upgrade.args) from None
            raise


def _has_offer(parser: httptools.HttpRequestParser) -> bool:
    """Whether the request being parsed offers an upgrade. The parser counts CONNECT as one too."""
    return parser.should_upgrade() and parser.get_method() != b"CONNECT"


class NoUpgradeProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, for which a request with an `Upgrade` header is an ordinary one."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = _Parser(self)

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self.transport.is_closing():
            try:
                return super().data_received(data)
            except _OfferError as offer:
                data = memoryview(data)[offer.args[0] :]
            head = self._head_without_offer()
            self.parser = _Parser(self)  # The old one reads no more if the request said `Connection: close`.
            super().data_received(head)
        return None

    def on_headers_complete(self) -> None:
        if not _has_offer(self.parser):
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not _has_offer(self.parser):
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        line = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return line + b"".join(b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade") + b"\r\n"
