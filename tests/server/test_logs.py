"""The server does not depend on whoever reads its log."""

import fcntl
import logging
import os
import re
import subprocess
import sys

import httpx
import pytest

from server import logs

IDENTITY = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
PIPE_BYTES = 4096  # The least that Linux allows.


def test_a_server_whose_log_is_not_read_answers_and_stops(tmp_path):
    (module := tmp_path / "identity.mlir").write_text(IDENTITY)
    command = [sys.executable, "-m", "server", module, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=PIPE_BYTES) as process:
        try:
            address = next(found[1] for line in process.stderr if (found := re.match(r"Ready on (\S+)", line)))
            with httpx.Client(base_url=address, timeout=20) as client:
                assert {client.get("/" + "x" * 200).status_code for _ in range(50)} == {404}
                assert client.get("/v2/health/live").status_code == 200
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_reader_that_comes_back_gets_whole_lines_in_order_and_a_count_of_the_rest(monkeypatch, is_blocking):
    monkeypatch.setattr(logs, "MAX_BACKLOG_BYTES", 2000)
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    os.set_blocking(writer, is_blocking)
    os.write(writer, b"\n".rjust(PIPE_BYTES))
    handler, lines = logs.BackgroundHandler(writer), [f"{number} {'é' * 40}\n" for number in range(100)]

    def log(line):
        handler.handle(logging.makeLogRecord({"levelno": logging.INFO, "msg": line.removesuffix("\n")}))

    for line in lines:
        log(line)
    with os.fdopen(reader, encoding="utf-8") as stream, os.fdopen(writer):
        stream.readline()
        kept = []
        while not (lost := re.match(r"(\d+) lines", line := stream.readline())):
            kept.append(line)
        assert 0 < len("".join(kept).encode()) <= 2100
        assert (kept, int(lost[1])) == (lines[: len(kept)], 100 - len(kept))
        log("again")
        assert stream.readline() == "again\n"


def test_an_error_is_written_before_an_abrupt_exit():
    script = """if True:
        import logging, os
        from server import logs
        logs._STALLED_SECONDS = 60
        logs.configure("info", "text")
        logging.error("the last words")
        os._exit(1)
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b"the last words\n"
