"""Eight clients on four LoRA adapters, beside eight on a server that has none, in alternation.

    python -m benchmarks.adapters SOURCE [--quant q4_0] [--rank 16] [--rounds 5]

The adapters are random, and adapt every matrix of every layer.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.servers import Server, hloserve, random_prompts
from hloserve.checkpoints.formats.peft import CONFIG, WEIGHTS
from hloserve.checkpoints.matching import name_in_file
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.families.family import Family
from hloserve.model.spec import ModelSpec

CLIENTS, ADAPTERS = 8, 4
WORKLOADS = {"prefill, 100 in": (100, 1), "decode, 64 out": (1, 64), "100 in and 64 out": (100, 64)}


def write_adapter(folder: Path, spec: ModelSpec, rank: int, seed: int) -> Path:
    rng, tensors = np.random.default_rng(seed), {}
    for name, weight in spec.weights.items():
        if name.startswith("layers.") and len(weight.shape) == 2:
            module = "base_model.model." + name_in_file(name, Family.weight_names).removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = rng.standard_normal((rank, weight.shape[1]), np.float32) / 100
            tensors[f"{module}.lora_B.weight"] = rng.standard_normal((weight.shape[0], rank), np.float32) / 100
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def seconds(server: Server, prompts: list[list[int]], tokens: int) -> float:
    """A server without adapters takes their names for its base model's."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        list(pool.map(lambda n: server.complete(prompts[n], tokens, model=f"adapter{n % ADAPTERS}"), range(CLIENTS)))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--quant")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    spec, rng = open_checkpoint(options.source).spec, random.Random(0)
    common = [
        options.source,
        "--max-context",
        256,
        "--no-speculate",
        *(["--quant", options.quant] if options.quant else []),
    ]
    with tempfile.TemporaryDirectory() as folder:
        lora = [
            f"--lora=adapter{n}={write_adapter(Path(folder, str(n)), spec, options.rank, n)}" for n in range(ADAPTERS)
        ]
        with hloserve(*common) as base, hloserve(*common, *lora) as adapted:
            for name, (length, tokens) in WORKLOADS.items():
                times: list[list[float]] = [[], []]
                for _ in range(options.rounds):
                    prompts = random_prompts(rng, CLIENTS, length)
                    for own, server in zip(times, (base, adapted), strict=True):
                        own.append(seconds(server, prompts, tokens))
                without, with_adapters = map(statistics.median, times)
                print(
                    f"{name}: {without:.2f} s, and {with_adapters:.2f} s with adapters: {without / with_adapters:.0%}"
                )


if __name__ == "__main__":
    main()
