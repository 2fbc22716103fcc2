"""The one kind of SimPy event that a run uses. Apart from `clock.py`, so that mypyc can compile that."""

from collections.abc import Callable
from typing import Any

from simpy import Environment, Event


class Alarm(Event):
    """A timeout with a priority. Emptying its callbacks is far cheaper than interrupting a process."""

    _ok = True
    _value = None

    def __init__(self, env: Environment, action: Callable[[Any], None]) -> None:
        self.env = env
        self.callbacks = [action]

    def cancel(self) -> None:
        self.callbacks = []
