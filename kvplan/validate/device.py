"""The torch device that a check runs on: finding it and describing it."""

import torch

from kvplan._errors import InputError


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


def describe_gpu(device: str | None = None) -> dict[str, str | int]:
    """A GPU's name and memory, for the report. Nothing for a CPU."""
    found = find_device(device)
    if found.type != "cuda":
        return {}
    card = torch.cuda.get_device_properties(found)
    return {
        "name": card.name,
        "memory_bytes": card.total_memory,
        "compute_capability": f"{card.major}.{card.minor}",
        "cuda": torch.version.cuda or "",
    }
