"""A lack of memory is called that, and not damage, however a library reports it."""

import errno
import json
import logging
import os
import resource
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from starlette.testclient import TestClient

from hlo import command
from hloserve.checkpoints.files import reading
from hloserve.model import machine
from hloserve.model.errors import InputError
from server.api.gate import Gate
from server.api.service import Service

IMPOSSIBLE = 1 << 50  # Bytes, which is more than any address space has.


def fail_in_numpy():
    np.empty(IMPOSSIBLE, np.uint8)


def fail_in_xla():
    jax.jit(lambda x: jax.numpy.broadcast_to(x, (IMPOSSIBLE,)))(np.uint8(1)).block_until_ready()


def fail_in_the_system():
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def fail_as_damage():
    try:
        fail_in_numpy()
    except MemoryError as error:
        raise InputError("the file is damaged") from error


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hloserve"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    logger = logging.getLogger("hloserve")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, [] if name == "handlers" else getattr(logger, name))

    def run(work):
        (app := command.new_app()).command()(work)
        with pytest.raises(SystemExit) as ending:
            command.run(app, "hloserve")
        return ending.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("fail", [fail_in_numpy, fail_in_xla, fail_in_the_system, fail_as_damage])
def test_a_command_ends_in_one_line(run, fail):
    status, log = run(fail)
    assert (status, log.startswith("error: out of memory"), log.count("\n")) == (2, True, 1)


def test_other_errors_stay_what_they_are(run):
    def refuse():
        raise InputError("there is no function named 'out of memory'")

    def start_thread():
        raise RuntimeError("can't start new thread")

    assert run(refuse) == (2, "error: there is no function named 'out of memory'\n")
    with pytest.raises(RuntimeError):
        run(start_thread)


def test_a_limit_on_the_address_space_counts_and_is_named(monkeypatch):
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (5 << 20 if kind == resource.RLIMIT_AS else unlimited, 0))
    assert machine.usable_memory() == 5 << 20
    assert "`ulimit -v` allows only 5 MiB" in machine.out_of_memory(RuntimeError("can't start new thread"))


def test_a_file_is_not_blamed(tmp_path):
    (file := tmp_path / "weights").touch()
    with pytest.raises(InputError, match="weights: out of memory"), reading(file):
        fail_in_numpy()


@pytest.mark.parametrize("room", [0.5, 1.5], ids=["to map the file", "to copy the tensor"])
def test_safetensors_without_address_space(tmp_path, room):
    size = 1 << 30
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    (file := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, file.stat().st_size + size)
    script = f"""if True:
        import pathlib, psutil, resource, numpy, safetensors
        from hloserve.checkpoints.files import reading
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {int(room * size)}, -1))
        with reading(file := pathlib.Path({str(file)!r})), safetensors.safe_open(file, "numpy") as tensors:
            tensors.get_tensor("w")
    """
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "model.safetensors: out of memory" in log.splitlines()[-1]


def test_a_request_gets_a_503_with_the_reason():
    async def route(*_):
        fail_in_numpy()

    reply = TestClient(Gate(route, Service(), api_keys=(), allowed_origins=())).post("/v2/models/any/infer")
    assert (reply.status_code, reply.json()["error"].startswith("out of memory")) == (503, True)
