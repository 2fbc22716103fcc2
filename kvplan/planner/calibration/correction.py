"""One figure, before and after calibration."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Correction:
    name: str
    unit: str  # bytes, tokens or ms
    estimated: float | None  # None: the server was estimated not to start
    measured: float
    calibrated: float
    remark: str = ""
