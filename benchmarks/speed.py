"""Tokens per second, hloserve beside its peers: the same model, threads and requests, in alternation."""

import contextlib
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, gguf_file
from benchmarks.peaks import arithmetic_of, build_peaks, least_work, measure_peaks
from benchmarks.reference import load_reference
from benchmarks.runtimes import Hloserve, LlamaCpp, Runtime, Size, c_translate2, ik_llama_cpp, open_vino
from benchmarks.workloads import WORKLOADS
from hloserve.model.machine import usable_threads

MAIN_MODELS = [f"{size}-{format}" for size in ("1.7B", "135M") for format in ("q4_0", "q4_k_m", "q8_0", "f16")]
_LEAST_CONTEXT = 256


class Row(NamedTuple):
    model: str
    workload: str
    own: list[float]  # The speed of hloserve as it starts by default, and then on any other instruction set.
    peers: list[float]
    bandwidth_share: float
    arithmetic_share: float

    @property
    def lead(self) -> float:
        """Over the fastest peer."""
        return self.own[0] / max(self.peers)


def race(file: Path, runtimes: list[Runtime], names: list[str], rounds: int, peaks: Path) -> list[Row]:
    workloads = {name: WORKLOADS[name] for name in names}
    context = max(_LEAST_CONTEXT, *(each.prompt + each.output for each in workloads.values()))
    size = Size(usable_threads(), max(each.clients for each in workloads.values()), context)
    seconds: dict[str, list[list[float]]] = {name: [[] for _ in runtimes] for name in names}
    rng, measured = random.Random(0), []
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(runtime.start(file, size)) for runtime in runtimes]

        def time_batch(side: int, prompts: list[list[int]], tokens: int) -> list[float]:
            """The seconds, or none if a peer's server has died and is started again. ik_llama.cpp often does."""
            try:
                return [running[side].time_batch(prompts, tokens)]
            except ConnectionError:
                if isinstance(runtimes[side], Hloserve):
                    raise
                print(f"{runtimes[side].name} has died on {file.stem}, and that batch does not count")
                running[side] = stack.enter_context(runtimes[side].start(file, size))
                return []

        for round in range(rounds):
            for side in range(len(running)):  # In every round, since the system may page out one that waits.
                time_batch(side, servers.random_prompts(rng, size.clients, 2), 2)
            measured.append(measure_peaks(peaks, size.threads))
            for name, workload in workloads.items():
                prompts = servers.random_prompts(rng, workload.clients, workload.prompt)
                for turn in range(len(running)):
                    side = (round + turn) % len(running)
                    time.sleep(0.1)  # For the threads of the last one to stop spinning.
                    seconds[name][side] += time_batch(side, prompts, workload.output)
        memory = ", ".join(f"{server.peak_bytes() / 1e9:.2f}" for server in running)
    bandwidth = median(each["bytes"] for each in measured)
    arithmetic = median(each[arithmetic_of(file.stem.partition("-")[2])] for each in measured)
    print(f"{file.stem}: {bandwidth / 1e9:.0f} GB/s, {arithmetic / 1e9:.0f} G products/s, peak memory {memory} GB")
    rows, own = [], sum(isinstance(each, Hloserve) for each in runtimes)
    for name, workload in workloads.items():
        times, (read, products) = list(map(median, seconds[name])), least_work(file, workload)
        speeds = [workload.counted / each for each in times]
        shares = read / times[0] / bandwidth, products / times[0] / arithmetic
        rows.append(Row(file.stem, name, speeds[:own], speeds[own:], *shares))
    return rows


def describe(row: Row, runtimes: int) -> str:
    """The last of the runtimes may not take this model, and then has an empty cell."""
    cells = [*(f"{each:.1f}" for each in row.own), *(f"{each:.1f} ({row.own[0] / each:.2f})" for each in row.peers)]
    speeds = " | ".join(cells + [""] * (runtimes - len(cells)))
    return f"| {row.model} | {row.workload} | {speeds} | {row.bandwidth_share:.0%} | {row.arithmetic_share:.0%} |"


def describe_divergence(file: Path, runtimes: list[Runtime], chunks: int) -> str:
    reference = load_reference(file.stem.partition("-")[0], chunks, file.parent)
    cells = " | ".join(f"{runtime.divergence(file, reference):.3g}" for runtime in runtimes)
    return f"| {file.stem} | KL divergence | {cells} | | |"


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama.cpp's programs.")],
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Such as 1.7B-q4_0, 135M-bf16, granite-q8_0, gpt2-q8_0, hybrid-q8_0 or 7B-q4_0."),
    ] = None,
    ik: Annotated[Path | None, typer.Option(help="The folder of ik_llama.cpp's programs.")] = None,
    openvino: Annotated[
        Path | None, typer.Option(help="An interpreter that has openvino-genai and optimum-intel[nncf].")
    ] = None,
    ctranslate2: Annotated[Path | None, typer.Option(help="An interpreter that has it and transformers.")] = None,
    also: Annotated[
        str | None, typer.Option(help="An instruction set, such as avx2, to time beside the default one.")
    ] = None,
    workloads: str = "prefill,decode-8,decode-1,mixed",
    rounds: int = 5,
    chunks: Annotated[int, typer.Option(help="Of 512 tokens, for the KL divergence. 0 leaves it out.")] = 2,
    cache: Path = DEFAULT_CACHE,
) -> None:
    runtimes: list[Runtime] = [Hloserve(), *([Hloserve(also, also)] if also else []), LlamaCpp(llama_cpp)]
    if ik:
        runtimes.append(ik_llama_cpp(ik))
    libraries = [make(python) for make, python in ((open_vino, openvino), (c_translate2, ctranslate2)) if python]
    names = [each.name for each in (*runtimes, *libraries)]
    columns = ["Model", "Workload", *names, "Of bandwidth", "Of arithmetic"]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    with tempfile.TemporaryDirectory() as folder:
        peaks = build_peaks(Path(folder))
        for name in models or MAIN_MODELS:
            file = gguf_file(name, llama_cpp, cache)
            running = [*runtimes, *(each for each in libraries if each.takes(file))]
            own_rows = race(file, running, workloads.split(","), rounds, peaks) if rounds else []
            own_lines = [describe(row, len(names)) for row in own_rows]
            if chunks:
                own_lines.append(describe_divergence(file, running, chunks))
            print(*own_lines, sep="\n", flush=True)  # A whole run takes an hour.
            lines += own_lines
    print("", *lines, sep="\n")


if __name__ == "__main__":
    typer.run(main)
