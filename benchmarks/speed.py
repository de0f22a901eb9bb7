"""Tokens per second over HTTP, hloserve beside llama-server: the same file, threads and requests, in alternation."""

import json
import math
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, gguf_file
from checkpoints.sources import open_checkpoint
from model.machine import usable_threads


class Workload(NamedTuple):
    clients: int
    prompt: int
    output: int

    @property
    def counted(self) -> int:
        return self.clients * (self.prompt if self.output == 1 else self.output)


WORKLOADS = {
    "prefill": Workload(8, 100, 1),
    "decode-8": Workload(8, 2, 32),
    "decode-1": Workload(1, 2, 32),
    "mixed": Workload(8, 100, 64),
    "mixed-32": Workload(32, 100, 64),
}
MAIN_MODELS = [f"{size}-{format}" for size in ("1.7B", "135M") for format in ("q4_0", "q4_k_m", "q8_0")]


class Row(NamedTuple):
    model: str
    workload: str
    ours: float
    theirs: float
    bandwidth_share: float
    arithmetic_share: float


def build_peaks(folder: Path) -> Path:
    source = Path(__file__).with_name("peaks.cc")
    subprocess.run(["c++", "-O2", "-march=native", "-pthread", source, "-o", folder / "peaks"], check=True)
    return folder / "peaks"


def measure_peaks(program: Path, threads: int) -> dict[str, float]:
    return json.loads(subprocess.run([program, str(threads)], check=True, capture_output=True).stdout)


def least_work(file: Path, workload: Workload) -> tuple[float, float]:
    """The bytes of weights that must be read, and the multiplications by weights that must be done."""
    spec = open_checkpoint(file).spec
    sizes = {name: math.prod(weight.shape) for name, weight in spec.weights.items()}
    experts = sum(size for name, size in sizes.items() if len(spec.weights[name].shape) == 3)
    dense = sum(size for name, size in sizes.items() if name.startswith("layers")) - experts
    routing = spec.layers[0].routing
    share = routing.chosen / routing.experts if routing else 1
    # Tokens are taken to choose their experts independently and evenly.
    touched = 1 - (1 - share) ** (workload.clients * (workload.prompt if workload.output == 1 else 1))
    read = file.stat().st_size * (dense + experts * touched + sizes["embedding"]) / sum(sizes.values())
    tokens = workload.prompt + workload.output - 1
    products = tokens * (dense + experts * share) + workload.output * sizes["embedding"]
    return read * workload.output, workload.clients * products


def compare(name: str, file: Path, llama_cpp: Path, workloads: list[str], rounds: int, peaks: Path) -> list[Row]:
    threads, clients = usable_threads(), max(8, *(WORKLOADS[each].clients for each in workloads))
    rng, seconds, measured = random.Random(0), {each: ([], []) for each in workloads}, []
    sizes = ["--threads", threads, "--max-batch", clients, "--max-context", 256]
    with (
        servers.hloserve(file, *sizes, "--no-speculate") as ours,
        servers.llama_server(llama_cpp, file, threads, clients, 256) as theirs,
    ):
        for server in (ours, theirs):
            server.time_batch(servers.random_prompts(rng, clients, 8), 2)
        for round in range(rounds):
            measured.append(measure_peaks(peaks, threads))
            for each in workloads:
                prompts = servers.random_prompts(rng, *WORKLOADS[each][:2])
                for side in (round % 2, 1 - round % 2):
                    time.sleep(0.1)  # For the other's threads to stop spinning.
                    seconds[each][side].append((ours, theirs)[side].time_batch(prompts, WORKLOADS[each].output))
        memory = f"peak memory {ours.peak_bytes() / 1e9:.2f} GB against {theirs.peak_bytes() / 1e9:.2f} GB"
    bandwidth = median(each["bytes"] for each in measured)
    arithmetic = median(each["float_products" if name.endswith("f16") else "byte_products"] for each in measured)
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s, {arithmetic / 1e9:.0f} G products/s, {memory}")
    rows = []
    for each in workloads:
        own, other = map(median, seconds[each])
        read, products = least_work(file, WORKLOADS[each])
        count = WORKLOADS[each].counted
        rows.append(Row(name, each, count / own, count / other, read / own / bandwidth, products / own / arithmetic))
    return rows


def draw(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    models, workloads = (list(dict.fromkeys(row[column] for row in rows)) for column in (0, 1))
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    width = 0.8 / len(workloads)
    for index, workload in enumerate(workloads):
        ratios = [row.ours / row.theirs for row in rows if row.workload == workload]
        bars = axes.bar([x + (index + 0.5) * width - 0.4 for x in range(len(models))], ratios, width, label=workload)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(models)), xticklabels=models, ylabel="hloserve's speed / llama-server's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(workloads), frameon=False)
    figure.savefig(path, dpi=110)


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-server and llama-quantize.")],
    models: Annotated[
        list[str] | None, typer.Argument(help="Such as 1.7B-q4_0, 135M-f16, granite-q8_0 or 7B-q4_0.")
    ] = None,
    workloads: str = "prefill,decode-8,decode-1,mixed",
    rounds: int = 5,
    chart: Path | None = None,
    cache: Path = DEFAULT_CACHE,
) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        peaks = build_peaks(Path(folder))
        for name in models or MAIN_MODELS:
            rows += compare(name, gguf_file(name, llama_cpp, cache), llama_cpp, workloads.split(","), rounds, peaks)
    print(
        "\n| Model | Workload | hloserve | llama-server | Ratio | Of bandwidth | Of arithmetic |\n" + "|---" * 7 + "|"
    )
    for row in rows:
        speeds = f"{row.ours:.1f} | {row.theirs:.1f} | {row.ours / row.theirs:.2f}"
        print(f"| {row.model} | {row.workload} | {speeds} | {row.bandwidth_share:.0%} | {row.arithmetic_share:.0%} |")
    if chart:
        draw(rows, chart)


if __name__ == "__main__":
    typer.run(main)
