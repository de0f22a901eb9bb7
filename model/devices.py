"""Finds the devices to run on."""

import contextlib
from collections.abc import Sequence

import jax

from hloserve.model import machine
from hloserve.model.errors import InputError


def ask_for_devices(platform: str | None, count: int) -> None:
    """Tells JAX which platform to start, and into how many devices to divide a processor. Call it before JAX starts."""
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Or JAX would still claim an accelerator.
    if count > max(1, jax.config.jax_num_cpu_devices):  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def find_devices(platform: str | None, count: int = 1) -> list[jax.Device]:
    """The first `count` devices of a platform. Without a `platform`, they are accelerators if JAX has any."""
    ask_for_devices(platform, count)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        cure = f"install hloserve with its `{platform}` extra, and check the driver" if platform else str(error)
        raise InputError(f"no {platform or 'usable'} device was found: {cure}") from error
    if len(devices) < count:
        raise InputError(f"{count} {platform_of(devices[0])} devices are needed here, and there are {len(devices)}")
    return devices[:count]


def own_devices(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """The devices that belong to this process."""
    return [device for device in devices if device.process_index == device.client.process_index()]


def platform_of(device: jax.Device) -> str:
    """The platform as --device spells it."""
    return "cuda" if device.platform == "gpu" else device.platform


def device_name(device: jax.Device) -> str:
    return "cpu" if device.platform == "cpu" else f"{platform_of(device)} ({device.device_kind})"


def device_memory(device: jax.Device) -> int:
    """The bytes that are free on an accelerator. For a processor, all the memory that this process may use."""
    stats = device.memory_stats() if device.platform != "cpu" else None
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else machine.usable_memory()
