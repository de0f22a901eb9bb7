"""Tokens per second in float32 for models that hloserve exports: its server beside transformers' own batch."""

import random
import time
from statistics import median

import torch
import transformers
import typer

from benchmarks import servers
from benchmarks.workloads import WORKLOADS
from hloserve.model.machine import usable_threads


def main(models: list[str], workloads: str = "decode-8,mixed", rounds: int = 5) -> None:
    torch.set_num_threads(usable_threads())
    rng, sampling = random.Random(0), {key: each for key, each in servers.SAMPLING.items() if key != "ignore_eos"}
    print("| Model | Workload | hloserve | transformers |\n|---|---|---|---|")
    for model in models:
        peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

        def time_peer(prompts: list[list[int]], tokens: int, peer: torch.nn.Module = peer) -> float:
            ids, start = torch.tensor(prompts), time.perf_counter()
            sizes = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, pad_token_id=0, **sizes, **sampling)
            return time.perf_counter() - start

        with servers.hloserve(model, "--dtype", "float32", "--max-context", 256, "--no-speculate") as server:
            for name in workloads.split(","):
                workload, times = WORKLOADS[name], []
                for _ in range(1 + rounds):
                    prompts = servers.random_prompts(rng, workload.clients, workload.prompt)
                    own = server.time_batch(prompts, workload.output)
                    times.append((own, time_peer(prompts, workload.output)))
                    time.sleep(0.3)  # For PyTorch's threads to stop spinning.
                ours, theirs = (workload.counted / median(each) for each in zip(*times[1:], strict=True))
                print(f"| {model} | {name} | {ours:.1f} | {theirs:.1f} ({ours / theirs:.2f}) |", flush=True)


if __name__ == "__main__":
    typer.run(main)
