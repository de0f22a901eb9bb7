"""The doctor's steps, in order. A step that fails becomes a problem in the report, and the next one still runs."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import jax

from hlo.command import Platform
from hlo.ir.xla import first_line
from model.devices import device_memory, device_name, platform_of
from model.errors import InputError
from model.kernels.xla import XlaKernels
from model.weights.formats import FORMATS
from server.doctor.kernels import check_every_kernel
from server.doctor.report import DeviceInfo, KernelResult, Report
from server.doctor.speed import measure_bandwidth, measure_speed
from server.engine.options import Options
from server.engine.peers import find_peers
from server.engine.startup import choose_kernels

_PACKAGES = ("hloserve", "jax", "jaxlib", "flax", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_CPU_INFO = Path("/proc/cpuinfo")
_TIMED_FORMATS = ("bfloat16", "q4_0")


def examine_machine(asked: Platform | None, threads: int | None) -> Report:
    """Kernels and speed are those of the first device, which is the one that `serve` would take."""
    report, options = Report(_versions(), _system()), Options(device=asked, threads=threads)
    try:
        (device,) = find_peers(options).devices
    except InputError as error:
        report.problems.append(str(error))
        return report
    report.devices = [DeviceInfo(_describe(each), device_memory(each)) for each in device.client.local_devices()]
    if device.platform == "cpu":
        report.devices = report.devices[:1]  # Any others are the same processor.
        if not asked and _NVIDIA_DRIVER.exists():
            report.problems.append(
                "there is an NVIDIA driver, but JAX finds no GPU: install hloserve with its `cuda` extra, "
                "or pass --device cpu"
            )

    with _reporting(report, "loading the kernels"):
        kernels = choose_kernels(platform_of(device), options)
        report.kernels = kernels.name
    if not report.kernels:
        return report
    if type(kernels) is XlaKernels:
        report.problems.append("the CPU kernels were not built: install a C++ compiler, and reinstall hloserve")
    else:
        with _reporting(report, "checking the kernels"):
            for case, check in check_every_kernel(kernels, device):
                report.checks.append(KernelResult(case.kernel, case.format, check.error, check.passed))
                if not check.passed:
                    report.problems.append(f"the kernel for {case.kernel} in {case.format} {check.problem}")

    with _reporting(report, "measuring the bandwidth"):
        report.bandwidth = measure_bandwidth(device)
    if report.problems:  # The speed would be that of a fallback.
        return report
    for name in _TIMED_FORMATS:
        with _reporting(report, f"running a model in {name}"):
            speed, used = measure_speed(device, FORMATS[name], threads)
            report.speeds.append(speed)
            if used != kernels.name:
                report.problems.append(f"a model in {name} fell back to {used}")
    return report


@contextmanager
def _reporting(report: Report, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A broken installation may fail in any way.
        report.problems.append(f"{action} failed: {first_line(error) or type(error).__name__}")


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
