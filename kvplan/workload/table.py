"""Requests stored as columns: 16 bytes each, where a tuple takes 200."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, Final, overload

from kvplan.workload.traffic import Request

MAX_REQUESTS: Final = 50_000_000
MAX_TOKENS: Final = 100_000_000  # of one prompt or output
MAX_TIME_NS: Final = 100 * 365 * 86_400 * 10**9  # keeps times within 64 bits

Column = array | list  # type: ignore[type-arg]


class RequestTable(Sequence[Request]):
    """Each field of `Request` is an array or a list, or else one value for all requests."""

    __slots__ = ("_count", "_fields")

    def __init__(self, count: int, fields: Mapping[str, Any]) -> None:
        self._count = count
        self._fields = {"arrival_ns": 0, "max_new_tokens": 0, **Request._field_defaults, **fields}

    @classmethod
    def of(cls, requests: Iterable[Request]) -> "RequestTable":
        if isinstance(requests, RequestTable):
            return requests
        rows = list(requests)
        return cls(len(rows), {name: [row[i] for row in rows] for i, name in enumerate(Request._fields)})

    def column(self, name: str) -> Iterable[Any]:
        field = self._fields[name]
        return field if isinstance(field, Column) else repeat(field, self._count)

    def values(self, name: str) -> Iterable[Any]:
        """Like `column`, but a value that all requests share comes once."""
        field = self._fields[name]
        return field if isinstance(field, Column) else (field,)

    def replace(self, **fields: Any) -> "RequestTable":
        return RequestTable(self._count, self._fields | fields)

    def take(self, rows: Sequence[int]) -> "RequestTable":
        return RequestTable(len(rows), {name: take(field, rows) for name, field in self._fields.items()})

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        rows = zip(*map(self.column, Request._fields), strict=True)
        return map(tuple.__new__, repeat(Request), rows)  # twice as fast as _make

    @overload
    def __getitem__(self, index: int) -> Request: ...
    @overload
    def __getitem__(self, index: slice) -> "RequestTable": ...
    def __getitem__(self, index: int | slice) -> "Request | RequestTable":
        if isinstance(index, slice):
            return self.take(range(self._count)[index])
        return next(iter(self.take([range(self._count)[index]])))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash((self._count, *self[:8]))

    def __repr__(self) -> str:
        return f"<{self._count:,} requests>"


def take(field: Any, rows: Iterable[int]) -> Any:
    """The given rows of a column, in a column of its type. A lone value stays as it is."""
    if isinstance(field, array):
        return array(field.typecode, map(field.__getitem__, rows))
    return [field[row] for row in rows] if isinstance(field, list) else field
