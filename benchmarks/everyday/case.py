"""One line of the table, and how its two sides are timed."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.models import gguf_file

_REST = 0.05  # Seconds before each turn, for the threads of the last one to stop spinning.


class Setup(NamedTuple):
    """What the cases are given."""

    llama_cpp: Path
    cache: Path
    scratch: Path
    modules: list[Path]
    dumps: list[Path]

    def gguf(self, name: str) -> Path:
        return gguf_file(name, self.llama_cpp, self.cache)


class Case(NamedTuple):
    """A job and its yardstick. Each side takes the number of the round, so that no round repeats another's prompts."""

    name: str
    ours: Callable[[int], object]
    against: str
    theirs: Callable[[int], object]


def measure(case: Case, rounds: int, patience: float) -> str:
    """A row of medians. The sides alternate, and no round starts after `patience` seconds."""
    times: tuple[list[float], list[float]] = [], []
    deadline = time.perf_counter() + patience
    for round in range(rounds):
        for side, own in [*zip((case.ours, case.theirs), times, strict=True)][:: (-1) ** round]:
            time.sleep(_REST)
            start = time.perf_counter()
            side(round)
            own.append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    ours, theirs = map(median, times)
    return f"| {case.name} | {_show(ours)} | {case.against} | {_show(theirs)} | {ours / theirs:.2f} | {len(times[0])} |"


def _show(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
