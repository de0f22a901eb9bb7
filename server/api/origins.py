"""Which web pages may use the server. A browser lets any page send requests to it, and names the page in `Origin`."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope


def is_permitted(scope: Scope, allowed: Collection[str], *, has_key: bool) -> bool:
    """True for what is not a browser, for the server's own pages, and for the origins that the operator allows."""
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed:
        return True
    # A browser vouches for this over HTTPS, even if a proxy has rewritten Host.
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    if not page.hostname or page.netloc.lower() != headers.get("host", "").lower():
        return False
    # Any site can point its own name at 127.0.0.1 (DNS rebinding), and its pages then look like ours.
    arrived_at = _address((scope.get("server") or [""])[0])
    is_local_name = bool(_address(page.hostname)) or page.hostname.rpartition(".")[2] == "localhost"
    return has_key or is_local_name or not (arrived_at and arrived_at.is_loopback)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
