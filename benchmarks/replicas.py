"""The memory that a server and a second replica of it take, beside llama-server's."""

import os
import random
import tempfile
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, gguf_file
from hloserve.model.machine import usable_threads

CLIENTS, CONTEXT = 8, 256


def measure(file: Path, llama_cpp: Path) -> str:
    """Each is read after one request."""
    arguments = file, "--max-batch", CLIENTS, "--max-context", CONTEXT
    with servers.hloserve(*arguments):  # The first start fills the disk cache, which takes more.
        pass
    with (
        servers.hloserve(*arguments) as first,
        servers.hloserve(*arguments) as second,
        servers.llama_server(llama_cpp, file, usable_threads(), CLIENTS, CONTEXT) as theirs,
    ):
        for server in (first, second, theirs):
            server.complete(servers.random_prompts(random.Random(0), 1, 16)[0], 8)
        sizes = first.peak_bytes(), psutil.Process(second.process.pid).memory_full_info().uss, theirs.peak_bytes()
    return f"| {file.stem} | {' | '.join(f'{each / 1e9:.2f}' for each in sizes)} |"


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-server and llama-quantize.")],
    models: str = "135M-q4_0,1.7B-q4_0",
    cache: Path = DEFAULT_CACHE,
) -> None:
    print("| Model | Peak, GB | A second replica adds | llama-server's peak |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOSERVE_CACHE"] = folder
        for name in models.split(","):
            print(measure(gguf_file(name, llama_cpp, cache), llama_cpp), flush=True)


if __name__ == "__main__":
    typer.run(main)
