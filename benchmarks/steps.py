"""Times a decoder's steps on the CPU kernels without a server, and shows how they would divide among cores."""

import heapq
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.peaks import arithmetic_of, build_peaks, measure_peaks
from benchmarks.tracing import trace_loops
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.machine import usable_threads
from hloserve.model.paging import PAGE, pages_for
from server.engine.options import Options
from server.engine.runners.decoder_runner import DecoderRunner
from server.engine.runners.peers import find_peers
from server.engine.scheduling.scheduler import Chunk, Sequence
from server.engine.startup.start import start_runner

CONTEXT, BATCH = 4096, 8


class StepKind(NamedTuple):
    """So many clients, each with `tokens` new ones after `behind` that are in the cache."""

    clients: int
    tokens: int
    behind: int


STEPS = {
    "prefill": StepKind(1, 64, 16),
    "decode-8": StepKind(8, 1, 16),
    "decode-1": StepKind(1, 1, 16),
    "decode-1 at 4,096": StepKind(1, 1, CONTEXT - 1),
}


def start(file: Path, **settings: object) -> DecoderRunner:
    options = Options(**{"max_batch": BATCH, "max_context": CONTEXT} | settings)  # type: ignore[arg-type]
    return start_runner(open_checkpoint(file), options, find_peers(options))


def step_of(runner: DecoderRunner, kind: StepKind) -> Callable[[], np.ndarray]:
    """A function that runs the step. Every page behind it is written to first, so that it has memory of its own."""
    pages = pages_for(kind.behind + kind.tokens)
    sequences = [Sequence([], pages=list(range(i * pages, (i + 1) * pages))) for i in range(kind.clients)]
    touches = [Chunk(Sequence([], pages=[page]), 0, [1], 0) for each in sequences for page in each.pages]
    for first in range(0, len(touches), BATCH):
        np.asarray(runner.launch(touches[first : first + BATCH]).logits)
    chunks = [Chunk(sequence, kind.behind, list(range(kind.tokens)), 1) for sequence in sequences]
    return lambda: np.asarray(runner.launch(chunks).logits)


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def makespan(tasks: np.ndarray, threads: int) -> float:
    """When a loop ends, if each task goes to the thread that is free first."""
    free_at = [0.0] * threads
    for task in tasks:
        heapq.heapreplace(free_at, free_at[0] + task)
    return max(free_at)


def traced(step: Callable[[], object], rounds: int) -> tuple[list[np.ndarray], float]:
    """The median seconds of each task of each loop, and those of the step outside every loop."""
    totals: list[float] = []
    traces = [trace_loops(lambda: totals.append(seconds(step))) for _ in range(rounds)]
    outside = statistics.median(total - sum(map(sum, loops)) for total, loops in zip(totals, traces, strict=True))
    return [np.median(samples, axis=0) for samples in zip(*traces, strict=True)], outside


def print_speed(file: Path, names: list[str], rounds: int) -> None:
    runner, threads = start(file), usable_threads()
    weights = runner.plan.spec.weights
    in_layers = sum(math.prod(each.shape) for name, each in weights.items() if name.startswith("layers"))
    peak = arithmetic_of(runner.facts.dtype)
    steps = {name: step_of(runner, STEPS[name]) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        program = build_peaks(Path(folder))
        peaks, times = [], []
        for _ in range(rounds):
            peaks.append(measure_peaks(program, threads))
            times.append({name: statistics.median(seconds(step) for _ in range(5)) for name, step in steps.items()})
    bandwidth, arithmetic = (statistics.median(each[key] for each in peaks) for key in ("bytes", peak))
    print(f"{runner.facts.kernels}: {bandwidth / 1e9:.1f} GB/s, {arithmetic / 1e9:.0f} G products a second\n")
    print("| Step | Milliseconds | Of bandwidth | Of arithmetic |\n" + "|---" * 4 + "|")
    for name in names:
        kind, taken = STEPS[name], statistics.median(each[name] for each in times)
        read = runner.plan.weight_bytes.total() + kind.clients * kind.behind * cache_bytes_per_token(runner)
        products = kind.clients * (kind.tokens * in_layers + math.prod(weights["embedding"].shape))
        print(f"| {name} | {taken * 1e3:.1f} | {read / taken / bandwidth:.0%} | {products / taken / arithmetic:.0%} |")


def cache_bytes_per_token(runner: DecoderRunner) -> float:
    return runner.plan.cache_bytes / (runner.plan.pages * PAGE)


def print_division(file: Path, names: list[str], threads: int, rounds: int) -> None:
    runner = start(file, threads=threads)
    for name in names:
        loops, outside = traced(step_of(runner, STEPS[name]), rounds)
        inside, alone = sum(map(sum, loops)), sum(loop[0] for loop in loops if len(loop) == 1)
        longest = sum(makespan(loop, threads) for loop in loops)
        serial, speedup = (outside + alone) / (outside + inside), (outside + inside) / (outside + longest)
        print(
            f"| {name} | {threads} | {len(loops)} | {serial:.2%} | {inside / threads / longest:.0%} | {speedup:.1f} |"
        )


def main(
    file: Annotated[Path, typer.Argument(help="A dense decoder with tied embeddings, such as a GGUF file of SmolLM2.")],
    threads: Annotated[
        list[int] | None, typer.Option(help="Show the division among so many, and not the speed.")
    ] = None,
    steps: Annotated[list[str] | None, typer.Option("--step", help=f"Of {', '.join(STEPS)}.")] = None,
    rounds: int = 5,
) -> None:
    names = steps or list(STEPS)
    if not threads:
        print_speed(file, names, rounds)
        return
    print("| Step | Threads | Loops | Serial share | Evenness | Speedup at most |\n" + "|---" * 6 + "|")
    for count in threads:
        print_division(file, names, count, rounds)


if __name__ == "__main__":
    typer.run(main)
