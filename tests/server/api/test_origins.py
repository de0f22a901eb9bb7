"""Which web pages may use the server."""

import http.server
import threading

import pytest

from hloserve.model.errors import InputError
from server.launch.settings import read_origin

BODY = '{"inputs": "a", "parameters": {"max_new_tokens": 1}}'


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Origin": "http://[::1]:8000", "Host": "[::1]:8000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
    ],
)
def test_another_sites_page_is_refused(tiny_http, headers, status):
    reply = tiny_http.post("/generate", content=BODY, headers={"Content-Type": "text/plain"} | headers)
    assert (reply.status_code, "--allow-origin" in reply.text) == (status, status == 403)


def test_only_an_allowed_origin_works_from_a_real_browser(tiny_engine, serving, browser):
    class EmptyPage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    script = """([url, key, body]) => fetch(url, {method: "POST", body, headers: {"x-api-key": key}})
        .then(reply => reply.status, () => "blocked")"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        allowed, other = (f"http://{host}:{site.server_port}" for host in ("localhost", "127.0.0.1"))
        with serving(tiny_engine, "s3cret", allowed_origins=[allowed]) as server:
            page, results = browser.new_page(), []
            for origin, key in [(allowed, "s3cret"), (allowed, "wrong"), (other, "s3cret")]:
                page.goto(origin)
                results.append(page.evaluate(script, [f"{server.base_url}/generate", key, BODY]))
            page.close()
        site.shutdown()
    assert results == [200, 401, "blocked"]


def test_origins_are_read_as_browsers_write_them():
    given = ["HTTPS://Example.com:443/", "http://localhost:3000", "*"]
    assert list(map(read_origin, given)) == ["https://example.com", "http://localhost:3000", "*"]
    for wrong in ("example.com", "https://example.com/app", "https://*.example.com"):
        with pytest.raises(InputError, match="--allow-origin"):
            read_origin(wrong)
