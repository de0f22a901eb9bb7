"""The threads, memory and NUMA nodes that this process may really use, container limits included."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_ROOT = Path("/sys/devices/system/cpu")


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
    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def numa_nodes() -> list[Node]:
    """The NUMA nodes that have a processor in the affinity mask. Empty if the system does not say."""
    nodes: dict[int, list[int]] = {}
    for cpu in _allowed_cpus():
        for link in (CPU_ROOT / f"cpu{cpu}").glob("node[0-9]*"):
            nodes.setdefault(int(link.name.removeprefix("node")), []).append(cpu)
    return [Node(number, nodes[number]) for number in sorted(nodes)]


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
