"""What a draft model gains on ordinary chat and code prompts, beside llama-server with the same draft.

Each server answers the same requests over HTTP, in alternation. A speed is the tokens generated over the time until
the last answer, prompts included. Prompt lookup is on in hloserve, with and without the draft.
"""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import gguf
import numpy as np
import typer

from benchmarks import servers
from benchmarks.models import DEFAULT_CACHE, HUB_IDS, gguf_file
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.machine import usable_threads

CONTEXT = 512
QUESTIONS = [  # Chat and code by turns.
    "Explain to a curious teenager why the sky is blue.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "I have a job interview tomorrow and I am nervous. How should I prepare?",
    "Write a JavaScript function that debounces another function, and show how to use it.",
    "What are the advantages and drawbacks of nuclear power?",
    "Write a SQL query that finds each customer's most recent order, and explain it.",
    "Plan a weekend in Rome for a family with two small children.",
    "Implement a stack in C with push and pop.",
]


class Case(NamedTuple):
    clients: int
    temperature: float
    is_useless: bool = False  # Whether the draft's predictions are noise.


CASES = {
    "greedy": Case(1, 0.0),
    "sampled": Case(1, 0.7),
    "batch": Case(8, 0.0),
    "useless": Case(1, 0.0, is_useless=True),
}


def chat_prompts(size: str) -> list[list[int]]:
    """The questions in SmolLM2's chat format, with its default system message."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    tokenizer = open_checkpoint(HUB_IDS[size]).tokenizer
    turns = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    return [tokenizer.encode(turns.format(system, question), add_special_tokens=False) for question in QUESTIONS]


def scrambled_copy(draft: Path, folder: Path) -> Path:
    """The same model with its embedding's rows shuffled: it costs as much, and predicts nothing."""
    copy = Path(shutil.copy(draft, folder / "useless.gguf"))
    embedding = next(each for each in gguf.GGUFReader(copy, "r+").tensors if each.name == "token_embd.weight")
    embedding.data[:] = np.random.default_rng(0).permutation(np.array(embedding.data))
    return copy


class Answers(NamedTuple):
    texts: list[str]
    tokens: int
    seconds: float


def ask(server: servers.Server, prompts: Sequence[list[int]], tokens: int, temperature: float, seed: int) -> Answers:
    """Sends the prompts at once. Only the temperature shapes the distribution."""

    def complete(prompt: list[int]) -> dict:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": temperature,
            "seed": seed,
            "top_k": 0,
            "top_p": 1,
        }
        with server.post("/v1/completions", body) as reply:
            return json.load(reply)

    time.sleep(0.1)  # For the last server's threads to stop spinning.
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        replies = list(pool.map(complete, prompts))
        seconds = time.perf_counter() - start
    texts = [each["choices"][0]["text"] for each in replies]
    return Answers(texts, sum(each["usage"]["completion_tokens"] for each in replies), seconds)


def measure(
    sides: Sequence[servers.Server], case: Case, prompts: list[list[int]], tokens: int, rounds: int
) -> list[float]:
    """Each side's median tokens per second. The first two sides are hloserve without and with the draft."""
    speeds: list[list[float]] = [[] for _ in sides]
    for round in range(rounds):
        answers: list[list[Answers]] = [[] for _ in sides]
        for turn, first in enumerate(range(0, len(prompts), case.clients), round):
            for side in np.roll(range(len(sides)), turn):
                batch = prompts[first : first + case.clients]
                answers[side].append(ask(sides[side], batch, tokens, case.temperature, seed=round))
        if [each.texts for each in answers[0]] != [each.texts for each in answers[1]]:
            raise RuntimeError("the draft model changed hloserve's output")
        for speed, own in zip(speeds, answers, strict=True):
            speed.append(sum(each.tokens for each in own) / sum(each.seconds for each in own))
    return list(map(median, speeds))


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-server and llama-quantize.")],
    model: str = "1.7B-q8_0",
    draft: str = "135M-q8_0",
    cases: str = ",".join(CASES),
    prompts: Annotated[int, typer.Option(min=1, max=len(QUESTIONS), help="How many one client sends.")] = 8,
    tokens: int = 128,
    rounds: int = 5,
    peer: Annotated[bool, typer.Option(help="Measure llama-server too.")] = True,
    cache: Path = DEFAULT_CACHE,
) -> None:
    file, threads, asked = gguf_file(model, llama_cpp, cache), usable_threads(), chat_prompts(model.partition("-")[0])
    print("| Case | Without a draft | With it | Ratio | llama-server with it | Ratio |\n" + "|---" * 6 + "|")
    for name in cases.split(","):
        case, own_draft = CASES[name], gguf_file(draft, llama_cpp, cache)
        with contextlib.ExitStack() as stack:
            if case.is_useless:
                own_draft = scrambled_copy(own_draft, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            ours = [file, "--threads", threads, "--max-batch", 8, "--max-context", CONTEXT]
            starts = [servers.hloserve(*ours), servers.hloserve(*ours, "--draft", own_draft)]
            if peer:
                drafting = ["--spec-type", "draft-simple", "--model-draft", own_draft]
                starts.append(servers.llama_server(llama_cpp, file, threads, case.clients, CONTEXT, *drafting))
            sides = list(map(stack.enter_context, starts))
            for side in sides:  # This also caches the system message.
                ask(side, [asked[0][:24]], 2, 0.0, seed=0)
            plain, drafted, *theirs = measure(sides, case, asked[: max(prompts, case.clients)], tokens, rounds)
        beside = f"{theirs[0]:.1f} | {drafted / theirs[0]:.2f}" if theirs else " | "
        print(f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} | {beside} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
