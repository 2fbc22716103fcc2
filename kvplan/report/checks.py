"""Checks as a table: what was predicted, what was measured, the difference, and where it ran."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from kvplan._units import format_bytes
from kvplan.report.screen import Screen, Span
from kvplan.report.text import counted
from kvplan.validate.checks import Check, Value

_STATUS: dict[str, Span] = {
    "passed": ("passed", "green"),
    "failed": ("FAILED", "bold red"),
    "not-run": ("not run", "yellow"),
}
_LONGEST_CELL = 16  # a longer value gets a line of its own


def render_checks(checks: Sequence[Check], subject: str = "") -> str:
    screen = Screen()
    _headline(screen, checks)
    if subject:
        screen.say(subject)
    ran = [check for check in checks if check.status != "not-run"]
    for device, group in groupby(ran, key=lambda check: check.device):
        screen.heading(f"On {device}")
        _table(screen, list(group))
    if skipped := [check for check in checks if check.status == "not-run"]:
        screen.heading("Not run", "bold yellow")
        for reason, group in groupby(skipped, key=lambda check: check.detail):
            screen.say(", ".join(check.name for check in group), (f": {reason}", "dim"), lead=("- ", "dim"))
    return str(screen)


def render_replay(simulated: Mapping[str, Any], compared: bool, difference: str) -> str:
    screen, outcome = Screen(), simulated["outcome"]
    steps = counted(len(simulated["steps"]["mode"]), "step")
    if difference:
        screen.say(("FAILED", "bold red"), (f" at {difference}", "bold"))
    elif compared:
        screen.say(("PASSED", "bold green"), (f" every recorded figure matches, over {steps}", "bold"))
    else:
        screen.say(("NOT COMPARED", "bold yellow"), (" the file holds no recorded results", "bold"))
    ended = counted(outcome["totals"]["finished_requests"], "request")
    screen.say(f"The simulated run {outcome['status']} after {steps}, with {ended} ended.")
    for line in (outcome["crash"] or {}).get("message", "").splitlines():
        screen.say((line, "italic"), lead=("  > ", "dim"))
    return str(screen)


def _headline(screen: Screen, checks: Sequence[Check]) -> None:
    passed, failed, skipped = (sum(check.status == status for check in checks) for status in _STATUS)
    rest = f"; {skipped:,} not run" if skipped else ""
    if failed:
        screen.say(
            ("FAILED", "bold red"), (f" {failed:,} of {counted(passed + failed, 'check')}{rest}", "bold")
        )
    elif passed:
        screen.say(("PASSED", "bold green"), (f" {counted(passed, 'check')}{rest}", "bold"))
    else:
        screen.say(("NOT RUN", "bold yellow"), (" no check could run here", "bold"))


def _table(screen: Screen, checks: Sequence[Check]) -> None:
    """Names can be long, so they come last, where they may wrap."""
    rows: list[Sequence[Span]] = []
    for check in checks:
        values = [format_value(value, check.unit) for value in (check.predicted, check.measured)]
        remarks = [check.detail] if check.detail else []
        if max(map(len, values)) > _LONGEST_CELL:
            remarks, values = [f"predicted: {values[0]}", f"measured: {values[1]}", *remarks], ["", ""]
        unit = f" ({check.unit})" if check.unit not in ("", "bytes") and check.unit not in check.name else ""
        rows.append((_STATUS[check.status], *values, difference(check), check.name + unit))
        rows += [
            ("", "", "", "", (remark, "red" if check.status == "failed" else "dim")) for remark in remarks
        ]
    screen.table(rows, "<>>><", ("", "predicted", "measured", "diff", ""))


def format_value(value: Value, unit: str) -> str:
    if value is None or isinstance(value, str):
        return "-" if value is None else value
    if unit == "bytes":
        return format_bytes(value)
    return (
        f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    )


def difference(check: Check) -> str:
    """Measured less predicted. One too small to show as a share is shown whole."""
    predicted, measured = check.predicted, check.measured
    if not isinstance(predicted, int | float) or not isinstance(measured, int | float):
        return ""
    gap = measured - predicted
    if not gap:
        return "0"
    if predicted and abs(gap / predicted) >= 0.001:
        return f"{gap / abs(predicted):+,.1%}"
    return "+-"[gap < 0] + format_value(abs(gap), check.unit)
