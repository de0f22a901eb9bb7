"""Many clients of every protocol at one server, with bad ones among them. Exits with 1 on any fault."""

import http.client
import random
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mixed_server import mixed_server
from benchmarks.servers import Server
from benchmarks.soak_clients import Clients, Fault

INFER_TIMEOUT = 5
BATCH, CONTEXT = 32, 1024
OPTIONS = "--max-batch", BATCH, "--max-context", CONTEXT, "--infer-timeout", INFER_TIMEOUT, "--drain-timeout", 0
MOST_GROWTH = 0.05
SILENCE_SECONDS = 60  # Within which the server must close a connection that sends nothing.


def outcome_of(request: Callable[[], str]) -> str:
    try:
        return request()
    except (Fault, OSError, http.client.HTTPException) as error:
        return f"FAULT: {error!r}"


def get(server: Server, path: str) -> tuple[int, str]:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{server.port}{path}") as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def fill_kv_cache(server: Server) -> None:
    """The cache takes its memory as it is first written, which would look like a leak."""
    rng = random.Random(0)
    server.time_batch([rng.choices(range(256), k=CONTEXT - 1) for _ in range(BATCH)], 1)


def watch_health(server: Server, is_over: threading.Event) -> float:
    """The longest time that a health check took."""
    longest = 0.0
    while not is_over.wait(0.2):
        start, (status, text) = time.perf_counter(), get(server, "/health")
        longest = max(longest, time.perf_counter() - start)
        if status != 200 and "a run of loop" not in text:
            raise Fault(f"/health answered {status}: {text}")
    return longest


def leftovers(server: Server, clients: Clients) -> list[str]:
    """What the server still holds, or has got wrong, once its clients are done."""
    faults, deadline = [], time.monotonic() + SILENCE_SECONDS
    for connection in clients.silent:
        with connection:
            connection.settimeout(max(0.1, deadline - time.monotonic()))
            try:
                connection.recv(1)
            except TimeoutError:
                faults.append("a silent connection is still open")
    samples = [each for family in text_string_to_metric_families(get(server, "/metrics")[1]) for each in family.samples]

    def total(name: str) -> float:
        return sum(each.value for each in samples if each.name == f"hloserve_{name}")

    faults += [f"{name} is not 0" for name in ("requests_running", "requests_waiting", "texts_waiting") if total(name)]
    faults += ["pages are still held"] * (total("pages_free") != total("pages"))
    faults += ["the server has not recovered"] * (get(server, "/health")[0] != 200)
    for labels in (each.labels for each in samples if each.name == "hloserve_http_requests_total"):
        if labels["status"] >= "500" and labels["model"] != "loop" and labels["route"] != "/health":
            faults.append(f"a 5xx was not provoked: {labels}")
    return faults


def drain(server: Server) -> list[str]:
    """Stops the server under a stream that outlasts the drain."""
    body = {"prompt": "a", "max_tokens": 1000, "n": 32, "ignore_eos": True, "stream": True}
    with server.post("/v1/completions", body) as reply:
        server.process.terminate()
        is_told = b"the server is stopping" in reply.read()[-200:]
    return ["a stream was cut without a word"] * (not is_told) + ["the exit status is not 0"] * bool(
        server.process.wait(60)
    )


def main(requests: int = 50_000, concurrency: int = 64) -> None:
    with (
        mixed_server(*OPTIONS) as server,
        ThreadPoolExecutor(concurrency + 1) as pool,
    ):
        fill_kv_cache(server)
        clients, is_over = Clients(server.port, INFER_TIMEOUT), threading.Event()
        kinds, weights = zip(*clients.mixture().items(), strict=True)
        outcomes, memory, start = Counter[str](), [], time.perf_counter()
        health = pool.submit(watch_health, server, is_over)
        try:
            for tenth in range(10):
                chosen = random.Random(tenth).choices(kinds, weights, k=requests // 10 - 1)
                calls = [partial(kind, random.Random(f"{tenth} {index}")) for index, kind in enumerate(chosen)]
                outcomes.update(pool.map(outcome_of, [clients.outrun_the_timeout, *calls]))
                memory.append(psutil.Process(server.process.pid).memory_info().rss)
                seconds = time.perf_counter() - start
                print(f"{outcomes.total():,} requests, {seconds:.0f} s, {memory[-1] / 1e6:.0f} MB resident", flush=True)
        finally:
            is_over.set()
        print(f"The slowest health check took {health.result():.2f} s")
        outcomes.update(f"FAULT: {each}" for each in leftovers(server, clients) + drain(server))
    print(*(f"{count:>7,} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print(f"Memory grew by at most {(growth := max(memory) / memory[0] - 1):.1%} after the first tenth")
    sys.exit(growth > MOST_GROWTH or any(outcome.startswith("FAULT") for outcome in outcomes))


if __name__ == "__main__":
    typer.run(main)
