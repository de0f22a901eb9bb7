"""The soak's clients, good and bad. Each makes one request, and returns how it ended or raises `Fault`."""

import contextlib
import gzip
import http.client
import json
import random
import socket
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from benchmarks.mixed_server import ADAPTERS, WIDTH
from server.api.uploads import JSON_LENGTH

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "Привет", "日本語", "😀"]
QUESTIONS = 400  # Each is asked of the quiet server first, and must get the same answer under load.
_VOLATILE = {"id", "created", "created_at", "completed_at", "item_id", "usage", "signature", "call_id"}
_MALFORMED = [b'{"inputs": ', b"[" * 500, b"\xff\xfe", b'{"input": [99999999], "inputs": [99999999], "top_n": 0}', b""]
_PATHS = ["/generate", "/", "/embed", "/v1/chat/completions", "/v1/embeddings", "/v2/rerank", "/v2/models/dense/infer"]


class Fault(Exception):  # noqa: N818
    """The server did something that it must not."""


class Question(NamedTuple):
    path: str
    body: dict[str, Any]


def text(rng: random.Random, words: int = 12) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, words)))


def tensor(values: list, datatype: str = "FP32") -> dict[str, Any]:
    return {"inputs": [{"name": "input_0", "datatype": datatype, "shape": np.shape(values), "data": values}]}


