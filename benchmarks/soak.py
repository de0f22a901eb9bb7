"""Many clients of every protocol at two servers, with bad ones among them. Exits with 1 on any fault."""

import http.client
import json
import os
import random
import socket
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.mixed_server import mixed_server
from benchmarks.servers import Server, hloserve
from benchmarks.soak_clients import Clients, Fault
from benchmarks.soak_derived import DerivedClients, damage, write_modules
from hlo.compile.cache import own_files

INFER_TIMEOUT = 5
BATCH, CONTEXT = 32, 1024
OPTIONS = "--max-batch", BATCH, "--max-context", CONTEXT, "--drain-timeout", 0
MOST_GROWTH = 0.05
REST_SECONDS = 2  # By when a server has given back what its last requests took.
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


def resident(servers: Sequence[Server]) -> list[int]:
    return [psutil.Process(server.process.pid).memory_info().rss for server in servers]


def megabytes(sizes: list[int]) -> str:
    return " and ".join(f"{each / 1e6:.0f}" for each in sizes) + " MB"


def growths(readings: list[list[int]]) -> list[float]:
    """For each server, how far its highest reading is above its first."""
    return [max(sizes) / sizes[0] - 1 for sizes in zip(*readings, strict=True)]


def left_open(silent: list[socket.socket]) -> list[str]:
    faults, deadline = [], time.monotonic() + SILENCE_SECONDS
    for connection in silent:
        with connection:
            connection.settimeout(max(0.1, deadline - time.monotonic()))
            try:
                connection.recv(1)
            except TimeoutError:
                faults.append("a silent connection is still open")
    return faults


def leftovers(server: Server) -> list[str]:
    """What the server still holds, or has got wrong, once its clients are done."""
    samples = [each for family in text_string_to_metric_families(get(server, "/metrics")[1]) for each in family.samples]

    def total(name: str) -> float:
        return sum(each.value for each in samples if each.name == f"hloserve_{name}")

    faults = [f"{name} is not 0" for name in ("requests_running", "requests_waiting", "texts_waiting") if total(name)]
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


def restart(arguments: list[object], cache: Path, earlier: DerivedClients) -> list[str]:
    """Starts the second server again, with every file of the disk cache damaged."""
    rng = random.Random(0)
    for file in sorted(own_files(cache)):
        damage(file, rng)
    with hloserve(*arguments) as server:
        is_same = DerivedClients(server.port, cache).answers == earlier.answers
    return ["a start from a damaged cache gave other answers"] * (not is_same)


def soak(folder: Path, requests: int, concurrency: int) -> bool:
    """Whether the servers held."""
    os.environ["HLOSERVE_CACHE"], cache = str(folder), folder / "tuned"
    arguments = [*write_modules(folder, CONTEXT), *OPTIONS]
    with (
        mixed_server(*OPTIONS, "--infer-timeout", INFER_TIMEOUT) as mixed,
        hloserve(*arguments) as derived,
        ThreadPoolExecutor(concurrency + 2) as pool,
    ):
        if json.loads(get(derived, "/info")[1])["kernels"] == "the module itself":
            raise Fault("the second server has no derived step")
        servers, is_over = (mixed, derived), threading.Event()
        for server in servers:
            fill_kv_cache(server)
        clients, derived_clients = Clients(mixed.port, INFER_TIMEOUT), DerivedClients(derived.port, cache)
        kinds, weights = zip(*(clients.mixture() | derived_clients.mixture()).items(), strict=True)
        outcomes, memory, rested, start = Counter[str](), [], [], time.perf_counter()
        health = [pool.submit(watch_health, server, is_over) for server in servers]
        try:
            for tenth in range(10):
                chosen = random.Random(tenth).choices(kinds, weights, k=requests // 10 - 1)
                calls = [partial(kind, random.Random(f"{tenth} {index}")) for index, kind in enumerate(chosen)]
                outcomes.update(pool.map(outcome_of, [clients.outrun_the_timeout, *calls]))
                memory.append(resident(servers))
                time.sleep(REST_SECONDS)
                rested.append(resident(servers))
                sizes = f"{megabytes(memory[-1])} resident, and {megabytes(rested[-1])} at rest"
                print(f"{outcomes.total():,} requests, {time.perf_counter() - start:.0f} s, {sizes}", flush=True)
        finally:
            is_over.set()
        print(f"The slowest health check took {max(each.result() for each in health):.2f} s")
        faults = left_open(clients.silent)
        for server in servers:
            faults += leftovers(server) + drain(server)
    outcomes.update(f"FAULT: {each}" for each in faults + restart(arguments, cache, derived_clients))
    print(*(f"{count:>7,} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    for name, readings in {"Memory": memory, "Memory at rest": rested}.items():
        print(
            f"{name} grew by at most {' and '.join(f'{each:.1%}' for each in growths(readings))} after the first tenth"
        )
    # What a request has only just freed is no growth, and would let a high first reading hide some.
    return max(growths(rested)) <= MOST_GROWTH and not any(outcome.startswith("FAULT") for outcome in outcomes)


def main(requests: int = 60_000, concurrency: int = 64) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not soak(Path(folder), requests, concurrency))


if __name__ == "__main__":
    typer.run(main)
