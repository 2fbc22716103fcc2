"""GPUs and the nodes that hold them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    name: str
    memory_mib: int  # as nvidia-smi shows it; a process gets less
    hbm_gb_s: float
    bf16_tflops: float
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    compute_capability: float = 9.0
    sm_count: int = 132
    nvlink_gb_s: float = 0.0
    pcie_gb_s: float = 64.0
    nic_gb_s: float = 50.0
    gpus_per_node: int = 8
    host_ram_mib: int = 1024 * 1024  # per node
