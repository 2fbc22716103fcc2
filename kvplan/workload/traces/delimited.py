"""Traces in CSV, whatever the delimiter: Azure, BurstGPT, Vidur, and any with named columns."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Final, NamedTuple

from kvplan.workload.traces.columns import Choices, Format, find_columns, find_format, simplify
from kvplan.workload.traces.numbers import looks_like_number
from kvplan.workload.traces.rows import Rows
from kvplan.workload.traces.trace import BATCH_ROWS, MAX_BLANK_LINES, MAX_LINE_CHARS, BadLine, Trace

_DELIMITERS: Final = "\t;,| "
_MAX_HEADER_CHARS: Final = 100_000
_RULE: Final = re.compile(r"[-:=+ ]*")  # under the header of a printed table
_TIME_OF_DAY: Final = re.compile(r" *\d\d?:\d\d")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    form: Format
    columns: dict[str, str]  # by role

    def is_usable(self) -> bool:
        return "input" in self.columns and "output" in self.columns


def as_header(line: int, text: str, choices: Choices) -> Header:
    """`text` split by the delimiter that finds most of the columns needed."""
    headers = []
    for delimiter in _DELIMITERS:
        cells = []
        with suppress(csv.Error):
            cells = next(csv.reader([text[:_MAX_HEADER_CHARS]], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        form = find_format(names, Format("CSV"))
        chosen = {
            role: names[int(name) - 1] if _is_position(name, len(names)) and name not in names else name
            for role, name in choices.names.items()
        }
        headers.append(Header(line, delimiter, names, form, find_columns(names, form, chosen)))
    *punctuated, spaced = headers
    best = max(punctuated, key=lambda header: (header.is_usable(), len(header.columns), len(header.names)))
    # A title is words between spaces too, so there every word has to be a known column.
    return spaced if len(best.names) < 2 and 2 <= len(spaced.columns) == len(spaced.names) else best


def as_first_row(header: Header, choices: Choices) -> Header | None:
    """A file without a header, whose columns the user gave by position."""
    width = len(header.names)
    if not {"input", "output"} <= choices.names.keys():
        return None
    if not all(_is_position(name, width) for name in choices.names.values()):
        return None
    if not looks_like_number(header.names[int(choices.names["input"]) - 1]):
        return None
    names = [f"column {position}" for position in range(1, width + 1)]
    columns = {role: names[int(name) - 1] for role, name in choices.names.items()}
    return Header(header.line - 1, header.delimiter, names, Format("CSV"), columns)


def _is_position(name: str, width: int) -> bool:
    return re.fullmatch("[0-9]{1,4}", name) is not None and 1 <= int(name) <= width


def read_delimited(header: Header, lines: Iterable[str], choices: Choices) -> Trace:
    """`lines` are those after the header."""
    for name in header.columns.values():
        if header.names.count(name) > 1:
            raise BadLine(header.line, f"two columns are called {name!r}. Rename or remove one.")
    rows = Rows(header.form, header.columns, choices, header.delimiter)
    positions = {role: header.names.index(name) for role, name in header.columns.items()}
    needed = max(positions[role] for role in ("time", "input", "output") if role in positions) + 1
    dates = next((at for at, name in enumerate(header.names) if simplify(name) in ("date", "day")), None)
    skipped = 0
    for batch in _batches(header, lines):
        width, at = len(header.names), positions["input"]
        kept = [
            (line, cells)
            for line, cells in batch
            if (len(cells) == width and cells[at].isdigit()) or _is_request(line, cells, header, needed, rows)
        ]
        skipped += len(batch) - len(kept)
        if skipped > MAX_BLANK_LINES + 2 * len(rows):
            raise BadLine(batch[-1][0], f"over the limit of {MAX_BLANK_LINES:,} blank lines.")
        columns = {role: [cells[position] for _, cells in kept] for role, position in positions.items()}
        if dates is not None and _TIME_OF_DAY.match("".join(columns.get("time", [])[:1])):
            columns["time"] = [f"{cells[dates]} {cells[positions['time']]}" for _, cells in kept]
        rows.add([line for line, _ in kept], columns)
    return rows.finish()


def _batches(header: Header, lines: Iterable[str]) -> Iterator[list[tuple[int, list[str]]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))  # a cell may hold a whole prompt
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    done = header.line
    while True:
        batch = []
        try:
            for cells in islice(reader, BATCH_ROWS):
                batch.append((done + 1, cells))
                done = header.line + reader.line_num
        except csv.Error:
            raise BadLine(done + 1, "its quotation marks do not pair up. Correct it.") from None
        if not batch:
            return
        yield batch


def _is_request(line: int, cells: list[str], header: Header, needed: int, rows: Rows) -> bool:
    """Judges an unusual row, and pads it to the header's width."""
    if _RULE.fullmatch("".join(cells).strip()) and (not rows or not "".join(cells).strip()):
        return False
    width = len(header.names)
    if cells[0].startswith(("# ", "```")) or (cells[0].startswith("#") and len(cells) < needed):
        rows.note(line, "a comment is skipped")
        return False
    if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
        raise BadLine(line, f"it has {len(cells)} cells, where the header has {width}. Correct or remove it.")
    if any(header.names[len(cells) :]):
        rows.note(line, "a row has fewer cells than the header, and the last are taken to be the empty ones")
    cells += [""] * (width - len(cells))
    name = header.columns["input"]
    return simplify(cells[header.names.index(name)]) != simplify(name)  # files joined with their headers
