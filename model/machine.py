"""The threads, memory and NUMA nodes that this process may really use, container limits included."""

import ctypes
import gc
import math
import os
import re
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_ROOT = Path("/sys/devices/system/cpu")

_MEMORY_LIMITS = ("", "memory.max"), ("memory", "memory.limit_in_bytes")  # Of control groups, in versions 2 and 1.
_HELD_IN_GROUP = {
    "": re.compile(r"^(?:anon|shmem) (\d+)", re.M),
    "memory": re.compile(r"^total_(?:rss|shmem) (\d+)", re.M),
}
_CODE_BYTES = 256 << 20  # Of mapped files, so much is taken for the libraries, whose pages are needed again at once.
_M_ARENA_MAX = -8  # From glibc's malloc.h.
_TRIM_SECONDS = 1  # A page that is given back must be faulted in again, which this keeps rare.

# How the system, C++, XLA and PyO3 word an allocation that failed.
_FAILED_ALLOCATION = re.compile("cannot allocate memory|bad_alloc|out of memory|PyObject pointer is null", re.I)
# How threads, imports and Python's calls fail when the address space is full. Without a limit the cause is another.
_FAILED_MAPPING = re.compile("can't start new thread|failed to map segment|without (exception set|setting an exc)")


class Node(NamedTuple):
    """A NUMA node, with those of its processors that this process may use."""

    number: int
    cpus: list[int]


def usable_threads() -> int:
    """One for each core in the affinity mask (a second thread on a core only competes), within the CPU quota."""
    siblings = [CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list" for cpu in _allowed_cpus()]
    cores = len({path.read_text() if path.exists() else path for path in siblings})
    limits = [*map(str.split, _cgroup_values("", "cpu.max"))]
    limits += map(list, zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us")))  # noqa: B905
    quotas = [max(1, math.floor(int(quota) / int(period))) for quota, period in limits if quota.isdigit()]
    return min([cores, *quotas])


def usable_memory() -> int:
    groups = [int(limit) for each in _MEMORY_LIMITS for limit in _cgroup_values(*each) if limit.isdigit()]
    return min([psutil.virtual_memory().total, *groups, *_mapping_limits().values()])


def free_memory() -> int:
    """The bytes that this process can still take. Pages of files count as free, since the system can drop them."""
    own = psutil.Process().memory_info()
    resident = own.rss - max(0, getattr(own, "shared", 0) - _CODE_BYTES)
    mapped = {"-v": own.vms, "-d": getattr(own, "data", 0)}
    rooms = [usable_memory() - resident, psutil.virtual_memory().available + psutil.swap_memory().free]
    rooms += [limit - mapped[flag] for flag, limit in _mapping_limits().items()]
    for controller, name in _MEMORY_LIMITS:  # Other processes in the container, such as replicas, count here.
        groups = zip(_cgroup_values(controller, name), _cgroup_values(controller, "memory.stat"), strict=False)
        for limit, statistics in groups:
            if limit.isdigit():
                rooms.append(int(limit) - sum(map(int, _HELD_IN_GROUP[controller].findall(statistics))))
    return min(rooms)


def return_freed_memory() -> None:
    """Gives the system back what is held only by Python's cycles, or by the C library for later use."""
    gc.collect()
    if trim := _malloc_trim():
        trim(0)


def share_one_heap() -> None:
    """Has the threads that start from now on allocate from one heap, unless MALLOC_ARENA_MAX says otherwise.

    glibc gives threads heaps of their own, and keeps up to 64 MiB at the end of each that not even a trim returns. A
    server would creep up to the sum of their peaks. A lower threshold would have each run fault its buffers in anew.
    """
    if _malloc_trim() and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def keep_returning_freed_memory() -> None:
    """Starts a thread that regularly gives the system back what the C library holds for later use."""

    def run(trim: Callable[[int], int]) -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            trim(0)

    if trim := _malloc_trim():
        threading.Thread(target=run, args=(trim,), name="hloserve-trim", daemon=True).start()


def out_of_memory(error: BaseException) -> str | None:
    """The message for an error that comes from a failed allocation, directly or through its causes. Otherwise None."""
    if error.__cause__:  # The first error decides. A later one only interprets it, and may quote the user's text.
        return out_of_memory(error.__cause__)
    limits, text = _mapping_limits(), str(error).strip().partition("\n")[0]
    is_worded_so = _FAILED_ALLOCATION.search(text) or (limits and _FAILED_MAPPING.search(text))
    is_about_input = isinstance(error, ValueError) and not text.startswith("RESOURCE_EXHAUSTED")  # Which is JAX's.
    if not isinstance(error, MemoryError) and (is_about_input or not is_worded_so):
        return None
    advice = [f"`ulimit {flag}` allows only {size >> 20:,} MiB" for flag, size in limits.items()]
    cure = " and ".join(advice) or "free some, or use a smaller model, batch or context"
    return f"out of memory ({text[:200] or type(error).__name__}); {cure}"


def numa_nodes() -> list[Node]:
    """The NUMA nodes that have a processor in the affinity mask. Empty if the system does not say."""
    nodes: dict[int, list[int]] = {}
    for cpu in _allowed_cpus():
        for link in (CPU_ROOT / f"cpu{cpu}").glob("node[0-9]*"):
            nodes.setdefault(int(link.name.removeprefix("node")), []).append(cpu)
    return [Node(number, nodes[number]) for number in sorted(nodes)]


def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def _mapping_limits() -> dict[str, int]:
    """The limits that are set on the bytes that this process may map, by their option of `ulimit`."""
    limits = {"-v": resource.getrlimit(resource.RLIMIT_AS), "-d": resource.getrlimit(resource.RLIMIT_DATA)}
    return {flag: soft for flag, (soft, _) in limits.items() if soft != resource.RLIM_INFINITY}


def _allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _cgroup_values(controller: str, name: str) -> list[str]:
    """The setting in this process's control group and in each one above it. Version 2 names no controller."""
    values = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            files = [CGROUP_ROOT / controller / folder / name for folder in (own, *own.parents)]
            values += [file.read_text().strip() for file in files if file.exists()]
    return values
