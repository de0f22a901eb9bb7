"""A request that offers to upgrade its connection is answered like any other."""

import json
import socket
from http.client import HTTPResponse

import pytest

BODY = json.dumps({"inputs": "Hi there"}).encode()
SIZED = (b"Content-Length: %d\r\n\r\n" % len(BODY), BODY)
CHUNKED = (b"Transfer-Encoding: chunked\r\n\r\n", b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY))


def offer(connection=b"Upgrade, HTTP2-Settings"):
    return b"POST /tokenize HTTP/1.1\r\nHost: x\r\nConnection: %s\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n" % connection


@pytest.fixture
def client(tiny_http):
    with socket.create_connection(("127.0.0.1", tiny_http.base_url.port), timeout=60) as connection:
        yield connection


@pytest.fixture(scope="module")
def plain_reply(tiny_http):
    return tiny_http.post("/tokenize", content=BODY).raise_for_status().content


def read_reply(client):
    reply = HTTPResponse(client)
    reply.begin()
    return reply.read()


@pytest.mark.parametrize("framed", [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_the_body_is_read_and_the_connection_goes_on(client, plain_reply, framed):
    for tokens in (b"Upgrade, HTTP2-Settings", b"upgrade", b"Upgrade, close"):
        client.sendall(offer(tokens) + b"".join(framed))
        assert read_reply(client) == plain_reply
    assert client.recv(1) == b""


def test_the_body_may_follow_later(client, plain_reply):
    client.sendall(offer() + b"Expect: 100-continue\r\n" + SIZED[0])
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(BODY)
    assert read_reply(client) == plain_reply


def test_each_pipelined_offer_is_answered_once(client, plain_reply):
    client.sendall((offer() + b"".join(CHUNKED)) * 20 + offer(b"Upgrade, close") + b"".join(SIZED))
    received = client.makefile("rb").read()
    assert received.count(b"HTTP/1.1 ") == received.count(plain_reply) == 21
