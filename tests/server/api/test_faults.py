"""One client cannot stop the others: large bodies, abandoned work, endless modules, silent connections, the drain."""

import contextlib
import gc
import gzip
import json
import socket
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import anthropic
import jax
import numpy as np
import openai
import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hloserve.model.errors import InputError
from hloserve.model.sampling import Sampler
from server import Engine
from server.api import connections, preparing, tensor_json, uploads
from server.api.service import Service
from server.engine.runners.peers import find_peers
from server.engine.sampling.grammar import GrammarCompiler
from server.launch.http import finish_requests
from server.launch.load import load
from server.launch.settings import Settings
from tests.commands import server_process

HI = [{"role": "user", "content": "Hi"}]
INFER = "/v2/models/double/infer"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(http, data=b""):
    connection = socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60)
    connection.sendall(data)
    return connection


def request_bytes(path, body, length=None):
    data = json.dumps(body).encode()
    return b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), length or len(data), data)


def tensor(values):
    return {"inputs": [{"name": "input_0", "datatype": "FP32", "shape": [len(values)], "data": values}]}


def save(path, function, argument):
    path.write_bytes(jax.export.export(jax.jit(function))(argument).serialize())
    return path


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    vector = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    return save(tmp_path_factory.mktemp("double") / "double.bin", lambda x: 2 * x, vector)


@pytest.fixture(scope="module")
def service(double):
    service, settings = Service(), Settings(sources=(str(double),))
    load(service, settings, find_peers(settings.options))
    yield service
    service.close()


@pytest.fixture(scope="module")
def http(service, serving):
    with serving(service) as http:
        yield http


def test_a_large_json_tensor_is_converted_in_slices_off_the_event_loop(http, monkeypatch):
    calls = []

    def noting(convert):
        return lambda data: calls.append((threading.current_thread().name, len(data))) or convert(data)

    for name in ("from_json", "to_json"):
        monkeypatch.setattr(pydantic_core, name, noting(getattr(pydantic_core, name)))
    values = np.random.default_rng(0).standard_normal(300_000).astype(np.float32)
    values[:2] = np.nan, -np.inf
    reply = http.post(INFER, content=json.dumps(tensor(values.tolist())))
    np.testing.assert_array_equal(json.loads(reply.text)["outputs"][0]["data"], 2 * values)
    assert len(calls) > 100
    assert all(thread.startswith("hloserve-preparing") and size < 100_000 for thread, size in calls)

    reply = http.post(INFER, json=tensor(["a"] * 1_000_000))
    assert (reply.status_code, "2,000,000 bytes" in reply.text) == (400, True)


def test_a_large_binary_reply_arrives_whole(http):
    values = np.arange(3_000_000, dtype=np.float32)
    entry = {
        "name": "input_0",
        "datatype": "FP32",
        "shape": [len(values)],
        "parameters": {"binary_data_size": values.nbytes},
    }
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    reply = http.post(INFER, content=head + values.tobytes(), headers={uploads.JSON_LENGTH: str(len(head))})
    assert reply.content[int(reply.headers[uploads.JSON_LENGTH]) :] == (2 * values).tobytes()


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(arrays.arrays(np.int8, arrays.array_shapes(max_dims=3, max_side=4)), st.sampled_from([None, 1]), st.data())
def test_slices_agree_with_the_standard_parser_also_on_damaged_arrays(array, indent, data):
    text = json.dumps(array.tolist(), indent=indent)
    place = data.draw(st.integers(1, len(text) - 1))
    damaged = (
        text[:place]
        + data.draw(st.sampled_from(["", ",", "[", "]", "7,"]))
        + text[place + data.draw(st.integers(0, 1)) :]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_json, "_SLICE_BYTES", data.draw(st.integers(1, 20)))
        for each in (text, damaged):
            expected = actual = None
            with contextlib.suppress(ValueError):
                expected = np.array(json.loads(each), int).ravel().tolist() or None
            with contextlib.suppress(ValueError):
                actual = list(chain(*tensor_json.LongArray(bytearray(each.encode()), 0, len(each)).slices()))
            assert actual == expected


