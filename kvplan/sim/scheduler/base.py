"""What the three kinds of server share, and the methods that a driver calls."""

from kvplan.sim.scheduler.interface import Batch, Gauges
from kvplan.spec.failure import Pool
from kvplan.workload.traffic import Request


class Scheduler:
    results_lag: bool  # overlap scheduling: `complete` processes the result of the batch before

    def submit(self, index: int, request: Request) -> None:
        """Receive a request; `index` is unique. A session opens with its first turn."""
        raise NotImplementedError

    def schedule(self) -> Batch:
        """Begin a pass: admit or retract, evict, allocate."""
        raise NotImplementedError

    def max_leap(self) -> int:
        """How many steps like the one just scheduled, itself included, `complete` may take at once."""
        raise NotImplementedError

    def complete(self, steps: int = 1) -> None:
        """End the pass, and `steps - 1` more like it. Events fall only in the last."""
        raise NotImplementedError

    def settled(self) -> bool:
        """After `complete`: whether every further pass would be idle and change nothing, until a message."""
        raise NotImplementedError

    def unfinished(self) -> int:
        """Requests held, in any queue. Settled with some, and with no message to come, is a stall."""
        raise NotImplementedError

    def stall(self) -> tuple[Pool, str]:
        """The pool that the head of the queue waits for, and the cause in plain words."""
        raise NotImplementedError

    def bootstrapped(self, index: int) -> None:
        """Prefill server: the decode server has preallocated, so the request may be prefilled."""
        raise NotImplementedError

    def landed(self, index: int) -> None:
        """A KV transfer, on either side, or a HiSparse staging copy has ended. The next pass sees it."""
        raise NotImplementedError

    def abort(self, index: int, message: str) -> None:
        """End a request wherever it is, as a timeout does. Nothing happens if it has ended already."""
        raise NotImplementedError

    def close_session(self, session: int) -> None:
        """Free what a session holds, once its running turn, if any, has ended."""
        raise NotImplementedError

    def gauges(self) -> Gauges:
        """Pools only fill during a leap: they peak just before the result of its last step is processed."""
        raise NotImplementedError

    def peak_gauges(self) -> Gauges:
        """As `gauges`, at that peak of the pass last completed. Kept only while `keeps_peaks` is set."""
        raise NotImplementedError

    keeps_peaks: bool = False
