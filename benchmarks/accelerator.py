"""Decoding speed and its share of the memory bandwidth, beside transformers in bfloat16, on whatever device is here."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Annotated

import jax
import numpy as np
import torch
import transformers
import typer

from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.spec import ModelSpec
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.placement import placed_bytes
from server import Engine
from server.doctor.speed import measure_bandwidth
from server.engine.options import Quant

PROMPT = 100
LLAMA2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


def step_bytes(spec: ModelSpec, format: str, cached_tokens: float) -> float:
    """What a decode of a dense model must read: its matrices, and a KV cache of 16 bits."""
    shapes = {name: weight.shape for name, weight in spec.weights.items() if len(weight.shape) > 1}
    if not spec.tied_embeddings:
        del shapes["embedding"]  # Only a row of it is read.
    token_bytes = math.prod((len(spec.layers), 2, spec.kv_heads, spec.head_dim, 2))
    return sum(placed_bytes(FORMATS[format], shape) for shape in shapes.values()) + cached_tokens * token_bytes


def main(
    source: Annotated[
        str, typer.Argument(help="A Hugging Face model, or 7B for Llama-2-7B with random weights.")
    ] = "7B",
    streams: str = "1,8",
    tokens: int = 128,
    rounds: int = 5,
    quant: Annotated[Quant | None, typer.Option(help="Quantise hloserve's weights.")] = None,
    bandwidth: Annotated[float | None, typer.Option(help="The device's GB/s by its data sheet.")] = None,
) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs its share.
    stream_counts = [int(count) for count in streams.split(",")]
    torch_device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        if source == "7B":
            source, config = folder, transformers.LlamaConfig(**LLAMA2_7B, max_position_embeddings=4096)
            with torch.device(torch_device):
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(torch_device)
        spec = open_checkpoint(source).spec
        sizes = {"max_batch": max(stream_counts), "max_context": PROMPT + tokens + 1}
        engine = Engine(source, quant=quant, dtype=None if quant else "bfloat16", speculate=False, **sizes)
    peak = bandwidth * 1e9 if bandwidth else measure_bandwidth(jax.devices()[0])
    rng = np.random.default_rng(0)

    def ours(prompts: np.ndarray, count: int) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: engine.generate(prompt, max_new_tokens=count, ignore_eos=True), prompts))

    def theirs(prompts: np.ndarray, count: int) -> None:
        ids = torch.tensor(prompts, device=torch_device)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        peer.generate(ids, attention_mask=torch.ones_like(ids), **settings).cpu()

    def step_seconds(generate: Callable[[np.ndarray, int], None], streams: int) -> float:
        """A long run less a run of one token, which takes the prompt's time out."""
        times = []
        for count in (1, 1 + tokens):
            prompts, start = rng.integers(spec.vocab_size, size=(streams, PROMPT)), time.perf_counter()
            generate(prompts, count)
            times.append(time.perf_counter() - start)
        return (times[1] - times[0]) / tokens

    facts = engine.facts
    print(f"hloserve on {facts.device}, {facts.kernels}; transformers on {torch_device}; {peak / 1e9:.0f} GB/s\n")
    print("| Streams | hloserve | transformers | Ratio | hloserve's share of bandwidth | transformers' |")
    print("|---" * 6 + "|")
    for count in stream_counts:
        timed = [(step_seconds(ours, count), step_seconds(theirs, count)) for _ in range(1 + rounds)]
        own, other = map(median, zip(*timed[1:], strict=True))  # The first round warms up.
        cached = count * (PROMPT + tokens / 2)
        own_share = step_bytes(spec, quant or "bfloat16", cached) / own / peak
        other_share = step_bytes(spec, "bfloat16", cached) / other / peak
        print(
            f"| {count} | {count / own:.1f} | {count / other:.1f} | {other / own:.2f} "
            f"| {own_share:.0%} | {other_share:.0%} |"
        )


if __name__ == "__main__":
    typer.run(main)
