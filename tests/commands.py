"""The `hloserve` command: in this process, and as a server in another."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from typer.testing import CliRunner

from server.cli.app import create_cli


def hloserve(*arguments):
    """Bad input raises InputError."""
    return CliRunner().invoke(create_cli(), list(map(str, arguments)), catch_exceptions=False)


def run_module(path, *arrays, folder, **named):
    np.savez(folder / "in.npz", **{f"input_{index}": array for index, array in enumerate(arrays)}, **named)
    assert hloserve("run", path, "--inputs", folder / "in.npz", "--output", folder / "out.npz").exit_code == 0
    return dict(np.load(folder / "out.npz"))


class Running(NamedTuple):
    process: subprocess.Popen
    log: Path

    def await_line(self, pattern, seconds=240):
        deadline = time.monotonic() + seconds
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return match

    def client(self):
        return httpx.Client(base_url=self.await_line(r"Ready on (http://\S+)")[1], timeout=120)


@contextlib.contextmanager
def server_process(*arguments):
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "server", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield Running(process, Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(45)
            process.kill()
            process.wait()
