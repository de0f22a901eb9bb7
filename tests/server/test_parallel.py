"""One model over several devices and processes, and several replicas of one."""

import contextlib
import json
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gguf
import httpx
import numpy as np
import psutil
import pytest

from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.spec import WeightSpec
from hloserve.model.weights.formats import FORMATS, Tensor
from hloserve.model.weights.shards import shard_format, shard_tensor
from server import Engine
from server.engine.runners.peers import SILENCE_SECONDS
from tests import models
from tests.commands import server_process
from tests.server.engine import test_accelerated
from tests.server.engine.test_engine import PROMPT, assert_follows_transformers

BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "details": True}}


def ids(reply):
    return [token["id"] for token in reply.raise_for_status().json()["details"]["tokens"]]


def test_the_real_model_on_three_devices_gives_the_tokens_of_one(smollm):
    with Engine(models.SMOLLM, tensor_parallel=3, max_context=256) as engine:
        assert engine.facts.device == "3 x cpu"
        for prompt in ("The capital of France is", "def fibonacci(n):"):
            assert (
                engine.generate(prompt, max_new_tokens=24).token_ids
                == smollm.generate(prompt, max_new_tokens=24).token_ids
            )
        shards = engine.loop._runner.parameters.weights["final_norm"].addressable_shards
        assert len({shard.device for shard in shards}) == 3


@pytest.mark.slow
def test_sizes_that_do_not_divide_on_the_accelerated_path(tmp_path):
    saved = models.save_tiny(tmp_path, "qwen2", intermediate_size=97, vocab_size=301)
    with test_accelerated.start(
        saved.folder, XlaKernels(is_accelerated=True), dtype="float32", tensor_parallel=2, max_batch=1
    ) as engine:
        assert engine.loop._runner.chooses_tokens
        assert_follows_transformers(engine, saved, 1e-4)


@pytest.mark.parametrize(("columns", "format"), [(64, "q4_0"), (48, "q8_0")])
def test_a_quantised_matrix_is_cut_between_its_blocks_or_quantised_again(columns, format):
    type = FORMATS["q4_0"].ggml_type
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((4, 96), np.float32), type)
    shard = WeightSpec((4, columns), sharded_axis=1)
    parts = [shard_tensor(Tensor(FORMATS["q4_0"], blocks), shard, index) for index in range(2)]
    expected = np.pad(gguf.dequantize(blocks, type), ((0, 0), (0, 2 * columns - 96)))
    np.testing.assert_array_equal(np.hstack([part.floats() for part in parts]), expected)
    assert shard_format(FORMATS["q4_0"], shard).name == format


def unused_port():
    """Below those that the system hands out, so that nothing takes it while the processes start."""
    for port in random.sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


@contextlib.contextmanager
def two_processes(source):
    address = f"127.0.0.1:{unused_port()}"
    shared = [source, "--tensor-parallel", 2, "--coordinator", address, "--processes", 2, "--threads", 1]
    with server_process(*shared) as first, server_process(*shared, "--process-id", 1) as second, first.client() as http:
        try:
            yield first.process, second.process, http
        finally:
            second.process.kill()
            first.process.kill()


def test_two_processes_give_the_tokens_of_one_and_stop_together(tiny):
    with two_processes(tiny.folder) as (first, second, http):
        with ThreadPoolExecutor(3) as pool:
            assert (
                list(pool.map(lambda _: ids(http.post("/generate", json=BODY)), range(3)))
                == [tiny.greedy(PROMPT, 12)] * 3
            )
        second.terminate()
        assert (first.wait(60), second.wait(60)) == (0, 0)


@pytest.mark.slow
def test_a_signal_to_every_process_still_lets_requests_finish(tiny):
    body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with two_processes(tiny.folder) as (first, second, http):
        with http.stream("POST", "/v1/completions", json=body) as reply:
            first.terminate()
            time.sleep(0.05)  # Signals that arrive together count as one.
            second.terminate()
            events = [line for line in reply.iter_lines() if line]
        assert (len(events), events[-1], first.wait(60), second.wait(60)) == (201, "data: [DONE]", 0, 0)


@pytest.mark.parametrize("loss", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_lost_peer_fails_health_and_the_request_in_flight(tiny, loss):
    with two_processes(tiny.folder) as (first, second, http):
        second.send_signal(loss)
        assert http.post("/generate", json=BODY, timeout=4 * SILENCE_SECONDS).status_code in (500, 503)
        time.sleep(0.5)
        assert http.get("/health").status_code == 503
        assert loss == signal.SIGSTOP or first.wait(60) == 1


@pytest.mark.slow
def test_service_goes_on_when_a_replica_is_killed_under_load(tiny):
    expected, outcomes, is_over = tiny.greedy(PROMPT, 12), [], threading.Event()

    def client(http):
        while not is_over.wait(0.05):
            try:
                with http.stream("POST", "/generate_stream", json=BODY) as reply:
                    events = [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:")]
                outcomes.append([event["token"]["id"] for event in events] == expected)
            except httpx.HTTPError:
                outcomes.append(False)

    def await_outcomes(count):
        deadline = time.monotonic() + 120
        while len(outcomes) < count:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with server_process(tiny.folder, "--replicas", 2) as server, server.client() as http, ThreadPoolExecutor(3) as pool:
        try:
            clients = [pool.submit(client, http) for _ in range(3)]
            await_outcomes(12)
            assert all(outcomes)
            ours = psutil.Process(server.process.pid).children(True)
            replicas = [
                each
                for each in psutil.process_iter(["cmdline"])
                if each in ours and "ServeReplica" in " ".join(each.info["cmdline"] or ())
            ]
            assert len(replicas) == 2
            replicas[0].kill()
            await_outcomes(len(outcomes) + 40)
        finally:
            is_over.set()
        assert [each.result() for each in clients] == [None] * 3
        assert outcomes.count(False) <= 3  # Those that were in the replica.
        assert all(outcomes[-20:])
        server.process.terminate()
        assert server.process.wait(60) == 0
