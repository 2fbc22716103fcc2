"""SimPy's event queue, in integer nanoseconds, with a fixed order among events of one instant.

Timers go first, then replicas by number. Replicas reach each other only through timers, which lie at least
a nanosecond ahead. So what a pass sees never depends on how the steps before it were grouped into leaps.
"""

from collections.abc import Callable
from typing import Any, Final

from simpy import Environment

from kvplan.sim.cluster.alarm import Alarm

_TIMERS: Final = 1


class Clock:
    """`now_ns` may run ahead of SimPy's own time, as far as its next event."""

    def __init__(self) -> None:
        self.now_ns = 0
        self._env = Environment()
        self._schedule: Callable[[Alarm, Any, int], None] = self._env.schedule  # any integer is a priority
        self._peek: Callable[[], Any] = self._env.peek
        self._event_ns = 0  # of the event being processed

    def at(self, time_ns: int, action: Callable[[Any], None], argument: object) -> None:
        """Call `action(argument)` at `time_ns`, or a nanosecond from now if that is later."""
        due_ns = time_ns if time_ns > self.now_ns else self.now_ns + 1

        def ring(_: object) -> None:
            self.now_ns = self._event_ns = due_ns
            action(argument)

        self._schedule(Alarm(self._env, ring), _TIMERS, due_ns - self._event_ns)

    def alarm(self, time_ns: int, replica: int, action: Callable[[Any], None]) -> Alarm:
        """Wake a replica, which must then call `woke`."""
        alarm = Alarm(self._env, action)
        self._schedule(alarm, _TIMERS + 1 + replica, time_ns - self._event_ns)
        return alarm

    def woke(self, time_ns: int) -> None:
        self.now_ns = self._event_ns = time_ns

    def skip_to(self, time_ns: int) -> bool:
        """Move on to `time_ns` at once, if nothing else is due by then."""
        if time_ns < self._peek():
            self.now_ns = time_ns
            return True
        return False

    def run(self) -> None:
        self._env.run()
