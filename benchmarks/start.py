"""How soon a server is ready beside llama-server, and the memory that it and a second replica take."""

import os
import random
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated

import psutil
import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, gguf_file
from hloserve.model.machine import usable_threads

CLIENTS, CONTEXT = 8, 256


def answer_one(server: servers.Server) -> None:
    server.complete(servers.random_prompts(random.Random(0), 1, 16)[0], 8)


def measure(file: Path, llama_cpp: Path, rounds: int) -> str:
    def ours():
        return servers.hloserve(file, "--max-batch", CLIENTS, "--max-context", CONTEXT)

    def theirs():
        return servers.llama_server(llama_cpp, file, usable_threads(), CLIENTS, CONTEXT)

    def run(start) -> tuple[float, int]:
        with start() as server:
            answer_one(server)
            return server.seconds_to_ready, server.peak_bytes()

    first, _ = run(ours)
    samples = [(*run(ours), *run(theirs)) for _ in range(rounds)]
    seconds, memory, their_seconds, their_memory = map(median, zip(*samples, strict=True))
    with ours() as one, ours() as other:
        answer_one(one)
        answer_one(other)
        added = psutil.Process(other.process.pid).memory_full_info().uss
    times = f"{first:.1f} | {seconds:.1f} | {their_seconds:.1f}"
    return f"| {file.stem} | {times} | {memory / 1e9:.2f} | {added / 1e9:.2f} | {their_memory / 1e9:.2f} |"


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-server and llama-quantize.")],
    models: str = "135M-q4_0,1.7B-q4_0",
    rounds: int = 5,
    cache: Path = DEFAULT_CACHE,
) -> None:
    print("| Model | First start, s | Later starts | llama-server | Memory, GB | A second replica | llama-server |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOSERVE_CACHE"] = folder
        for name in models.split(","):
            print(measure(gguf_file(name, llama_cpp, cache), llama_cpp, rounds), flush=True)


if __name__ == "__main__":
    typer.run(main)
