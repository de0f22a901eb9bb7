"""Texts per second from /v1/embeddings, beside sentence-transformers on PyTorch and on ONNX, in alternation."""

import base64
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import typer

from benchmarks import servers
from hloserve.model import machine

PEER = Path(__file__).with_name("embeddings_peer.py")


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's manual, from 4 to 200 words long, evenly on a logarithmic scale."""
    words = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
    rng = random.Random(0)
    spans = ((rng.randrange(len(words) - 200), round(4 * 50 ** rng.random())) for _ in range(count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def embed(server: servers.Server, texts: list[str]) -> tuple[float, np.ndarray, int]:
    """The seconds, the vectors and the number of tokens. OpenAI's client asks for base64 too."""
    start = time.perf_counter()
    with server.post("/v1/embeddings", {"input": texts, "encoding_format": "base64", "truncate": True}) as reply:
        result = json.load(reply)
    vectors = np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in result["data"]])
    return time.perf_counter() - start, vectors, result["usage"]["total_tokens"]


def main(
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    peer_python: str = typer.Option(sys.executable, help="An interpreter that has sentence-transformers[onnx]."),
    batch_size: int = typer.Option(32, help="The peer's. This is its default."),
    export: str | None = typer.Option(None, help="A bundle of the same model, to serve from its graph as well."),
    quant: str | None = None,
    count: int = 1000,
    rounds: int = 5,
) -> None:
    texts, threads = mixed_texts(count), machine.usable_threads()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "texts.json").write_text(json.dumps(texts))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        peers = {
            backend: stack.enter_context(
                subprocess.Popen(
                    [peer_python, "-P", PEER, model, backend, str(batch_size), str(threads), folder], **pipes
                )
            )
            for backend in ("torch", "onnx")
        }
        options = ["--quant", quant] if quant else []
        sources = {"hloserve": model} | ({"hloserve, from the graph": export} if export else {})
        own = {name: stack.enter_context(servers.hloserve(source, *options)) for name, source in sources.items()}
        if not all("ready\n" in iter(peer.stdout.readline, "") for peer in peers.values()):
            raise RuntimeError("sentence-transformers did not start")
        for server in own.values():
            embed(server, texts[:64])
        seconds: dict[str, list[float]] = {name: [] for name in (*own, *peers)}
        for _ in range(rounds):
            for name, server in own.items():
                taken, vectors, tokens = embed(server, texts)
                seconds[name].append(taken)
            for backend, peer in peers.items():
                print(file=peer.stdin, flush=True)
                seconds[backend].append(float(peer.stdout.readline()))
            print("Seconds:", *(f"{name} {each[-1]:.1f}" for name, each in seconds.items()), flush=True)
        error = np.abs(vectors - np.load(folder / "torch.npy")).max()
    print(f"{count} texts, {tokens} tokens, {threads} threads; the largest difference from PyTorch is {error:.1e}")
    print("\n| | Texts per second | Range | hloserve's ratio |\n|---|---|---|---|")
    for name, each in seconds.items():
        ratio, extremes = (
            median(each) / median(seconds["hloserve"]),
            f"{count / max(each):.0f} to {count / min(each):.0f}",
        )
        print(f"| {name} | {count / median(each):.0f} | {extremes} | {ratio:.2f} |")


if __name__ == "__main__":
    typer.run(main)
