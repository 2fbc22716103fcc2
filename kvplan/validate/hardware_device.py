"""The torch device that a check runs on: finding it, describing it, and reading its memory."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch

from kvplan._errors import InputError
from kvplan.kernels.peak import StorageMeter, requested_bytes

_CGROUP = Path("/sys/fs/cgroup")


def status_of(holds: bool) -> Literal["passed", "failed"]:
    return "passed" if holds else "failed"


def find_device(name: str | None) -> torch.device:
    """Left unnamed, the GPU if there is one, and otherwise the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: {why_no_gpu()}. --device cpu runs scaled down.")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else torch.device("cpu")


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"torch {torch.__version__} is built without CUDA"
    return f"torch sees {torch.cuda.device_count()} CUDA devices"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def describe_device(device: str | None = None) -> dict[str, str | int]:
    """The device's name and memory, and the versions of what runs on it."""
    found = find_device(device)
    facts: dict[str, str | int] = {"name": f"CPU ({platform.machine()})"}
    if found.type == "cuda":
        card = torch.cuda.get_device_properties(found)
        facts = {
            "name": card.name,
            "memory_bytes": card.total_memory,
            "compute_capability": f"{card.major}.{card.minor}",
            "cuda": torch.version.cuda or "",
        }
    facts |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "sgl-deep-gemm", "kvplan"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def host_free_bytes() -> int | None:
    """RAM that can be pinned without swapping or passing a container's limit; None where that is unknown."""
    limits = []
    with suppress(OSError, ValueError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for most, used in (
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ):
        with suppress(OSError, ValueError):  # no such controller, or no limit
            limits.append(int((_CGROUP / most).read_text()) - int((_CGROUP / used).read_text()))
    if not limits:
        with suppress(OSError, ValueError, AttributeError):
            limits.append(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=None)


class Gauge:
    """A GPU's memory as PyTorch and the driver report it, counted from when the gauge was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.collect()
        self._allocated, self._reserved = requested_bytes(device), torch.cuda.memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)

    def free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def allocated(self) -> int:
        return requested_bytes(self._device) - self._allocated

    def reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device) - self._reserved

    def peak_allocated(self) -> int:
        return requested_bytes(self._device, "peak") - self._allocated

    def peak_reserved(self) -> int:
        return torch.cuda.max_memory_reserved(self._device) - self._reserved

    def collect(self) -> None:
        gc.collect()
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()


class _CpuGauge(Gauge):
    """Host tensors under a limit. With no cache between, what is reserved is what is allocated."""

    def __init__(self, meter: StorageMeter, total_bytes: int) -> None:
        self._meter, self._total_bytes = meter, total_bytes

    def free(self) -> int:
        return self._total_bytes - self._meter.live_bytes

    def allocated(self) -> int:
        return self._meter.live_bytes

    def peak_allocated(self) -> int:
        return self._meter.peak_bytes

    reserved, peak_reserved = allocated, peak_allocated

    def collect(self) -> None:
        gc.collect()


@contextmanager
def gauge_for(device: torch.device, cpu_total_bytes: int) -> Iterator[Gauge]:
    """A CPU plays a card of `cpu_total_bytes`, and runs out as one does."""
    if device.type == "cuda":
        yield Gauge(device)
    else:
        with StorageMeter(device, cpu_total_bytes) as meter:
            yield _CpuGauge(meter, cpu_total_bytes)
