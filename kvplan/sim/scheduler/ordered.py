"""Collections ordered by integers.

`heapq` and `bisect` compare Python objects. Compiled, these compare machine words, several times as fast.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SortedInts:
    __slots__ = ("total", "values")

    def __init__(self) -> None:
        self.values: list[int] = []
        self.total = 0

    def add(self, value: int) -> None:
        self.values.insert(self.count_below(value), value)
        self.total += value

    def remove(self, value: int) -> None:
        self.total -= self.values.pop(self.count_below(value))

    def count_below(self, value: int) -> int:
        values = self.values
        low, high = 0, len(values)
        while low < high:
            middle = (low + high) >> 1
            if values[middle] < value:
                low = middle + 1
            else:
                high = middle
        return low


class Entry(Generic[T]):
    __slots__ = ("child", "item", "key", "sibling")

    def __init__(self, key: int, item: T) -> None:
        self.key = key
        self.item = item
        self.child: Entry[T] | None = None
        self.sibling: Entry[T] | None = None


class Heap(Generic[T]):
    """A pairing heap. `first` has the least key; equal keys come in no particular order."""

    __slots__ = ("first",)

    def __init__(self) -> None:
        self.first: Entry[T] | None = None

    def push(self, key: int, item: T) -> None:
        self.first = _meld(Entry(key, item), self.first)

    def pop(self) -> Entry[T]:
        """Its children are melded two by two, and then the pairs from last to first."""
        first = self.first
        assert first is not None
        left, first.child = first.child, None
        pairs: Entry[T] | None = None
        while left is not None:
            right = left.sibling
            rest = None if right is None else right.sibling
            pair = _meld(left, right)
            pair.sibling = pairs
            pairs, left = pair, rest
        self.first = None
        while pairs is not None:
            pair, pairs = pairs, pairs.sibling
            pair.sibling = None
            self.first = _meld(pair, self.first)
        return first

    def keep(self, is_wanted: Callable[[T], bool]) -> None:
        entries, self.first = [self.first], None
        while entries:
            if (entry := entries.pop()) is not None:
                entries += [entry.child, entry.sibling]
                if is_wanted(entry.item):
                    self.push(entry.key, entry.item)


def _meld(one: Entry[T], other: Entry[T] | None) -> Entry[T]:
    if other is None:
        return one
    if other.key < one.key:
        one, other = other, one
    other.sibling = one.child
    one.child = other
    return one
