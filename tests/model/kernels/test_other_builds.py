"""The kernels built for other processors and run under emulation or a model, and built with AddressSanitizer."""

import ctypes
import math
import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from hloserve.model.kernels.cpu import instruction_sets
from hloserve.model.weights.coded import pack_codes
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import pack_tiles
from tests.model.kernels.modelled import MODELLED_SETS, write_modelled_sources
from tests.model.quantised import product_error, random_tensor, through_q8_0

ROOT = Path(__file__).parents[3]
ARM = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++")


class Processor(NamedTuple):
    isa: str
    emulator: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    faster_sets: tuple[str, ...] = ()  # That an emulated processor must be found to have.


PROCESSORS = {
    "this": Processor(next(iter(instruction_sets()), "portable")),
    "arm with bf16": Processor("neon_bf16", ("qemu-aarch64", "-cpu", "max"), ARM),
    "arm with i8mm": Processor("neon_i8mm", ("qemu-aarch64", "-cpu", "max"), ARM, ("neon_bf16",)),
    "neoverse-n1": Processor("neon_dot", ("qemu-aarch64", "-cpu", "neoverse-n1"), ARM),
    "cortex-a72": Processor("portable", ("qemu-aarch64", "-cpu", "cortex-a72"), ARM),
    "haswell": Processor("avx2", ("qemu-x86_64", "-cpu", "Haswell")),
    "nehalem": Processor("portable", ("qemu-x86_64", "-cpu", "Nehalem")),
}