@pytest.mark.parametrize(("path", "limit"), [("/generate", 2_000_000), (INFER, 64 << 20)])
def test_the_limit_is_on_the_expanded_body_and_stops_the_expansion(http, path, limit):
    bomb = gzip.compress(bytes(3 * limit), 1)
    tracemalloc.start()
    try:
        reply = http.post(path, content=bomb, headers={"Content-Encoding": "gzip"})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reply.status_code, f"{limit:,}" in reply.text) == (413, True)
    assert peak < 1.2 * limit + 4_000_000


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_refused_body_is_freed_without_the_garbage_collector(http, no_collections):
    bomb = gzip.compress(bytes(70 << 20), 1)
    tracemalloc.start()
    try:
        assert http.post(INFER, content=bomb, headers={"Content-Encoding": "gzip"}).status_code == 413
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 10_000_000)
    finally:
        tracemalloc.stop()


def test_so_is_a_generation_with_its_grammar(scripted, no_collections, monkeypatch):
    made, submit = weakref.WeakSet(), scripted.engine.loop.submit
    monkeypatch.setattr(
        scripted.engine.loop, "submit", lambda generations: made.update(generations) or submit(generations)
    )
    for _ in range(5):
        assert scripted.http.post("/v1/chat/completions", json=with_pattern("a")).status_code == 200
    eventually(lambda: len(made) <= 1)  # The connection holds its last request.


def test_compressed_bodies_must_be_whole(http):
    body = gzip.compress(json.dumps(tensor([1.0])).encode())
    cases = [(body, "gzip"), (body[:-9], "gzip"), (b"plain", "gzip"), (body, "br")]
    replies = [http.post(INFER, content=content, headers={"Content-Encoding": name}) for content, name in cases]
    assert [reply.status_code for reply in replies] == [200, 400, 400, 415]


def test_the_bodies_in_flight_have_a_limit_together(http, monkeypatch):
    is_held, parts = threading.Event(), uploads._parts

    async def noting_parts(*arguments):
        async for part in parts(*arguments):
            yield part
            if part:
                is_held.set()

    monkeypatch.setattr(uploads, "_parts", noting_parts)
    monkeypatch.setattr(uploads, "MAX_HELD_TENSOR_BYTES", 8000)
    body = tensor([1.0] * 1000)
    with connect(http, request_bytes(INFER, body, length=7000)):
        assert is_held.wait(60)  # Whichever body comes second is refused, so this one must be known to be first.
        assert http.post(INFER, json=body).status_code == 429
    eventually(lambda: http.post(INFER, json=body).status_code == 200)


@pytest.fixture
def slow_grammars(monkeypatch):
    """Compiling waits until the test ends or sets the event. Gives that, and the grammars that were begun."""
    begun, may_end, from_lark = [], threading.Event(), GrammarCompiler.from_lark
    monkeypatch.setattr(
        GrammarCompiler,
        "from_lark",
        lambda self, text: begun.append(text) or (may_end.wait(60) and from_lark(self, text)),
    )
    yield may_end, begun
    may_end.set()


def with_pattern(pattern):
    return {"messages": HI, "max_tokens": 3, "response_format": {"type": "regex", "regex": pattern}}


def test_grammars_delay_no_plain_request_and_are_dropped_with_their_clients(scripted, slow_grammars):
    (may_end, begun), path = slow_grammars, "/v1/chat/completions"
    with contextlib.ExitStack() as clients:
        for number in range(8):
            clients.enter_context(connect(scripted.http, request_bytes(path, with_pattern(str(number)))))
        eventually(lambda: (scripted.service.requests_in_flight, len(begun)) == (8, 2))
        assert scripted.http.post(path, json={"messages": HI, "max_tokens": 1}).status_code == 200
    eventually(lambda: scripted.service.requests_in_flight == 0)
    may_end.set()
    assert scripted.http.post(path, json=with_pattern("a")).status_code == 200
    assert (len(begun), len(scripted.prompts)) == (3, 2)


