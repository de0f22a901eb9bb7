"""What the machine can do at most, and what a workload needs at least."""

import json
import subprocess
from pathlib import Path

import gguf

from benchmarks.workloads import Workload


def build_peaks(folder: Path) -> Path:
    source = Path(__file__).with_name("peaks.cc")
    subprocess.run(["c++", "-O2", "-march=native", "-pthread", source, "-o", folder / "peaks"], check=True)
    return folder / "peaks"


def measure_peaks(program: Path, threads: int) -> dict[str, float]:
    return json.loads(subprocess.run([program, str(threads)], check=True, capture_output=True).stdout)


def arithmetic_of(format: str) -> str:
    """The peak that bounds products with weights in this format, such as q4_0, bf16 or float32."""
    if format.startswith("q"):
        return "byte_products"
    return "bfloat16_products" if format.startswith("bf") else "float_products"


def least_work(file: Path, workload: Workload) -> tuple[float, float]:
    """The bytes of weights that must be read, and the multiplications by weights that must be done."""
    reader = gguf.GGUFReader(file)
    sizes = {each.name: int(each.n_elements) for each in reader.tensors}
    experts = sum(int(each.n_elements) for each in reader.tensors if len(each.shape) == 3)
    dense = sum(size for name, size in sizes.items() if name.startswith("blk")) - experts
    counts = {key.rpartition(".")[2]: field for key, field in reader.fields.items()}
    share = counts["expert_used_count"].contents() / counts["expert_count"].contents() if experts else 1
    # Tokens are taken to choose their experts independently and evenly.
    touched = 1 - (1 - share) ** (workload.clients * (workload.prompt if workload.output == 1 else 1))
    read = file.stat().st_size * (dense + experts * touched + sizes["token_embd.weight"]) / sum(sizes.values())
    tokens = workload.prompt + workload.output - 1
    products = tokens * (dense + experts * share) + workload.output * sizes["token_embd.weight"]
    return read * workload.output, workload.clients * products