def require(*programs):
    if platform.system() != "Linux" or (missing := [each for each in programs if not shutil.which(each)]):
        pytest.skip(
            f"needs Linux with {', '.join(programs)}" if platform.system() != "Linux" else f"needs {missing[0]}"
        )


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @cache
    def make(target, *options, source=ROOT):
        folder = tmp_path_factory.mktemp("build")
        python = f"-DPython_EXECUTABLE={sys.executable}"
        subprocess.run(["cmake", "-S", source, "-B", folder, python, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--target", target, "--parallel", "2"], check=True)
        return folder

    return make


@pytest.fixture(params=PROCESSORS)
def processor(request):
    return PROCESSORS[request.param]


@pytest.fixture
def run_tiles(processor, build):
    isa, emulator, options, faster_sets = processor
    if emulator and platform.machine() != "x86_64":
        pytest.skip("other processors are emulated on x86-64")
    require("cmake", *emulator[:1], *["aarch64-linux-gnu-g++"] * (options == ARM))
    program = build("run_tiles", "-DCMAKE_BUILD_TYPE=Release", "-DHLOSERVE_TILE_RUNNER=ON", *options) / "run_tiles"

    def run(arguments, arrays):
        data = b"".join(array.tobytes() for array in arrays)
        result = subprocess.run([*emulator, program, isa, *map(str, arguments)], input=data, capture_output=True)
        assert result.returncode == 0, result.stderr
        found = [line for line in result.stderr.decode().splitlines() if not line.startswith("qemu")]
        assert not emulator or found[: found.index(isa)] == list(faster_sets)
        return np.frombuffer(result.stdout, np.float32)

    return run


def test_linear(run_tiles, processor):
    rng = np.random.default_rng(0)
    for name, format in FORMATS.items():
        tensor, weights = random_tensor(rng, name, 96, 3 * format.columns)
        norm, x = rng.random(3 * format.columns, np.float32), rng.standard_normal((59, 3 * format.columns), "f")
        results = [
            run_tiles(["linear", format.code, 3, tokens], [pack_tiles(tensor), norm, x[:tokens]]).reshape(2, -1)
            for tokens in (59, 39, 32, 21, 7, 1)
        ]
        products, gated = results[0]
        expected = (x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * norm @ weights.T).ravel()
        error = np.linalg.norm(products - expected) / np.linalg.norm(expected)
        assert error < product_error(name, processor.isa) / 2 + 1e-6, name
        np.testing.assert_allclose(gated, products**2 / (1 + np.exp(-products)), rtol=2e-6)
        for fewer, _ in results[1:]:
            np.testing.assert_array_equal(fewer, products[: len(fewer)], err_msg=name)


def test_attention(run_tiles):
    caches = ["float32", "float16", "q8_0"]
    cases = [("float32", 16, 1), ("float32", 80, 49), ("float16", 64, 33), ("float16", 48, 47), ("q8_0", 96, 70)]
    for name, width, tokens in cases:
        q, k, v = np.random.default_rng(0).standard_normal((3, tokens, width), np.float32) / 2
        mixed = run_tiles(["attention", caches.index(name), width, tokens], [q, k, v]).reshape(tokens, width)
        if name == "q8_0":
            q, k, v = through_q8_0(q, np.float32), through_q8_0(k), through_q8_0(v)
        else:
            k, v = (x.astype(name).astype(float) for x in (k, v))
        weights = np.tril(np.exp(q @ k.T))
        np.testing.assert_allclose(mixed, weights / weights.sum(axis=1, keepdims=True) @ v, atol=5e-6)


def test_many_rows(run_tiles):
    rng = np.random.default_rng(0)
    x, tables = rng.standard_normal((23, 80), np.float32), rng.standard_normal((4, 4), np.float32) / 9
    codes = rng.integers(0, 4, (50, 80), np.uint8)
    weight = np.take_along_axis(tables.repeat(16, axis=0)[:50], codes, 1)
    normed = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    expected = normed @ weight.T * (1 + np.vectorize(math.erf)(normed @ weight.T / 2**0.5)) / 2
    coded = pack_codes(codes, tables)
    for storage, arrays in enumerate([[coded.words, coded.tables], [weight], [weight.T]], 1):  # As Storage counts them.
        out, mixed = run_tiles(["many", storage, 80, 23], [*arrays, x]).reshape(2, 23, 50)
        np.testing.assert_allclose(out, expected, atol=5e-6)
        weights = np.exp(0.1 * out.astype(float) @ out.T)
        np.testing.assert_allclose(mixed, weights / weights.sum(axis=1, keepdims=True) @ out, atol=5e-6)


def run_tests_with(library, chosen, names, **environment):
    """Runs some of the tests in this folder on another build of the library."""
    script = (
        f"import pathlib, sys, pytest, hloserve.model.kernels.cpu as cpu; cpu.LIBRARY = pathlib.Path({str(library)!r});"
        "code = pytest.main(); assert str(cpu.LIBRARY) in open('/proc/self/maps').read(); sys.exit(code)"
    )
    tests = map(Path(__file__).with_name, names)
    command = [sys.executable, "-c", script, "-q", "--noconftest", "-p", "no:cacheprovider", "-k", chosen, *tests]
    result = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in instruction_sets(), reason="the model needs AVX2")
def test_the_handlers_on_the_modelled_sets(build, tmp_path):
    require("cmake", "g++")
    options = "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_CXX_FLAGS=-O2 -Wno-psabi"
    library = build("hloserve_kernels", *options, source=write_modelled_sources(tmp_path)) / "libhloserve_kernels.so"
    (isa_name := ctypes.CDLL(library).hloserve_isa_name).restype = ctypes.c_char_p
    assert tuple(isa_name(index).decode() for index in range(len(MODELLED_SETS))) == MODELLED_SETS
    names = [each.name for each in Path(__file__).parent.glob("test_*.py") if each != Path(__file__)]
    run_tests_with(library, " or ".join(MODELLED_SETS), names)


@pytest.mark.slow
def test_the_handlers_under_address_sanitizer(build):
    require("cmake", "g++")
    as_calls = "--param=asan-instrumentation-with-call-threshold=0"  # Inline checks take four times as long to compile.
    flags = f"-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address {as_calls} -D_GLIBCXX_ASSERTIONS"
    library = build("hloserve_kernels", "-DCMAKE_CXX_COMPILER=g++", flags) / "libhloserve_kernels.so"
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    chosen = (
        "(twin or slabs or chunking or share or definition or windows or strides or codes)"
        " and not (plain or xla_linear)"
    )
    names = ["test_cpu_linear.py", "test_experts.py", "test_paged_attention.py", "test_many_rows.py"]
    run_tests_with(library, chosen, names, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
