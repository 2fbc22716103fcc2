"""Throughput without the ramp at the start of a run and the drain at its end.

Counting the tokens of a window is noisy on a short run: it may hold one prefill more or fewer than its share.
So the window gives only prices, of a prefilled token and of a decoded one, and all the run's work pays them.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

_LEAST_SHARE: Final = 0.1  # of the run's work, in a window that is to set its price


class Work(NamedTuple):
    """What the replicas of a tier have done so far. A decode is one request's part in one step."""

    replica_ns: float  # busy or not
    prefill_ns: float
    prefill_tokens: float
    mixed_decodes: float  # in prefill steps
    decodes: float  # in decode steps

    def since(self, start: "Work") -> "Work":
        return Work(*[now - before for now, before in zip(self, start, strict=True)])


class SteadyWindow:
    """From the first completion until a scheduler's queue runs out for good."""

    def __init__(self, work_done: Callable[[], Work]) -> None:
        self.opened: Work | None = None
        self.closed: Work | None = None
        self._work_done = work_done

    def open(self) -> None:
        self.opened = self._work_done()

    def close(self) -> None:
        self.closed = self._work_done()

    def replica_ns(self, saturated: bool) -> float:
        """The time that the run's work takes at the window's prices, or 0 if the run has no steady state."""
        total = self._work_done()
        if self.opened is None:
            return 0.0
        closed = self.closed or total
        window = closed.since(self.opened)
        if not _sets_prices(window, total):
            if not saturated:
                return 0.0
            window = max(self.opened, closed)  # nearly all fitted at once: the batch is fullest at the start
        return _priced(total, window)


def _sets_prices(window: Work, total: Work) -> bool:
    return (
        window.replica_ns > 0
        and window.decodes >= _LEAST_SHARE * total.decodes
        and window.prefill_tokens >= _LEAST_SHARE * total.prefill_tokens
    )


def _priced(total: Work, window: Work) -> float:
    windows = total.prefill_tokens / window.prefill_tokens if window.prefill_tokens else 0.0
    if not total.decodes:
        return windows * window.replica_ns
    if not window.decodes:
        return 0.0
    decodes = max(0.0, total.decodes + total.mixed_decodes - windows * window.mixed_decodes)
    return windows * window.prefill_ns + decodes * (window.replica_ns - window.prefill_ns) / window.decodes
