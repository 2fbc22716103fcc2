"""What a calibration changed."""

import shlex

from kvplan.planner.calibrate import Calibration
from kvplan.report.screen import Screen
from kvplan.report.text import counted, format_amount


def render_calibration(calibration: Calibration, path: str) -> str:
    screen = Screen()
    screen.say(
        ("CALIBRATED", "bold green"), (f" on {counted(len(calibration.corrections), 'measurement')}", "bold")
    )
    screen.gap()
    rows = [
        [*(_amount(value, one.unit) for value in (one.estimated, one.measured, one.calibrated)), one.name]
        for one in calibration.corrections
    ]
    screen.table(rows, ">>><", ("estimated", "measured", "calibrated", ""))
    screen.gap()
    screen.bullets(calibration.notes)
    screen.gap()
    screen.say("Apply it with ", (f"--profile {shlex.quote(path)}", "cyan"))
    return str(screen)


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f} ms" if unit == "ms" else format_amount(value, unit)
