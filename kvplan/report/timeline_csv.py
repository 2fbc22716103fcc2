"""A timeline as CSV, one sample a row: each series has its own times, so columns would not line up."""

import csv
import io
from collections.abc import Sequence

from kvplan.planner.answer import Answer
from kvplan.report.runs import runs_of
from kvplan.report.text import printable

COLUMNS = ("time_s", "role", "series", "value", "capacity", "unit")


def render_csv(answers: Sequence[Answer], labels: Sequence[str] = ()) -> str:
    """With two runs, a last column names the run."""
    runs = runs_of(answers, labels)[: len(answers)]  # without a fix's
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS + ("run",) * (len(runs) > 1))
    for run in runs:
        label = [_as_text(run.label)] * (len(runs) > 1)
        for series in run.timeline:
            name, unit = _as_text(series.name), _as_text(series.unit)
            for time_s, value in zip(series.time_s, series.values, strict=True):
                writer.writerow([f"{time_s:.6f}", series.role, name, value, series.capacity, unit, *label])
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip()[:1] in ("=", "+", "-", "@") else cell
