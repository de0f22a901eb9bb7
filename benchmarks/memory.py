"""The memory plan beside the measured peak, and Llama-2-7B at full size from a sharded checkpoint."""

import json
import random
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import typer
from safetensors.numpy import save_file

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, HUB_IDS
from hloserve.checkpoints.matching import name_in_file
from hloserve.model.families import read_config

KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
SHAPES = {
    "bare": dict(zip(KEYS, (1, 32, 1, 32, 32), strict=True)),
    "llama2-7b": dict(zip(KEYS, (32, 4096, 32, 11008, 32000), strict=True)),
}


def random_checkpoint(name: str, cache: Path) -> Path:
    """In bfloat16, in shards of 40 tensors."""
    folder = cache / name
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    family, weight_map = read_config(SHAPES[name]), {}
    shapes = [(key, weight.shape) for key, weight in family.spec().weights.items()]
    numbers = (np.random.default_rng(0).standard_normal(1_000_003) * 0.02).astype(ml_dtypes.bfloat16)
    for first in range(0, len(shapes), 40):
        shard = {
            name_in_file(key, family.weight_names): np.resize(numbers, shape)
            for key, shape in shapes[first : first + 40]
        }
        save_file(shard, folder / f"model-{first:05}.safetensors")
        weight_map |= dict.fromkeys(shard, f"model-{first:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder


def measure(label: str, bare: int, source: object, context: int, output: int, *options: object) -> None:
    """Eight clients fill the whole cache."""
    arguments = [source, "--max-batch", 8, "--max-context", context, *options]
    command = [sys.executable, "-c", "from server.cli.app import main; main()", "plan", "--json", *map(str, arguments)]
    plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    with servers.hloserve(*arguments) as server:
        seconds = server.time_batch(servers.random_prompts(random.Random(0), 8, context - output), output)
        peak = server.peak_bytes()
    sizes = " | ".join(f"{size / 1e9:.2f}" for size in (sum(plan["weights"].values()), plan["total"], peak - bare))
    error = plan["total"] / (peak - bare) - 1
    print(f"| {label} | {sizes} | {error:+.1%} | {server.seconds_to_ready:.0f} | {seconds:.0f} |")


def main(full_size: bool = True, cache: Path = DEFAULT_CACHE) -> None:
    with servers.hloserve(random_checkpoint("bare", cache)) as server:
        server.complete([1], 2)
        bare = server.peak_bytes()
    print(f"The bare process, with a model of no size: {bare / 1e9:.2f} GB\n")
    print(
        "| Model | Weights, GB | Plan | Peak above the bare process | Plan's error | Ready, s | Served, s |\n"
        + "|---" * 7
        + "|"
    )
    measure("135M bf16, 8 x 1,024", bare, HUB_IDS["135M"], 1024, 4)
    measure("1.7B q4_0, 8 x 256", bare, HUB_IDS["1.7B"], 256, 4, "--quant", "q4_0")
    if full_size:
        measure("Llama-2-7B bf16, 8 x 112", bare, random_checkpoint("llama2-7b", cache), 112, 12)
        measure("Llama-2-7B q4_0, 8 x 112", bare, random_checkpoint("llama2-7b", cache), 112, 12, "--quant", "q4_0")


if __name__ == "__main__":
    typer.run(main)
