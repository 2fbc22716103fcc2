"""Choose the scheduler for a server's role."""

from collections.abc import Collection

from kvplan.sim.scheduler.base import Scheduler
from kvplan.sim.scheduler.interface import AllocationObserver, Listener
from kvplan.spec.capacity import Capacity
from kvplan.spec.releases import Release
from kvplan.spec.settings import Settings


def make_scheduler(
    settings: Settings,
    capacity: Capacity,
    release: Release,
    listener: Listener,
    *,
    faults: Collection[str] = (),
    accept_length: float = 1.0,
    index_kpool: int = 1,
    observer: AllocationObserver | None = None,
) -> Scheduler:
    """`accept_length` is the mean tokens a speculative step yields; chunks are cut at multiples of `index_kpool`."""
    raise NotImplementedError
