"""The commands, run as a user runs them, from a folder that has a model.py and a checkpoints/ of its own."""

import importlib.metadata
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests import models
from tests.hlo.mutations import dump_text

HLOSERVE = Path(sys.executable).with_name("hloserve")
HEEDING_CTRL_C = ["env", "--default-signal=INT"]  # A test run in the background inherits it as ignored.


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "checkpoints").mkdir()
    for name in ("model.py", "checkpoints/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('the file of the user was imported')")
    monkeypatch.chdir(tmp_path)


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("dump", "status", "verdict"),
    [("xla_prefill", 0, "match"), ("hf_gpt2", 1, "mismatch"), (None, 2, "error")],
)
def test_verify(dump, status, verdict):
    Path("dump.mlir").write_text(dump_text(dump) if dump else "func.func @main() { return }")
    result = run(sys.executable, "-m", "hlo.verify", "dump.mlir", "--json", "--emit", "out.mlir")
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (status, verdict)
    assert Path("out.mlir").exists() == (status == 0)


def test_verify_never_writes_over_its_input():
    Path("dump.mlir").write_text("mine")
    assert run(HLOSERVE, "verify", "dump.mlir", "--html", "./dump.mlir").returncode == 2
    assert Path("dump.mlir").read_text() == "mine"


def test_a_preset_never_writes_over_a_dump():
    Path("dump.mlir").write_text("mine")
    assert run(HLOSERVE, "export", "--preset", "llama2-7b", "dump.mlir").returncode == 2
    assert Path("dump.mlir").read_text() == "mine"


def test_the_version_is_the_installed_one():
    assert run(HLOSERVE, "--version").stdout.startswith(f"hloserve {importlib.metadata.version('hloserve')}, jax ")


def test_ctrl_c_ends_a_command_inside_xla():
    Path("forever.mlir").write_text("""func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.while(%a = %x) : tensor<f32>
      cond { %go = stablehlo.compare EQ, %a, %a : (tensor<f32>, tensor<f32>) -> tensor<i1>
             stablehlo.return %go : tensor<i1> }
      do { %b = stablehlo.sine %a : tensor<f32> stablehlo.return %b : tensor<f32> }
      return %y : tensor<f32> }""")
    command = [HLOSERVE, "run", "forever.mlir", "--random-inputs"]
    process = subprocess.Popen([*HEEDING_CTRL_C, *command], stderr=subprocess.PIPE)
    try:
        while process.poll() is None and psutil.Process(process.pid).cpu_times().user < 4:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", -signal.SIGINT)
    finally:
        process.kill()


def test_ctrl_c_while_writing_leaves_nothing(tiny):
    interrupt = (
        "import os, hloserve.checkpoints.formats.orbax_folder as o; o._checksum = lambda data: os.kill(os.getpid(), 2)"
    )
    script = f"from server.cli.app import main; {interrupt}; main()"
    command = [sys.executable, "-P", "-c", script, "convert", tiny.folder, "new/out"]
    assert subprocess.run([*HEEDING_CTRL_C, *command], timeout=200).returncode == 130
    assert list(Path("new").iterdir()) == []


def test_replicas_name_a_bad_source_or_cluster_at_once(monkeypatch):
    result = run(HLOSERVE, "serve", "absent.gguf", "--replicas", 2, "--port", 0)
    assert (result.returncode, result.stderr.count("\n"), "absent.gguf" in result.stderr) == (2, 1, True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        result = run(HLOSERVE, "serve", "--replicas", 2, "--port", 0)
    assert (result.returncode, result.stderr.count("\n"), "cannot be reached" in result.stderr) == (2, 1, True)


def test_convert_plan_and_generate(tiny):
    assert run(HLOSERVE, "convert", tiny.folder, "out").returncode == 0
    plan = json.loads(run(HLOSERVE, "plan", "out", "--json", "--max-batch", 2, "--max-context", 64).stdout)
    assert plan["cache"] == 2 * 64 * 2 * 2 * 32 * 4
    tokenizer = models.train_tokenizer()
    expected = tokenizer.decode(tiny.greedy(tokenizer("The fox").input_ids, 3), skip_special_tokens=True)
    command = [HLOSERVE, "generate", "out", "--prompt", "The fox", "--max-new-tokens", "3"]
    assert subprocess.run(command, capture_output=True).stdout.decode() == expected + "\n"


@pytest.mark.parametrize(
    "command", [["serve", "--port", 0], ["generate", "--prompt", "a"], ["plan"], ["convert", "out"]]
)
def test_the_revision_reaches_the_loader(tiny, command):
    result = run(HLOSERVE, command[0], tiny.folder, *command[1:], "--revision", "v1")
    assert (result.returncode, "--revision goes with a model on the hub" in result.stderr) == (2, True)


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(HLOSERVE, "serve", "--port", taken.getsockname()[1])
    assert (result.returncode, len(result.stderr.splitlines()), "in use" in result.stderr) == (2, 1, True)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_the_log_has_no_prompt(stop):
    environment = os.environ | {"HLOSERVE_PORT": "0", "HLOSERVE_MAX_CONTEXT": "300"}
    server = subprocess.Popen([sys.executable, "-m", "server"], env=environment, stderr=subprocess.PIPE, text=True)
    try:
        url = next(
            match[1] for line in server.stderr if (match := re.match(r"Ready on (http://127\.0\.0\.1:\d+)", line))
        )
        assert httpx.get(f"{url}/info").json()["max_total_tokens"] == 300
        body = {"prompt": "a private matter", "max_tokens": 100, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as reply:
            server.send_signal(stop)
            events = [line for line in reply.iter_lines() if line]
        log = server.communicate(timeout=60)[1]
    finally:
        server.kill()
    assert (len(events), events[-1], server.returncode) == (101, "data: [DONE]", 0)
    assert re.search(r"POST /v1/completions 200 .* generated_tokens=100", log)
    assert "private" not in log
    assert "Traceback" not in log


@pytest.mark.parametrize("imports", ["model, checkpoints, hlo.api, server", "hlo.api, server, model, checkpoints"])
def test_one_process_imports_a_users_model_beside_ours(imports):
    Path("model.py").write_text("owner = 'user'")
    Path("checkpoints/__init__.py").write_text("owner = 'user'")
    result = run(
        sys.executable, "-c", f"import {imports}; print(model.owner, checkpoints.owner, server.Engine.__name__)"
    )
    assert result.stdout == "user user Engine\n", result.stderr
