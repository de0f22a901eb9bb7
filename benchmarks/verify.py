"""Times the whole `verify` command on some dumps: python -m benchmarks.verify FILE... [--runs N]"""

import argparse
import os
import statistics
import subprocess
import sys
import time


def run_once(file):
    """Seconds, those of them that the operating system took, and the peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-P", "-m", "hlo.verify", file], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status):
        sys.exit(f"{file} did not match")
    return time.perf_counter() - start, usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for file in options.files:
        runs = [run_once(file) for _ in range(options.runs)]
        seconds, system, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"{file}: {seconds:.1f} s ({system:.1f} s in the system), {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
