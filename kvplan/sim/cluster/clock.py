"""SimPy's event queue, in integer nanoseconds, with a fixed order among events of one instant.

Timers go first, then replicas by number. Replicas reach each other only through timers, which lie at least
a nanosecond ahead. So what a pass sees never depends on how the steps before it were grouped into leaps.
"""

from collections.abc import Callable
from typing import Any, Final

from simpy import Environment, Event

_TIMERS: Final = 1


class Alarm(Event):
    """A timeout with a priority. Emptying its callbacks is far cheaper than interrupting a process."""

    _ok = True
    _value = None

    def __init__(self, env: Environment, action: Callable[[Any], None]) -> None:
        self.env = env
        self.callbacks = [action]

    def cancel(self) -> None:
        self.callbacks = []


class Clock:
    def __init__(self) -> None:
        self.now_ns = 0
        self._env = Environment()
        self._schedule: Callable[[Event, Any, int], None] = self._env.schedule

    def at(self, time_ns: int, action: Callable[[Any], None], argument: object) -> None:
        """Call `action(argument)` at `time_ns`, or a nanosecond from now if that is later."""
        due_ns = time_ns if time_ns > self.now_ns else self.now_ns + 1

        def ring(_: object) -> None:
            self.now_ns = due_ns
            action(argument)

        self._schedule(Alarm(self._env, ring), _TIMERS, due_ns - self.now_ns)

    def alarm(self, time_ns: int, replica: int, action: Callable[[Any], None]) -> Alarm:
        """Wake a replica, which then sets `now_ns`."""
        alarm = Alarm(self._env, action)
        self._schedule(alarm, _TIMERS + 1 + replica, time_ns - self.now_ns)
        return alarm

    def run(self) -> None:
        self._env.run()
