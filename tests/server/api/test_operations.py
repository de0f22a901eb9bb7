import contextlib
import json
import logging
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from prometheus_client.parser import text_string_to_metric_families

from server import Engine
from server.api import preparing

ENDLESS = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def await_metric(http, name, value):
    deadline = time.monotonic() + 60
    while metrics(http)[f"hloserve_{name}",] != value:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def unread_request(http, body):
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
        )
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_stalls_no_one_and_frees_its_pages_when_it_goes(smollm_http, stream):
    before = metrics(smollm_http).get(("hloserve_requests_total", "cancelled"), 0)
    with unread_request(smollm_http, ENDLESS | {"stream": stream, "n": 2}):
        await_metric(smollm_http, "requests_running", 2)
        assert smollm_http.post("/generate", json={"inputs": "a", "parameters": {"max_new_tokens": 3}}).is_success
    await_metric(smollm_http, "requests_running", 0)
    await_metric(smollm_http, "pages_free", metrics(smollm_http)["hloserve_pages",])
    assert metrics(smollm_http)["hloserve_requests_total", "cancelled"] == before + 2


def test_a_full_queue_gives_429(smollm, smollm_http, monkeypatch):
    monkeypatch.setattr(smollm.loop, "capacity", 1)
    with unread_request(smollm_http, ENDLESS):
        await_metric(smollm_http, "requests_running", 1)
        reply = smollm_http.post("/generate_stream", json={"inputs": "a"})
    assert (reply.status_code, reply.headers["Retry-After"], reply.json()["error_type"]) == (429, "1", "overloaded")
    await_metric(smollm_http, "requests_running", 0)


def test_requests_that_wait_to_be_tokenised_have_a_limit(smollm, smollm_http, monkeypatch):
    started, may_end, encode = threading.Event(), threading.Event(), smollm.encode

    def slow_encode(prompt):
        started.set()
        may_end.wait(60)
        return encode(prompt)

    monkeypatch.setattr(preparing.TEXTS, "_places", threading.Semaphore(1))
    monkeypatch.setattr(smollm, "encode", slow_encode)
    post = partial(
        smollm_http.post, "/generate", json={"inputs": "different " * 201, "parameters": {"max_new_tokens": 1}}
    )
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(post)
        started.wait(60)
        second = post()
        may_end.set()
    assert [each.status_code for each in (first.result(), second, post())] == [200, 429, 200]


@pytest.mark.parametrize(
    ("content", "status", "named"),
    [
        (b" " * 2_000_001, 413, "2,000,000"),
        (iter([b" " * 10**6] * 3), 413, "2,000,000"),
        (b"[" * 100_000, 422, "64 levels"),
        (b"[" + b"{}," * 20_000 + b"1]", 422, "20,000 objects"),
        (b'{"inputs": ', 422, "not JSON"),
        (b"", 422, "the body"),
        (b"\xff\xff\xff", 400, "body"),
    ],
    ids=["large", "large in chunks", "deep", "wide", "cut off", "empty", "binary"],
)
def test_bodies_past_the_limits(tiny_http, content, status, named):
    reply = tiny_http.post("/generate", content=content)
    assert (reply.status_code, named in reply.json()["error"]) == (status, True)


def test_brackets_in_text_are_not_nesting_and_a_bom_is_fine(tiny_http):
    body = json.dumps({"inputs": '\\"' + "[" * 100, "parameters": {"max_new_tokens": 1}}).encode("utf-8-sig")
    assert tiny_http.post(
        "/generate", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"}
    ).is_success


def test_a_wrong_method_is_told_all_the_right_ones(tiny_http):
    assert [tiny_http.put(path).headers["Allow"] for path in ("/", "/v1/responses/1")] == ["GET, POST", "DELETE, GET"]


def test_an_api_key(tiny_engine, serving):
    with serving(tiny_engine, "s3cret") as http:
        assert [http.get(path).status_code for path in ("/health", "/", "/info", "/metrics")] == [200, 200, 401, 401]
        for key, status in (("wrong", 401), ("s3cret", 200)):
            assert (
                http.post("/", json={"inputs": "a"}, headers={"Authorization": f"Bearer {key}"}).status_code == status
            )


def test_health_is_503_while_loading_and_once_the_engine_has_died(tiny, serving, monkeypatch):
    with serving(None) as http:
        assert (http.get("/health").status_code, http.post("/generate", json={"inputs": "a"}).status_code) == (503, 503)
    monkeypatch.setattr(logging.getLogger("hloserve"), "disabled", True)
    with Engine(tiny.folder) as engine, serving(engine) as http:
        assert http.get("/health").status_code == 200
        monkeypatch.setattr(engine.loop.scheduler, "schedule", lambda: 1 / 0)
        assert json.loads(http.post("/generate_stream", json={"inputs": "a"}).text[5:])["error_type"] == "generation"
        assert http.get("/health").status_code == 503


def test_metrics_count_tokens_and_prefix_hits(tiny_http):
    before = metrics(tiny_http)
    for _ in range(2):
        tiny_http.post("/v1/completions", json={"prompt": [299] * 50, "max_tokens": 4, "ignore_eos": True})
        await_metric(tiny_http, "requests_running", 0)
    names = (
        "prompt_tokens_total",
        "generated_tokens_total",
        "prefix_hit_tokens_total",
        "time_to_first_token_seconds_count",
    )
    assert [metrics(tiny_http)[f"hloserve_{name}",] - before[f"hloserve_{name}",] for name in names] == [100, 8, 48, 2]


def test_no_request_from_the_openapi_document_gets_a_5xx(tiny_http):
    schema = schemathesis.openapi.from_url(f"{tiny_http.base_url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations() if result.ok().method == "post"]
    # This server has only a decoder. `make test-schemathesis` tries the other routes too.
    operations = [each for each in operations if not re.search("embed|rerank|predict|infer", each.path)]
    assert len(operations) == 12
    for operation in operations:
        for mode in schemathesis.GenerationMode:

            @settings(
                derandomize=True, max_examples=15, database=None, deadline=None, suppress_health_check=list(HealthCheck)
            )
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                assert case.call(timeout=120).status_code < 500

            check()
