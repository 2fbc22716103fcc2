"""A question for the planner. Fields are named after the command's options."""

from dataclasses import dataclass, field

from kvplan.spec.failure import Role
from kvplan.spec.gpu import Gpu
from kvplan.spec.server import Router
from kvplan.workload.workload import Workload


@dataclass(frozen=True, slots=True, kw_only=True)
class Scenario:
    """None takes the default, which the answer lists under `assumed`."""

    model: str | None = None
    quantization: str | None = None
    gpu: str | Gpu | None = None
    gpus: int | None = None
    host_ram: str | int | None = None  # per node: bytes, or text such as "1.5TiB"
    sglang: str | None = None
    profile: str | None = None  # a file from `planner calibrate`
    workload: Workload = field(default_factory=Workload)

    launch: tuple[str, ...] = ()  # text or files: one server, or a prefill and a decode server
    replicas: tuple[int, ...] = ()  # one count for all, or one for each launch
    router: Router | None = None
    link_gb_s: float | None = None
    accept_length: float | None = None
    faults: tuple[str, ...] = ()
    no_retraction: bool = False

    # For `recommend` alone.
    host_ratio: int | None = None
    role: Role | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
