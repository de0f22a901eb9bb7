"""The time and the peak memory of `hloserve diff`, as a whole command, for one module against each of several others.

python -m benchmarks.diff LEFT RIGHT... [--rounds 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def measure(left: Path, right: Path) -> tuple[str, float, float]:
    """The verdict, the seconds and the gigabytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "hlo.diff", left, right, "--json"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return report["verdict"], time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("left", type=Path)
    parser.add_argument("rights", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Right | Verdict | Seconds | GB |\n|---|---|---|---|")
    for right in options.rights:
        verdicts, seconds, sizes = zip(*(measure(options.left, right) for _ in range(options.rounds)), strict=True)
        print(f"| {right.stem} | {verdicts[0]} | {statistics.median(seconds):.1f} | {max(sizes):.1f} |", flush=True)


if __name__ == "__main__":
    main()
