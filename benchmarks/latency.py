"""Latencies and a long context beside llama-server, then what the prefix cache and speculation gain."""

import itertools
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Annotated

import numpy as np
import psutil
import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, gguf_file
from benchmarks.servers import Server, random_prompts
from hloserve.model.machine import usable_threads

CONTEXT = 4096
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}"


def latencies(server: Server, rng: random.Random) -> Iterator[tuple[str, float]]:
    """In milliseconds."""
    start = time.perf_counter()
    first, *_ = server.token_times(random_prompts(rng, 1, 100)[0], 2)
    yield "first token of a 100-token prompt", (first - start) * 1e3

    start = time.perf_counter()
    times = list(server.token_times(random_prompts(rng, 1, CONTEXT - 64)[0], 48))
    yield "first token of a 4,032-token prompt", (times[0] - start) * 1e3
    yield "each token after that prompt", (times[-1] - times[0]) / 47 * 1e3

    stream = server.token_times(random_prompts(rng, 1, 8)[0], 64)
    times = list(itertools.islice(stream, 8))
    with ThreadPoolExecutor(1) as pool:
        arriving = pool.submit(server.complete, random_prompts(rng, 1, 1000)[0], 1)
        times += stream
        arriving.result()
    yield (
        "p99 between tokens while 1,000 tokens arrive",
        float(np.percentile(np.diff(times), 99, method="higher")) * 1e3,
    )

    prompts = random_prompts(rng, 1, 2)
    yield "each token of one client", server.time_batch(prompts, 16) / 16 * 1e3
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield "the same beside a busy process", server.time_batch(prompts, 16) / 16 * 1e3
        finally:
            neighbour.kill()


def prefix_gain(server: Server, rng: random.Random) -> float:
    (prefix,) = random_prompts(rng, 1, 1000)
    seconds, texts = [], set()
    for _ in range(2):
        start = time.perf_counter()
        texts.add(server.complete(prefix, 1)["choices"][0]["text"])
        seconds.append(time.perf_counter() - start)
    assert len(texts) == 1
    return seconds[0] / seconds[1]


def speculation_gains(plain: Server, drafting: Server, rounds: int) -> Iterator[tuple[str, float]]:
    passage = " ".join(topics["if"].split()[-70:] + topics["pass"].split()[:60])
    edit = CHAT.format(
        f'Repeat this text, with "statement" changed to "command":\n\n{passage}', " ".join(passage.split()[:4])
    )
    story = CHAT.format("Tell me a story about a lighthouse keeper.", "")
    for task, prompt, temperature in (("copy and edit", edit, 0), ("a sampled story", story, 1)):
        seconds, texts = defaultdict(list), set()
        for server in (plain, drafting):
            server.complete(prompt, 1)  # The prompt is then cached, and only generation is timed.
        for round in range(3 * rounds):
            for server in (plain, drafting)[:: (-1) ** round]:
                start = time.perf_counter()
                texts.add(server.complete(prompt, 128, temperature=temperature)["choices"][0]["text"])
                seconds[server].append(time.perf_counter() - start)
        assert len(texts) == 1
        yield task, median(seconds[plain]) / median(seconds[drafting])


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-server and llama-quantize.")],
    model: str = "135M-q4_0",
    rounds: int = 5,
    cache: Path = DEFAULT_CACHE,
) -> None:
    file, threads = gguf_file(model, llama_cpp, cache), usable_threads()
    sizes = [file, "--threads", threads, "--max-batch", 2, "--max-context", CONTEXT]
    with (
        servers.hloserve(*sizes, "--no-speculate") as ours,
        servers.llama_server(llama_cpp, file, threads, 2, CONTEXT) as theirs,
        servers.hloserve(*sizes) as drafting,
    ):
        measured = defaultdict(lambda: defaultdict(list))
        for round in range(rounds):
            for server in (ours, theirs)[:: (-1) ** round]:
                for name, value in latencies(server, random.Random(round)):
                    measured[name][server].append(value)
        print("| Milliseconds | hloserve | llama-server | Ratio |\n" + "|---" * 4 + "|")
        for name, values in measured.items():
            own, other = median(values[ours]), median(values[theirs])
            print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.2f} |")

        rng = random.Random("prefix")
        sooner = median(prefix_gain(ours, rng) for _ in range(rounds))
        print(f"\nA repeated prefix of 1,000 tokens: {sooner:.0f} times sooner")
        for task, gain in speculation_gains(ours, drafting, rounds):
            print(f"Speculation on {task}: {gain:.2f} times as fast")
        print(f"Idle: {psutil.Process(ours.process.pid).cpu_percent(interval=5):.1f}% of a core")


if __name__ == "__main__":
    typer.run(main)
