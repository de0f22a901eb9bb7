"""A q8_0 KV cache beside a float16 one, at a context of 4,096 tokens."""

import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import typer
from scipy.special import log_softmax

from benchmarks.steps import CONTEXT, StepKind, cache_bytes_per_token, seconds, start, step_of
from hloserve.model.machine import usable_threads
from hloserve.model.paging import pages_for
from server.engine.scheduling.scheduler import Chunk, Sequence

STEP = 64
STEPS = {
    "decode, 1 client": StepKind(1, 1, CONTEXT - 1),
    "decode, 8 clients": StepKind(8, 1, CONTEXT - 1),
    "the prompt's last 64 tokens": StepKind(1, STEP, CONTEXT - STEP),
}
app = typer.Typer(help=__doc__)


@app.command()
def speed(file: Path, rounds: int = 15) -> None:
    """Times single steps with each cache, in alternation."""
    runners = start(file), start(file, kv_cache="q8_0")
    print("| | float16 | q8_0 | Ratio |\n" + "|---" * 4 + "|")
    wide, narrow = map(cache_bytes_per_token, runners)
    print(f"| bytes for a token | {wide:,.0f} | {narrow:,.0f} | {wide / narrow:.2f} |")
    for name, kind in STEPS.items():
        steps = [step_of(runner, kind) for runner in runners]
        times = [[seconds(step) for step in steps] for _ in range(rounds)]
        wide, narrow = (statistics.median(each) * 1e3 for each in zip(*times, strict=True))
        print(f"| {name}, ms | {wide:.1f} | {narrow:.1f} | {wide / narrow:.2f} |")


@app.command()
def quality(file: Path, llama_cpp: Annotated[Path, typer.Option(help="The folder of llama-perplexity.")]) -> None:
    """Each runtime's KL divergence with a q8_0 cache from its own results with float16, in the text's second half."""
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder) / "text", Path(folder) / "base"
        text.write_text(topics["specialnames"])  # A chapter of the Python Language Reference.

        def perplexity(*arguments: object) -> str:
            command = [llama_cpp / "llama-perplexity", "--model", file, "--ctx-size", CONTEXT, "--flash-attn", "on"]
            command += ["--threads", usable_threads(), "--kl-divergence-base", base, *arguments]
            result = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
            return result.stdout + result.stderr

        perplexity("--file", text, "--chunks", 1)
        report = perplexity("--kl-divergence", "--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
        # The file starts with a tag and three sizes, and then has the tokens that llama.cpp scored.
        tokens = np.fromfile(base, np.int32, CONTEXT, offset=20).tolist()
    theirs = float(re.findall(r"Mean\s+KLD\s*:\s*(\S+)", report)[0])
    print(f"KL divergence: hloserve {our_divergence(file, tokens):.6f}, llama.cpp {theirs:.6f}")


def our_divergence(file: Path, tokens: list[int]) -> float:
    runners = start(file, max_batch=STEP), start(file, max_batch=STEP, kv_cache="q8_0")
    sequence, divergences = Sequence([], pages=list(range(pages_for(CONTEXT)))), []
    for at in range(0, CONTEXT, STEP):
        is_scored = at >= CONTEXT // 2
        chunk = Chunk(sequence, at, tokens[at : at + STEP], STEP if is_scored else 0)
        logits = [np.array(runner.launch([chunk]).logits[:STEP]) for runner in runners]
        if is_scored:
            wide, narrow = (log_softmax(each.astype(float), axis=1) for each in logits)
            divergences.append((np.exp(wide) * (wide - narrow)).sum(axis=1))
    return float(np.mean(divergences))


if __name__ == "__main__":
    app()
