"""The result of holding one prediction against the real thing."""

from dataclasses import dataclass
from typing import Literal

Value = int | float | str | None


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Literal["passed", "failed", "not-run"]
    device: str  # where it ran
    predicted: Value = None
    measured: Value = None
    unit: str = ""
    detail: str = ""  # what differed, or why it could not run


def status_of(holds: bool) -> Literal["passed", "failed"]:
    return "passed" if holds else "failed"
