"""Starts hloserve and llama-server on loopback, and sends both the same requests."""

import contextlib
import http.client
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
# llama-server has generated every token when it fails to write a text that is not UTF-8. So that reply counts.
_UNWRITABLE_TEXT = re.compile("json.exception.type_error.316|Failed to parse input at pos")


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen
    seconds_to_ready: float

    @contextlib.contextmanager
    def post(self, path: str, body: dict[str, Any] | bytes) -> Iterator[http.client.HTTPResponse]:
        content = body if isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800)) as connection:
            connection.request("POST", path, content, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{self.process.args!r} answered {reply.status}: {reply.read()!r}")
            yield reply

    def complete(self, prompt: Sequence[int] | str, tokens: int, **settings: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": tokens, "seed": len(prompt), **SAMPLING, **settings}
        with self.post("/v1/completions", body) as reply:
            result = json.load(reply)
        if result["usage"]["completion_tokens"] != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, and got {result['usage']}")
        return result

    def time_batch(self, prompts: Sequence[Sequence[int]], tokens: int) -> float:
        """Seconds until every one of the concurrent clients has its answer."""

        def complete(prompt: Sequence[int]) -> None:
            try:
                self.complete(prompt, tokens)
            except RuntimeError as error:
                if not _UNWRITABLE_TEXT.search(str(error)):
                    raise

        with ThreadPoolExecutor(len(prompts)) as pool:
            start = time.perf_counter()
            list(pool.map(complete, prompts))
            return time.perf_counter() - start

    def token_times(self, prompt: Sequence[int], tokens: int) -> Iterator[float]:
        """When each event of a streamed answer arrives."""
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "stream": True, **SAMPLING}
        with self.post("/v1/completions", body) as reply:
            yield from (time.perf_counter() for line in reply if line.startswith(b"data: {"))

    def peak_bytes(self) -> int:
        return peak_bytes(self.process)


def peak_bytes(process: subprocess.Popen) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def random_prompts(rng: random.Random, clients: int, length: int) -> list[list[int]]:
    return [[rng.randrange(300, 30000) for _ in range(length)] for _ in range(clients)]


def hloserve(*arguments: object) -> contextlib.AbstractContextManager[Server]:
    return _running([sys.executable, "-m", "server", *arguments])


def echo() -> contextlib.AbstractContextManager[Server]:
    return _running([sys.executable, "-m", "benchmarks.echo"])


def llama_server(
    folder: Path, model: Path, threads: int, clients: int, context: int, *flags: object
) -> contextlib.AbstractContextManager[Server]:
    # Its cache of prompts would only copy memory here, and min-p is a sampler that the requests do not ask for.
    sizes = ["--threads", threads, "--parallel", clients, "--ctx-size", clients * context]
    return _running([folder / "llama-server", "--model", model, *sizes, "--cache-ram", 0, "--min-p", 0, *flags])


@contextlib.contextmanager
def _running(command: list[object]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log
        )
        try:
            while not _is_healthy(port):
                if process.poll() is not None or time.perf_counter() > start + 900:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.03)
            yield Server(port, process, time.perf_counter() - start)
        except ConnectionError as error:  # Several servers run at once, so say how each of them is.
            log.seek(0)
            error.add_note(f"{command[0]} has the exit status {process.poll()}, and wrote:\n{log.read()[-500:]}")
            raise
        finally:
            process.kill()
            process.wait()


def _is_healthy(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client,
    ):
        client.request("GET", "/health")
        return client.getresponse().status == 200
    return False
