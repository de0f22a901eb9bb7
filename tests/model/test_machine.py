import platform
import subprocess
import sys

import pytest

from hloserve.model import machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(9000, 9008), raising=False)
    return lay_out


def test_version_2_limits_apply_from_any_group_above(cgroups):
    cgroups(
        "0::/a/b",
        {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": "1000", "a/b/memory.max": "max"},
    )
    assert (machine.usable_threads(), machine.usable_memory()) == (3, 1000)


def test_version_1_limits(cgroups):
    quota = {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}
    cgroups("3:cpu,cpuacct:/docker/x\n2:memory:/docker/x", quota | {"memory/memory.limit_in_bytes": "2000"})
    assert (machine.usable_threads(), machine.usable_memory()) == (1, 2000)


def test_without_a_quota_the_affinity_mask_counts(cgroups):
    cgroups("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert machine.usable_threads() == 8


def test_numa_nodes_have_the_processors_in_the_affinity_mask(tmp_path, monkeypatch):
    for cpu, node in enumerate([2, 0, 2, 0, 1]):
        (tmp_path / f"cpu{cpu}/node{node}").mkdir(parents=True)
    monkeypatch.setattr(machine, "CPU_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {3, 2, 1, 0}, raising=False)
    assert machine.numa_nodes() == [(0, [1, 3]), (2, [0, 2])]


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a", {"a/memory.max": "400000000000", "a/memory.stat": "anon 399999000000\nfile 70\nshmem 5\nanon_thp 9"}),
        (
            "2:memory:/",
            {
                "memory/memory.limit_in_bytes": "400000000000",
                "memory/memory.stat": "rss 9\ntotal_cache 70\ntotal_rss 399999000000\ntotal_shmem 5",
            },
        ),
    ],
)
def test_free_memory_counts_the_other_processes_of_a_container_but_not_its_files(cgroups, own, files):
    cgroups(own, files)
    assert machine.free_memory() == 1_000_000 - 5


FREES_ON_THREADS = """
import concurrent.futures, threading, time, psutil
from hloserve.model import machine

def hold(_):
    buffer = b"x" * (16 << 20)
    together.wait()

machine._TRIM_SECONDS = 0.01
machine.share_one_heap()
machine.keep_returning_freed_memory()
bytes(30 << 20)  # Once so large a buffer has been freed, glibc takes smaller ones from its heaps.
together, process, deadline = threading.Barrier(3), psutil.Process(), time.monotonic() + 10
before = process.memory_info().rss
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    list(pool.map(hold, range(3)))
    while (growth := process.memory_info().rss - before) > 8 << 20:
        assert time.monotonic() < deadline, growth
        time.sleep(0.01)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries have other allocators")
def test_what_threads_have_freed_goes_back_to_the_system(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    subprocess.run([sys.executable, "-c", FREES_ON_THREADS], check=True)
