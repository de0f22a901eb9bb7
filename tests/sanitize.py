"""Runs pytest with the kernels built under a sanitizer: python -m tests.sanitize address|thread [PYTEST ARGUMENTS]."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each one's flags for the compiler, its library, and its options at run time.
SANITIZERS = {
    "address": (
        # Inline checks take four times as long to compile.
        "-fsanitize=address --param=asan-instrumentation-with-call-threshold=0 -D_GLIBCXX_ASSERTIONS",
        "libasan.so",
        # Python frees little at exit, and noting a stack for each of the compiler's allocations takes most of the time.
        {"ASAN_OPTIONS": "detect_leaks=0 malloc_context_size=0 quarantine_size_mb=16"},
    ),
    "thread": (
        "-fsanitize=thread",
        "libtsan.so",
        # Python and XLA are not instrumented, so their own synchronisation is invisible and must not be judged.
        {"TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1"},
    ),
}
_PYTEST = """
import os, pathlib, sys, pytest, hloserve.model.kernels.cpu as cpu
cpu.LIBRARY = pathlib.Path(sys.argv.pop(1))
if "TSAN_OPTIONS" in os.environ:  # Every instruction set divides the work among threads in the same way.
    cpu._supported_sets = lambda every=cpu._supported_sets: every()[:1]
status = pytest.main()
assert str(cpu.LIBRARY) in open("/proc/self/maps").read(), "no test used the kernels"
sys.exit(status)
"""


def run_sanitized(sanitizer: str, folder: Path, *arguments: object) -> int:
    """Builds in `folder`, and returns pytest's exit status."""
    flags, runtime, options = SANITIZERS[sanitizer]
    settings = [
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_CXX_COMPILER=g++",
        f"-DCMAKE_CXX_FLAGS=-O1 -g1 {flags}",
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "hloserve_kernels", "--parallel", "2"], check=True)
    # The sanitizer must come first, and it needs the C++ library at start to intercept exceptions.
    preloaded = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in (runtime, "libstdc++.so")]
    # A report ends the process, so pytest must not be holding it back.
    command = [sys.executable, "-c", _PYTEST, folder / "libhloserve_kernels.so", "--capture=sys", *arguments]
    environment = os.environ | options | {"LD_PRELOAD": " ".join(preloaded)}
    # XLA's compiler is slowed too, and is not what is tested.
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    return subprocess.run(list(map(str, command)), env=environment, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(run_sanitized(sys.argv[1], ROOT / "build" / sys.argv[1], *sys.argv[2:]))
