"""The doctor's parts, in order. One that fails becomes a problem in the report, and the next one still runs."""

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax

from hlo.ir.xla import first_line
from hloserve.model.devices import device_memory, device_name
from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.formats import FORMATS
from server.doctor import comparisons
from server.doctor.isolation import run_isolated
from server.doctor.kernels import check_every_kernel
from server.doctor.report import DeviceInfo, KernelResult, Report
from server.doctor.speed import measure_bandwidth, time_model
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.engine.startup.start import kernels_for

_PACKAGES = ("hloserve", "jax", "jaxlib", "flax", "jax-cuda12-plugin", "jax-cuda13-plugin", "triton", "libtpu")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_CPU_INFO = Path("/proc/cpuinfo")
_TIMED_FORMATS = ("bfloat16", "q4_0")
# In a full examination. One part that hangs leaves the others their time.
_SECONDS_IN_ALL, _SECONDS_FOR_A_PART = 470, 200


class Part(NamedTuple):
    """One part of the examination. `run` adds what it finds to the report."""

    action: str
    run: Callable[[Report, jax.Device, Options], None]


def examine_machine(options: Options) -> Report:
    """Kernels and speed are those of the first device, which is the one that `serve` would take."""
    report = Report(_versions(), _system())
    for part in _parts(is_full=False):
        _run(part, options, report)
        if not report.kernels or (report.problems and report.bandwidth):  # The speed would be that of a fallback.
            break
    return report


def examine_fully(options: Options, announce: Callable[[str], None]) -> Report:
    """Each part has a process of its own, since a bad kernel or driver may crash or hang it."""
    report, deadline = Report(_versions(), _system()), time.monotonic() + _SECONDS_IN_ALL
    for part in _parts(is_full=True):
        announce(part.action)
        started = time.monotonic()
        try:
            report = run_isolated(partial(_run, part, options, report), min(_SECONDS_FOR_A_PART, deadline - started))
        except ChildProcessError as error:
            report.problems.append(f"{part.action} {error}")
        report.seconds[part.action] = round(time.monotonic() - started, 1)
        if not report.devices:
            break
    return report


def _parts(*, is_full: bool) -> Iterator[Part]:
    yield Part("loading the kernels", _find_kernels)
    yield Part("checking the kernels", _check_kernels)
    yield Part("measuring the bandwidth", _measure_bandwidth)
    if is_full:
        yield Part("serving a family", comparisons.serve_family)
        yield Part("serving a graph", comparisons.serve_graph)
        yield Part("running a tuned module", comparisons.run_module)
    for name in _TIMED_FORMATS:
        yield Part(f"running a model in {name}", partial(time_model, format=FORMATS[name], is_full=is_full))


def _run(part: Part, options: Options, report: Report) -> Report:
    try:
        (device,) = find_peers(options).devices
    except InputError as error:
        report.problems.append(str(error))
        return report
    try:
        part.run(report, device, options)
    except Exception as error:  # A broken installation may fail in any way.
        report.problems.append(f"{part.action} failed: {first_line(error) or type(error).__name__}")
    return report


def _find_kernels(report: Report, device: jax.Device, options: Options) -> None:
    report.devices = [DeviceInfo(_describe(each), device_memory(each)) for each in device.client.local_devices()]
    if device.platform == "cpu":
        report.devices = report.devices[:1]  # Any others are the same processor.
        if not options.device and _NVIDIA_DRIVER.exists():
            report.problems.append(
                "there is an NVIDIA driver, but JAX finds no GPU: install hloserve with its `cuda` or `cuda13` extra, "
                "or pass --device cpu"
            )
    report.kernels = kernels_for(device, options).name


def _check_kernels(report: Report, device: jax.Device, options: Options) -> None:
    if type(kernels := kernels_for(device, options)) is XlaKernels:
        report.problems.append("the CPU kernels were not built: install a C++ compiler, and reinstall hloserve")
        return
    for case, check in check_every_kernel(kernels, device):
        report.checks.append(KernelResult(case.kernel, case.format, check.error, check.passed))
        if not check.passed:
            report.problems.append(f"the kernel for {case.kernel} in {case.format} {check.problem}")


def _measure_bandwidth(report: Report, device: jax.Device, _: Options) -> None:
    report.bandwidth = measure_bandwidth(device)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _system() -> str:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{platform.system()} {platform.release()} on {next(names, platform.machine())}"


def _describe(device: jax.Device) -> str:
    capability = getattr(device, "compute_capability", None)
    return f"{device_name(device)} of compute capability {capability}" if capability else device_name(device)