def test_compiling_has_limits_of_time_and_of_size(tiny_http, slow_grammars, monkeypatch):
    monkeypatch.setattr(preparing, "GRAMMAR_SECONDS", 0.1)
    wide = {"type": "json_schema", "json_schema": {"schema": {"properties": {str(key): {} for key in range(1001)}}}}
    for body, named in [(with_pattern("a"), "0.1 s"), ({"messages": HI, "response_format": wide}, "1,000 properties")]:
        reply = tiny_http.post("/v1/chat/completions", json=body)
        assert (reply.status_code, named in reply.text) == (400, True)


def test_grammars_that_take_too_long_give_their_threads_back(tiny_http, monkeypatch):
    def post(body):
        return tiny_http.post("/v1/chat/completions", json=body)

    assert post(with_pattern("a")).status_code == 200
    monkeypatch.setattr(preparing, "GRAMMAR_SECONDS", 0.6)
    schema = {"type": "object", "patternProperties": {f"^a{number}[a-z]*$": {} for number in range(900)}}
    slow = {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    with ThreadPoolExecutor(2) as pool:
        assert [(each.status_code, "0.6 s" in each.text) for each in pool.map(post, [slow] * 2)] == [(400, True)] * 2
    monkeypatch.undo()
    assert post(with_pattern("b")).status_code == 200


def test_a_run_that_ends_after_its_timeout_gives_the_model_back(service, http, monkeypatch):
    model, may_end = service.models["double"], threading.Event()
    monkeypatch.setattr(model, "_run", lambda *arguments, run=model._run: may_end.wait(60) and run(*arguments))
    monkeypatch.setattr(service, "infer_timeout", 1)
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda _: http.post(INFER, json=tensor([1.0])), range(2))
        assert sorted(reply.status_code for reply in replies) == [503, 504]
    may_end.set()
    eventually(lambda: http.get("/health").status_code == 200)
    monkeypatch.undo()
    assert http.post(INFER, json=tensor([1.0])).json()["outputs"][0]["data"] == [2]


def test_a_module_that_never_returns_fails_its_request_and_the_health_checks(double, tmp_path):
    def count_to(end):
        return jax.lax.while_loop(lambda n: n != end[0], lambda n: (n + 1) % 1000, np.float32(0))

    endless = save(tmp_path / "endless.bin", count_to, np.zeros(1, np.float32))
    with server_process(endless, double, "--infer-timeout", 3) as server, server.client() as http:
        statuses = [http.post("/v2/models/endless/infer", json=tensor([end])).status_code for end in (5, -1, 5)]
        assert statuses == [200, 504, 503]
        for path in ("/health", "/v2/health/live", "/v2/health/ready", "/v2/models/endless/ready"):
            reply = http.get(path)
            assert (reply.status_code, "--infer-timeout" in reply.text) == (503, True)
        assert http.post(INFER, json=tensor([1.0])).status_code == 200
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /generate HTTP/1.1\r\nHo",
        request_bytes("/generate", {}, length=100),
        request_bytes("/generate", {}, length=10**9),
        b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /he",
    ],
    ids=["nothing", "half the headers", "half the body", "a refused body", "half a second request"],
)
def test_a_connection_that_falls_silent_is_closed(http, monkeypatch, sent):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)
    with connect(http, sent) as connection:
        connection.settimeout(30)  # Well short of the keep-alive limit.
        while connection.recv(1000):
            pass