def question(rng: random.Random) -> Question:
    """A request of any protocol, whose answer depends on nothing else."""
    model, prompt, streams = rng.choice(["chat", *ADAPTERS]), text(rng), rng.random() < 0.5
    messages = [{"role": "user", "content": prompt}]
    common = {"model": model, "seed": rng.randrange(10**6), "stream": streams}
    schema = {"type": "object", "properties": {rng.choice(WORDS): {"maximum": rng.randrange(10**6), "type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}]
    parameters = {"max_new_tokens": 6, "details": True, "adapter_id": rng.choice([None, *ADAPTERS])}
    pattern = {"type": "regex", "value": f"yes|no|{rng.randrange(10**6)}"}
    texts = [text(rng, 40) for _ in range(rng.choice([1, 1, 4, 30]))]
    choices = [
        ("/generate_stream" if streams else "/generate", {"inputs": prompt, "parameters": parameters}),
        ("/", {"inputs": prompt, "parameters": parameters | {"grammar": pattern}}),
        ("/tokenize", {"inputs": prompt}),
        ("/v1/completions", common | {"prompt": prompt, "max_tokens": 6, "n": 2, "logprobs": 2}),
        ("/v1/chat/completions", common | {"messages": messages, "max_tokens": 6}),
        (
            "/v1/chat/completions",
            common | {"messages": messages, "max_tokens": 6, "tools": tools, "tool_choice": "required"},
        ),
        ("/v1/responses", common | {"input": prompt, "max_output_tokens": 16}),
        ("/v1/messages", common | {"messages": messages, "max_tokens": 6}),
        ("/v1/embeddings", {"input": texts, "truncate": True, "encoding_format": rng.choice(["float", "base64"])}),
        ("/embed", {"inputs": texts, "truncate": True, "dimensions": 16}),
        (rng.choice(["/v1/rerank", "/v2/rerank"]), {"query": prompt, "documents": texts, "truncate": True, "top_n": 3}),
        ("/v2/models/double/infer", tensor([rng.random() for _ in range(2 ** rng.randrange(8))])),
    ]
    return Question(*rng.choice(choices))


def _lasting(value: Any) -> Any:
    """A reply without what differs from one time to the next. A token's id is a number, and stays."""
    if isinstance(value, dict):
        return {
            key: _lasting(each)
            for key, each in value.items()
            if key not in _VOLATILE or (key, type(each)) == ("id", int)
        }
    return list(map(_lasting, value)) if isinstance(value, list) else value


class Caller:
    """The ways to make a request of one server."""

    def __init__(self, port: int) -> None:
        self._port = port

    def post(
        self, path: str, data: bytes, headers: dict[str, str] | None = None
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=300)) as connection:
            connection.request("POST", path, data, headers or {})
            reply = connection.getresponse()
            return reply, reply.read()

    def expect(self, statuses: tuple[int, ...], path: str, body: Any, headers: dict[str, str] | None = None) -> bytes:
        reply, content = self.post(path, body if isinstance(body, bytes) else json.dumps(body).encode(), headers)
        if reply.status not in statuses:
            raise Fault(f"{path} answered {reply.status}: {content[:200]!r}")
        return content

    def ask(self, asked: Question) -> Any:
        content = self.expect((200,), *asked)
        if not content.startswith((b"data:", b"event:")):
            return _lasting(json.loads(content))
        lines = [line[5:] for line in content.split(b"\n") if line.startswith(b"data: {")]
        if any("error" in event or event.get("type") == "response.failed" for event in map(json.loads, lines)):
            raise Fault(f"a stream of {asked.path} ended with an error")
        return sorted(json.dumps(_lasting(json.loads(line))) for line in lines)  # Choices may interleave.

    def send(self, path: str, body: Any, sent: int | None = None) -> socket.socket:
        """The first `sent` bytes of a request, whose reply is not read."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self._port), 300)
        connection.sendall(
            (b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(data), data))[:sent]
        )
        return connection

    def leave(self, rng: random.Random, path: str, body: Any) -> str:
        with self.send(path, body):
            time.sleep(rng.random() / 10)
        return "left"


class Clients(Caller):
    def __init__(self, port: int, infer_timeout: float) -> None:
        super().__init__(port)
        self.silent = list[socket.socket]()
        self._questions = [question(random.Random(f"question {index}")) for index in range(QUESTIONS)]
        self._answers = list(map(self.ask, self._questions))
        self._rows = np.random.default_rng(0).standard_normal((16, 1, WIDTH), np.float32)
        self._products = [self._infer_binary(row) for row in self._rows]
        start = time.perf_counter()
        self.ask(Question("/v2/models/loop/infer", tensor([10**7], "INT32")))
        self._overdue_steps = min(2**31 - 1, int(10**7 * 2 * infer_timeout / (time.perf_counter() - start)))

    def mixture(self) -> dict[Callable[[random.Random], str], int]:
        """How many of every thousand requests each client makes."""
        return {
            self.repeat: 560,
            self.ask_anew: 200,
            self.infer_in_a_batch: 80,
            self.send_malformed: 60,
            self.name_the_wrong_model: 10,
            self.leave_early: 70,
            self.leave_a_large_schema: 8,
            self.send_a_gzip_bomb: 4,
            self.fall_silent: 4,
            self.stop_reading: 3,
            self.send_a_large_tensor: 1,
        }

    def repeat(self, rng: random.Random) -> str:
        index = rng.randrange(QUESTIONS)
        if self.ask(self._questions[index]) != self._answers[index]:
            raise Fault(f"{self._questions[index].path} gave another answer than when it was quiet")
        return "answered as when quiet"

    def ask_anew(self, rng: random.Random) -> str:
        """New prompts and grammars, which turn over every cache."""
        self.ask(question(rng))
        return "answered"

    def infer_in_a_batch(self, rng: random.Random) -> str:
        index = rng.randrange(len(self._rows))
        if not np.allclose(self._infer_binary(self._rows[index]), self._products[index], atol=1e-5):
            raise Fault("a module gave another answer than when it was quiet")
        return "answered as when quiet"

    def send_malformed(self, rng: random.Random) -> str:
        self.expect((400, 422), rng.choice(_PATHS), rng.choice(_MALFORMED))
        return "refused"

    def name_the_wrong_model(self, rng: random.Random) -> str:
        self.expect((400,), rng.choice(["/v1/embeddings", "/v1/responses"]), {"model": "reranker", "input": "a"})
        return "refused"

    def send_a_gzip_bomb(self, rng: random.Random) -> str:
        with contextlib.suppress(ConnectionError):  # The server need not read the rest.
            self.expect((413,), rng.choice(_PATHS), _bomb(), {"Content-Encoding": "gzip"})
        return "refused"

    def send_a_large_tensor(self, rng: random.Random) -> str:
        if not self.expect((200,), "/v2/models/double/infer", _large_tensor()).endswith(b",0.25]}]}"):
            raise Fault("a large tensor came back wrong")
        return "answered"

    def leave_early(self, rng: random.Random) -> str:
        long_requests = [
            (
                "/v1/completions",
                {"prompt": text(rng), "max_tokens": 400, "ignore_eos": True, "stream": rng.random() < 0.5},
            ),
            ("/v1/embeddings", {"input": [text(rng, 8)] * 500}),
        ]
        return self.leave(rng, *rng.choice(long_requests))

    def leave_a_large_schema(self, rng: random.Random) -> str:
        properties = {f"{index} {rng.random()}": {"type": "string", "maxLength": 50} for index in range(200)}
        format = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "properties": properties}}}
        return self.leave(rng, "/v1/completions", {"prompt": "a", "response_format": format})

    def fall_silent(self, rng: random.Random) -> str:
        """The soak checks that the server closes these."""
        self.silent.append(self.send(rng.choice(_PATHS), {"inputs": "a"}, sent=rng.choice([0, 10, -3])))
        return "fell silent"

    def stop_reading(self, rng: random.Random) -> str:
        body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 20}
        with self.send("/v1/completions", body):
            time.sleep(2)
        return "left"

    def outrun_the_timeout(self) -> str:
        self.expect((503, 504), "/v2/models/loop/infer", tensor([self._overdue_steps], "INT32"))
        return "timed out"

    def _infer_binary(self, row: np.ndarray) -> np.ndarray:
        entry = {
            "name": "input_0",
            "datatype": "FP32",
            "shape": row.shape,
            "parameters": {"binary_data_size": row.nbytes},
        }
        head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
        content = self.expect((200,), "/v2/models/dense/infer", head + row.tobytes(), {JSON_LENGTH: str(len(head))})
        return np.frombuffer(content[-row.nbytes :], np.float32)


@cache
def _bomb() -> bytes:
    return gzip.compress(bytes(200_000_000))


@cache
def _large_tensor() -> bytes:
    return json.dumps(tensor([0.125] * 1_000_000)).encode()
