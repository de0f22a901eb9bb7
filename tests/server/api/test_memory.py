"""Requests for modules are admitted by the memory that they take."""

import gzip
import json
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton

from hlo.run import budget
from hloserve.model import machine
from hloserve.model.errors import OutOfMemoryError
from server.api import tensor_reply
from server.api.service import Service
from server.api.uploads import JSON_LENGTH
from server.engine.runners.peers import find_peers
from server.launch.load import load
from server.launch.settings import Settings
from tests.commands import server_process
from tests.server.api.test_faults import connect, eventually, request_bytes, save
from tests.server.api.test_inference import infer

MB = 1_000_000
VECTOR = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)


def distances(x):
    """It needs memory for the square of its length, and gives only its length."""
    return jax.nn.softmax(jnp.abs(x[:, None] - x)) @ x


def post(http, model, values, **parameters):
    entry = {"name": "input_0", "datatype": "FP32", "shape": [len(values)]}
    entry["parameters"] = {"binary_data_size": values.nbytes}
    head = json.dumps({"inputs": [entry], "parameters": parameters}).encode()
    return http.build_request(
        "POST", f"/v2/models/{model}/infer", content=head + values.tobytes(), headers={JSON_LENGTH: str(len(head))}
    )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    functions = {
        "distances": distances,
        "pair": lambda x: (x / 3, -x),
        "wide": lambda x: jnp.broadcast_to(x[:, None], (x.shape[0], MB)),
    }
    return tuple(str(save(folder / f"{name}.bin", function, VECTOR)) for name, function in functions.items())


@pytest.fixture(scope="module")
def service(sources):
    service, settings = Service(), Settings(sources=sources, batch_axes=("wide=0",))
    load(service, settings, find_peers(settings.options))
    yield service
    service.close()


@pytest.fixture(scope="module")
def http(service, serving):
    with serving(service) as http:
        yield http


@pytest.fixture
def leave(monkeypatch):
    """Sets how much memory is free beyond the margin."""
    monkeypatch.setattr(budget, "HOST", budget.Budget())
    monkeypatch.setattr(machine, "return_freed_memory", lambda: None)
    return lambda nbytes: monkeypatch.setattr(machine, "free_memory", lambda: nbytes + budget._MARGIN_BYTES)


def test_a_size_runs_untuned_if_only_the_run_fits_and_is_refused_if_that_does_not(http, leave, caplog):
    leave(50 * MB)
    x = np.linspace(0, 1, 2500, dtype=np.float32)
    np.testing.assert_allclose(infer(http, "distances", {"input_0": x}).as_numpy("output_0"), distances(x), rtol=1e-4)
    assert "tuning it at this size needs" in caplog.text
    reply = http.send(post(http, "distances", np.ones(5000, np.float32)))
    assert (reply.status_code, "room for 50.0 MB" in reply.text) == (400, True)


def test_work_waits_for_other_work_but_not_for_ever_nor_in_vain(leave, monkeypatch):
    leave(100 * MB)
    is_waiting, events = threading.Event(), []

    def work(nbytes):
        with budget.HOST.claim(nbytes, "work"):
            events.append("second")

    with ThreadPoolExecutor(1) as pool:
        with budget.HOST.claim(60 * MB, "work"):
            monkeypatch.setattr(budget, "PATIENCE_SECONDS", 600)
            assert not pool.submit(work, 101 * MB).exception(60).could_fit
            monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0)
            with pytest.raises(OutOfMemoryError, match=r"room for 40\.0 MB"):
                work(60 * MB)
            monkeypatch.setattr(budget, "PATIENCE_SECONDS", 600)
            monkeypatch.setattr(machine, "free_memory", lambda: is_waiting.set() or 100 * MB + budget._MARGIN_BYTES)
            second = pool.submit(work, 60 * MB)
            assert is_waiting.wait(60)
            events.append("first")
        second.result(60)
    assert events == ["first", "second"]


def test_a_request_that_only_others_keep_out_is_told_to_retry(service, http, leave):
    leave(50 * MB)
    request = post(http, "wide", np.ones(5, np.float32), binary_data_output=True)
    with budget.HOST.claim(20 * MB, "a look at the memory"):
        leave(MB)
    with connect(http, request_bytes("/v2/models/pair/infer", {}, length=1000)):
        eventually(lambda: service.requests_in_flight)
        reply = http.send(request)
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")


def test_requests_that_do_not_fit_in_one_batch_run_apart(service, leave):
    leave(20 * MB)
    model, requests = service.models["wide"], [{"input_0": np.full(rows, rows, np.float32)} for rows in (4, 3, 16)]
    first, second, too_large = model._run(model.model.executables[0], None, requests)
    assert [set(each["output_0"].flat[:: MB // 2]) for each in (first, second)] == [{4}, {3}]
    assert isinstance(too_large, OutOfMemoryError)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_body_without_room_is_refused_before_it_is_whole(http, leave, is_compressed):
    leave(20 * MB)
    if is_compressed:
        reply = http.post(
            "/v2/models/pair/infer", content=gzip.compress(bytes(60 * MB), 1), headers={"Content-Encoding": "gzip"}
        )
        assert (reply.status_code, "room for 20.0 MB" in reply.text) == (413, True)
    else:
        with connect(http, request_bytes("/v2/models/pair/infer", {}, length=60 * MB)) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_json_reply_is_never_held_whole(http, monkeypatch):
    monkeypatch.setattr(tensor_reply, "_PART_BYTES", 50_000)
    request = post(http, "pair", np.random.default_rng(0).standard_normal(200_000, np.float32))
    size = len(http.send(request).content)
    tracemalloc.start()
    try:
        assert sum(map(len, http.send(request, stream=True).iter_raw())) == size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2


@pytest.mark.parametrize("binary", [(False, False), (False, True), (True, False)])
def test_tritons_client_reads_a_reply_that_is_sent_in_parts(http, monkeypatch, binary):
    monkeypatch.setattr(tensor_reply, "_PART_BYTES", 50_000)
    x = np.arange(30_000, dtype=np.float32) * 3
    tensor = triton.InferInput("input_0", x.shape, "FP32").set_data_from_numpy(x)
    outputs = [triton.InferRequestedOutput(f"output_{index}", each) for index, each in enumerate(binary)]
    with triton.InferenceServerClient(http.base_url.netloc.decode()) as client:
        reply = client.infer("pair", [tensor], outputs=outputs)
    np.testing.assert_allclose([reply.as_numpy("output_0"), reply.as_numpy("output_1")], [x / 3, -x], rtol=1e-6)


@pytest.mark.slow
def test_the_server_stays_within_its_limit(sources, tmp_path, monkeypatch):
    limit = 1 << 30
    patch = f"from hloserve.model import machine; machine.usable_memory = lambda: {limit}"
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    sizes = [("distances", 4000), ("distances", 11_000), ("distances", 15_000), ("wide", 100), ("pair", 12 * MB)]
    with server_process(*sources) as server, server.client() as http, ThreadPoolExecutor(len(sizes)) as pool:

        def status(case):
            reply = http.send(post(http, case[0], np.ones(case[1], np.float32), binary_data_output=True))
            return reply.status_code

        assert list(map(status, sizes)) == [200, 200, 400, 200, 200]
        assert set(pool.map(status, 2 * sizes)) <= {200, 400, 429}
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())
        assert int(peak[1]) << 10 < limit