def test_a_trickle_of_bytes_does_not_keep_a_connection(http, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.3)

    def trickle(connection):
        for _ in range(1000):
            connection.sendall(b"x")
            time.sleep(0.02)

    with connect(http, b"GET / HTTP/1.1\r\nName: ") as connection, pytest.raises(ConnectionError):
        trickle(connection)


def test_a_slow_answer_and_an_idle_connection_are_not_the_clients_fault(service, http, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.5)
    model = service.models["double"]
    monkeypatch.setattr(model, "_run", lambda *arguments, run=model._run: time.sleep(0.7) or run(*arguments))
    with connect(http, request_bytes(INFER, tensor([1.0]))) as connection:
        received = b""
        while not received.endswith(b"}"):
            received += connection.recv(1000) or pytest.fail("the connection was closed")
        time.sleep(0.7)
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_a_client_that_stops_reading_is_dropped_and_its_pages_are_freed(scripted, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.2)
    # A long name fills the kernel's buffers within a few tokens.
    monkeypatch.setattr(scripted.engine, "name", "n" * 500_000)
    monkeypatch.setattr(Sampler, "choose", lambda *_: time.sleep(0.01) or 50)
    registry, pool = scripted.engine.loop.metrics.registry, scripted.engine.loop.scheduler.pool

    def cancelled():
        return registry.get_sample_value("hloserve_requests_total", {"outcome": "cancelled"}) or 0

    before = cancelled()
    with connect(scripted.http, request_bytes("/v1/completions", {"prompt": "a", "max_tokens": -1, "stream": True})):
        eventually(lambda: cancelled() == before + 1 and pool.free == pool.total)


def test_the_drain_fails_readiness_at_once_and_ends_each_stream_with_its_error(tiny, serving, monkeypatch):
    monkeypatch.setattr(Sampler, "choose", lambda *_: time.sleep(0.02) or 50)
    with Engine(tiny.folder) as engine, serving(service := Service(is_loaded=True, engine=engine)) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)
        messages = anthropic.Anthropic(base_url=str(http.base_url), api_key="unused", max_retries=0).messages
        streams = [
            client.chat.completions.create(model="any", messages=HI, stream=True),
            client.responses.create(model="any", input="Hi", stream=True),
            messages.create(model="any", messages=HI, max_tokens=500, stream=True),
        ]
        with ThreadPoolExecutor(3) as pool:
            body = {"inputs": "a", "parameters": {"max_new_tokens": 500}}
            streamed, whole = (pool.submit(http.post, path, json=body) for path in ("/generate_stream", "/generate"))
            eventually(lambda: len(engine.loop.scheduler.running) == 5)
            pool.submit(finish_requests, service, 1)
            eventually(lambda: service.is_draining)
            statuses = [http.get(path).status_code for path in ("/health", "/v2/health/ready", "/v2/health/live")]
            assert statuses == [503, 503, 200]
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIStatusError), match="the server is stopping"):
                list(stream)
    error = {"error": "the server is stopping", "error_type": "overloaded"}
    assert json.loads(streamed.result().text.rpartition("data: ")[2]) == error
    assert (whole.result().status_code, whole.result().json()) == (503, error)


@pytest.mark.parametrize("wrong", [{"infer_timeout": 0}, {"infer_timeout": float("nan")}, {"drain_timeout": -1}])
def test_timeouts_must_make_sense(wrong):
    with pytest.raises(InputError, match=next(iter(wrong)).replace("_", "-")):
        Settings(sources=(), **wrong)


@pytest.mark.slow
def test_replicas_end_their_streams_with_an_error_too():
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with (
        server_process("--replicas", 1, "--max-context", 2048, "--drain-timeout", 1) as server,
        server.client() as http,
    ):
        with http.stream("POST", "/v1/completions", json=body) as reply:
            server.process.terminate()
            events = [line for line in reply.iter_lines() if line]
        assert json.loads(events[-1].removeprefix("data: "))["error"]["message"] == "the server is stopping"
        assert server.process.wait(60) == 0
