"""Perplexity and KL divergence from float32 for each format, hloserve beside llama.cpp on the same file and text."""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import torch
import transformers
import typer

from benchmarks.models import DEFAULT_CACHE, HUB_IDS, gguf_file
from checkpoints.sources import open_checkpoint
from model.machine import usable_threads
from model.paging import pages_for
from server.engine.options import Options
from server.engine.peers import find_peers
from server.engine.scheduler import Chunk, Sequence
from server.engine.startup import start_runner

CONTEXT, STEP = 512, 64
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # As llama-perplexity does, only tokens with half a context behind them.


def our_logits(file: Path, chunks: np.ndarray) -> torch.Tensor:
    options = Options(max_batch=STEP, max_context=CONTEXT)
    runner = start_runner(open_checkpoint(file), options, find_peers(options))
    sequence, scored = Sequence([], pages=list(range(pages_for(CONTEXT)))), []
    for tokens in chunks.tolist():
        parts = (Chunk(sequence, at, tokens[at : at + STEP], STEP) for at in range(0, CONTEXT, STEP))
        steps = [runner.launch([part]).logits[:STEP] for part in parts]
        scored.append(np.concatenate(steps)[SCORED])
    return torch.tensor(np.concatenate(scored))


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-perplexity and llama-quantize.")],
    size: str = "135M",
    formats: str = "f16,bf16,q8_0,q6_k,q5_k_m,q5_0,q4_k_m,q4_0",
    chunks: int = 8,
    cache: Path = DEFAULT_CACHE,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder) / "text", Path(folder) / "base"
        text.write_text(topics["specialnames"])  # A chapter of the Python Language Reference.

        def perplexity(format: str, *arguments: object) -> str:
            command = [llama_cpp / "llama-perplexity", "--model", gguf_file(f"{size}-{format}", llama_cpp, cache)]
            command += ["--ctx-size", CONTEXT, "--threads", usable_threads(), "--kl-divergence-base", base, *arguments]
            result = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
            return result.stdout + result.stderr

        perplexity("f32", "--file", text, "--chunks", chunks)
        # The file starts with a tag and three sizes, and then has the tokens that llama.cpp scored.
        tokens = np.fromfile(base, np.int32, chunks * CONTEXT, offset=20).reshape(chunks, CONTEXT)
        targets = torch.tensor(tokens[:, 1:][:, SCORED].ravel()).long()
        with torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(HUB_IDS[size], dtype=torch.float32)
            exact = torch.cat([model(torch.tensor(row)[None]).logits[0, SCORED] for row in tokens]).log_softmax(-1)
            del model
        print(f"float32 perplexity {torch.nn.functional.nll_loss(exact, targets).exp():.3f} on {len(targets)} tokens\n")
        print("| Model | Perplexity | llama.cpp's | KL divergence | llama.cpp's | Ratio |\n" + "|---" * 6 + "|")
        for format in formats.split(","):
            report = perplexity(format, "--kl-divergence")
            theirs = [float(re.findall(rf"Mean\s+{name}\s*:\s*(\S+)", report)[0]) for name in (r"PPL\(Q\)", "KLD")]
            ours = our_logits(gguf_file(f"{size}-{format}", llama_cpp, cache), tokens).log_softmax(-1)
            divergence = float((exact.exp() * (exact - ours)).sum(-1).mean())
            ratio = f"{divergence / theirs[1]:.2f}" if theirs[1] > 0 else "-"
            own = torch.nn.functional.nll_loss(ours, targets).exp()
            print(f"| {size}-{format} | {own:.3f} | {theirs[0]:.3f} | {divergence:.6f} | {theirs[1]:.6f} | {ratio} |")


if __name__ == "__main__":
    typer.run(main)
