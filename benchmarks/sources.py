"""Tokens per second from two sources of one model, such as a Core ML folder and a GGUF file, in alternation."""

import random
from statistics import median

import typer

from benchmarks import servers
from benchmarks.workloads import WORKLOADS


def main(first: str, second: str, workloads: str = "prefill,decode-8,decode-1", rounds: int = 5) -> None:
    rng, options = random.Random(0), ["--max-batch", 8, "--max-context", 256, "--no-speculate"]
    with servers.hloserve(first, *options) as one, servers.hloserve(second, *options) as other:
        print(f"Ready in {one.seconds_to_ready:.0f} s and {other.seconds_to_ready:.0f} s")
        print("\n| Workload | First | Second | Ratio |\n|---|---|---|---|")
        for name in workloads.split(","):
            clients, prompt, output = workload = WORKLOADS[name]
            batches = (servers.random_prompts(rng, clients, prompt) for _ in range(rounds))
            seconds = ([server.time_batch(prompts, output) for server in (one, other)] for prompts in batches)
            own, theirs = (workload.counted / median(each) for each in zip(*seconds, strict=True))
            print(f"| {name} | {own:.1f} | {theirs:.1f} | {own / theirs:.2f} |")


if __name__ == "__main__":
    typer.run(main)
