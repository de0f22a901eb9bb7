"""What the machine can do at most, and what a workload needs at least."""

import json
import math
import subprocess
from pathlib import Path

from benchmarks.workloads import Workload
from checkpoints.sources import open_checkpoint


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
