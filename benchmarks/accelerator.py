"""Tokens per second and share of memory bandwidth in bfloat16, beside transformers, on whatever device is here."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
import typer

from checkpoints.sources import open_checkpoint
from server import Engine

PROMPT = 100
LLAMA2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


def measured_bandwidth() -> float:
    """Bytes a second that a sum reads."""
    data = jnp.ones((1 << 14, 1 << (14 if jax.default_backend() == "cpu" else 16)), jnp.float32)
    total, times = jax.jit(lambda x: x.sum(axis=1)), []
    for _ in range(9):
        start = time.perf_counter()
        total(data).block_until_ready()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def main(
    source: Annotated[
        str, typer.Argument(help="A Hugging Face model, or 7B for Llama-2-7B with random weights.")
    ] = "7B",
    streams: str = "1,8",
    tokens: int = 128,
    rounds: int = 5,
    bandwidth: Annotated[float | None, typer.Option(help="The device's GB/s by its data sheet.")] = None,
) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs its share.
    counts, place = list(map(int, streams.split(","))), "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        if source == "7B":
            with torch.device(place):
                config = transformers.LlamaConfig(**LLAMA2_7B, max_position_embeddings=4096)
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                    source := folder
                )
        peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(place)
        peak = bandwidth * 1e9 if bandwidth else measured_bandwidth()
        spec = open_checkpoint(source).spec
        engine = Engine(
            source, dtype="bfloat16", max_batch=max(counts), max_context=PROMPT + tokens + 1, speculate=False
        )
    weights = sum(math.prod(weight.shape) for weight in spec.weights.values())
    weights -= spec.vocab_size * spec.hidden_size * (not spec.tied_embeddings)  # Of the embedding, a row is read.

    def ours(prompts: np.ndarray, count: int) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: engine.generate(prompt, max_new_tokens=count, ignore_eos=True), prompts))

    def theirs(prompts: np.ndarray, count: int) -> None:
        ids = torch.tensor(prompts, device=place)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        peer.generate(ids, attention_mask=torch.ones_like(ids), **settings).cpu()

    def step_seconds(side: Callable[[np.ndarray, int], None], streams: int) -> float:
        """A long run less a run of one token, which takes the prompt's time out."""
        times = []
        for count in (1, 1 + tokens):
            prompts, start = rng.integers(300, 30000, (streams, PROMPT)), time.perf_counter()
            side(prompts, count)
            times.append(time.perf_counter() - start)
        return (times[1] - times[0]) / tokens

    print(f"hloserve on {engine.facts.device}, {engine.facts.kernels}; transformers on {place}; {peak / 1e9:.0f} GB/s")
    print(
        "\n| Streams | hloserve | transformers | Ratio | hloserve's share of bandwidth | transformers' |\n"
        + "|---" * 6
        + "|"
    )
    rng = np.random.default_rng(0)
    for count in counts:
        _, *timed = ([step_seconds(side, count) for side in (ours, theirs)] for _ in range(1 + rounds))
        own, other = map(median, zip(*timed, strict=True))
        cached = count * (PROMPT + tokens / 2) * config.layers * 2 * config.kv_heads * config.head_dim
        shares = " | ".join(f"{2 * (weights + cached) / each / peak:.0%}" for each in (own, other))
        print(f"| {count} | {count / own:.1f} | {count / other:.1f} | {other / own:.2f} | {shares} |")


if __name__ == "__main__":
    typer.run(main)
