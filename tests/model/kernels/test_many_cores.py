"""How the CPU kernels divide their work among more threads and nodes than this machine has."""

import ctypes
import math
import mmap
import os
import sys

import jax
import numpy as np
import psutil
import pytest

from benchmarks.tracing import trace_loops
from hloserve.model import machine
from hloserve.model.kernels import numa
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets, library
from hloserve.model.kernels.interface import Projection
from hloserve.model.paging import AttentionSpec, Step, pages_for
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import PackedMatrix
from tests.model.quantised import random_matrix

many_threads = pytest.mark.parametrize("threads", [16, 48, 64])


def evenness(tasks, threads):
    """The share of the threads' time that equal tasks fill."""
    return len(tasks) / (threads * math.ceil(len(tasks) / threads))


def project(threads, x, matrices):
    linear = CpuKernels(instruction_sets()[0], threads).linear(np.int32(len(x)))
    return linear.project(x, None, list(map(Projection, matrices)))


@many_threads
@pytest.mark.parametrize(("rows", "tokens"), [(576, 256), (2048, 64), (8192, 1)])
@pytest.mark.parametrize("name", ["q4_0", "float16"])
def test_a_product_is_cut_into_enough_tasks(threads, rows, tokens, name):
    rng = np.random.default_rng(0)
    x, (matrix, _) = rng.standard_normal((tokens, 64), np.float32), random_matrix(rng, name, rows, 64)
    assert evenness(trace_loops(lambda: project(threads, x, [matrix]))[-1], threads) > 0.8
    np.testing.assert_array_equal(project(threads, x, [matrix]), project(1, x, [matrix]))


@many_threads
def test_one_client_with_few_heads_is_cut_along_its_context(threads):
    kernels, length = CpuKernels(instruction_sets()[0], threads), 16384
    spec = AttentionSpec(heads=9, kv_heads=3, head_dim=16, score_scale=0.25)
    table = np.zeros((1, pages_for(length)), np.int32)
    step = Step(np.int32(1), np.array([length - 1], np.int32), np.zeros(1, np.int32), table)
    q, k, v = (np.ones((1, heads, 16), np.float32) for heads in (9, 3, 3))
    cache = np.zeros(kernels.cache_shape(spec, 1), np.float16)
    loops = trace_loops(lambda: kernels.attention(step, spec, None)(q, k, v, cache))
    assert evenness(loops[-1], threads) == 1


@pytest.fixture
def two_nodes(monkeypatch):
    """Pretends that one processor is each of two nodes, and gives that processor."""
    if sys.platform != "linux" or not machine.numa_nodes() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux with NUMA support and two processors")
    number, cpus = machine.numa_nodes()[0]
    monkeypatch.setattr(machine, "numa_nodes", lambda: [machine.Node(number, cpus[:1])] * 2)
    yield cpus[0]
    allowed = os.sched_getaffinity(0)
    library().hloserve_pin_threads(4, 0, 1, (ctypes.c_int * len(allowed))(*allowed), len(allowed))


@pytest.mark.parametrize("name", ["q4_0", "float32"])  # Floats go two panels at a time.
def test_threads_and_the_pages_of_a_read_only_file_are_spread_over_nodes(two_nodes, tmp_path, caplog, name):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((70, 256), np.float32)
    matrices = [random_matrix(rng, name, rows, 256)[0] for rows in (224, 20, 96)]
    expected = project(4, x, matrices)
    (tmp_path / "weights").write_bytes(np.asarray(matrices[0].tiles).tobytes())
    with (tmp_path / "weights").open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    tiles = jax.device_put(mapped.reshape(matrices[0].tiles.shape), may_alias=True)
    matrices[0] = PackedMatrix(tiles, FORMATS[name], 224, 256)

    numa.spread_over_nodes(matrices, threads=4)
    if "not permitted" in caplog.text:
        pytest.skip("this container forbids move_pages")
    assert not caplog.text
    masks = [os.sched_getaffinity(thread.id) for thread in psutil.Process().threads()]
    assert masks.count({two_nodes}) == 3  # All but the caller.
    for actual, wanted in zip(project(4, x, matrices), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_refusal_to_move_pages_is_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(machine, "numa_nodes", lambda: [machine.Node(1000, [0]), machine.Node(1001, [1])])
    numa.spread_over_nodes([random_matrix(np.random.default_rng(0), "q4_0", 64, 64)[0]], threads=2)
    assert "could not be spread over the 2 NUMA nodes" in caplog.text
