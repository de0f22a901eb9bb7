"""A chat stream and bulk embedding in one server: each one's speed alone, and while the other runs."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import typer

from benchmarks import servers
from benchmarks.embeddings import embed, mixed_texts
from benchmarks.models import HUB_IDS

TOKENS = 100


def stream(server: servers.Server) -> tuple[float, float]:
    """Tokens per second, and the longest pause between two."""
    gaps = np.diff(list(server.token_times([300, 400, 500], TOKENS)))
    return 1 / gaps.mean(), gaps.max()


def main(rounds: int = 3) -> None:
    texts, results = mixed_texts(200), []
    sources = HUB_IDS["135M"], "sentence-transformers/all-MiniLM-L6-v2"
    with servers.hloserve(*sources, "--no-speculate") as server, ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            chat_alone, seconds_alone = stream(server), embed(server, texts)[0]
            bulk, beside = pool.submit(embed, server, texts), []
            time.sleep(0.1)
            while not bulk.done():
                beside.append(stream(server))
            results.append((*chat_alone, *beside[0], len(texts) / seconds_alone, len(texts) / bulk.result()[0]))
    alone, pause, shared, shared_pause, texts_alone, texts_shared = map(median, zip(*results, strict=True))
    print("| | Alone | Together |\n|---|---|---|")
    print(f"| Chat, tokens per second | {alone:.0f} | {shared:.0f} |")
    print(f"| Chat, longest pause in ms | {1000 * pause:.0f} | {1000 * shared_pause:.0f} |")
    print(f"| Embedding, texts per second | {texts_alone:.0f} | {texts_shared:.0f} |")


if __name__ == "__main__":
    typer.run(main)
