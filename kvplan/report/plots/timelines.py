"""Panels over time: each pool against its capacity, and the queues."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from kvplan._units import GIB
from kvplan.report.palette import AMBER, BLUE, INK, MUTED, ORANGE, PAPER, RED, TEAL, VIOLET
from kvplan.report.plots.style import caption, count_axis, legend_above, time_axis
from kvplan.report.pools import POOL_NAMES
from kvplan.report.runs import RunView
from kvplan.report.text import format_amount, format_seconds, format_share, printable
from kvplan.sim.run import Series
from kvplan.spec.failure import Failure, Role

_QUEUES = {"waiting": "waiting", "prealloc_queue": "to be allocated", "transfer_queue": "in transfer"}
_FAILURE_WORDS = {"crash": "crash", "abort": "request lost", "stall": "stall", "timeout": "timeout"}
_DASHED = (0, (4, 2.5))
_SHORTEST_SHARE = 1 / 6  # of the time axis, for the shorter of two runs


class Panel(NamedTuple):
    title: str
    draw: Callable[[Axes], None]


class _View(NamedTuple):
    """What the panels of one role share."""

    runs: Sequence[RunView]
    role: Role
    end_s: float

    def having(self, name: str) -> list[tuple[RunView, Series, str]]:
        """Each run with that series, and the run's colour."""
        coloured = zip(self.runs, run_colours(self.runs), strict=True)
        return [(run, series, colour) for run, colour in coloured if (series := run.series(self.role, name))]


def run_colours(runs: Sequence[RunView]) -> tuple[str, ...]:
    return (BLUE,) if len(runs) == 1 else (ORANGE, BLUE)


def timeline_panels(runs: Sequence[RunView]) -> list[Panel]:
    panels = []
    for role in ("unified", "prefill", "decode"):
        view = _View(runs, role, _shown_seconds(runs))
        drawers: dict[str, Callable[[Axes, str], None]] = {
            title: partial(_pool, view, name) for name, title in POOL_NAMES.items() if view.having(name)
        }
        if view.having("running"):
            drawers["running requests"] = partial(_running, view)
        if any(view.having(name) for name in _QUEUES):
            drawers["queued requests"] = partial(_queues, view)
        for name, draw in drawers.items():
            title = name[0].upper() + name[1:] if role == "unified" else f"{role.title()}: {name}"
            panels.append(Panel(title, partial(_finish, view, draw, title)))
    return panels


def _shown_seconds(runs: Sequence[RunView]) -> float:
    """An early crash must stay visible beside the long run of its fix."""
    ends = [run.end_s for run in runs if run.timeline]
    crashes = [run.end_s for run in runs if run.verdict == "crashes" and run.timeline and run.end_s > 0]
    return min([max(ends, default=0.0)] + [end / _SHORTEST_SHARE for end in crashes])


def _finish(view: _View, draw: Callable[[Axes, str], None], title: str, axes: Axes) -> None:
    draw(axes, title)
    time_axis(axes, view.end_s)
    legend_above(axes)


def _pool(view: _View, name: str, axes: Axes, title: str) -> None:
    shown = view.having(name)
    unit, alone = shown[0][1].unit, len(view.runs) == 1
    scale = GIB if unit == "bytes" else 1
    top = max(max(*series.values, series.capacity or 0, 1) for _, series, _ in shown) / scale
    floor = _floor([series for _, series, _ in shown]) / scale if name == "gpu_bytes" else 0
    for run, series, colour in shown:
        label = "in use" if alone else printable(run.label)
        draw_series(axes, series, colour, label, scale, fill=0.2 if alone else 0)
        cached = run.series(view.role, "cached_pages")
        if alone and cached and max(cached.values) and name == _cache_pool(view):
            _cache_band(axes, series, cached)
    capacities = {series.capacity: colour for _, series, colour in shown if series.capacity}
    for capacity, colour in capacities.items():
        axes.axhline(
            capacity / scale, color=colour if len(capacities) > 1 else INK, ls=_DASHED, lw=0.9, zorder=3
        )
    if capacities:
        axes.plot([], [], color=INK, ls=_DASHED, lw=0.9, label="capacity")
    axes.set_ylim(floor, top + 0.09 * (top - floor))
    count_axis(axes, whole=scale == 1)
    axes.set_ylabel("GiB" if unit == "bytes" else printable(unit))
    failed = _mark_failures(axes, view, name, scale)
    caption(axes, title, _peaks([series for _, series, _ in shown]), RED if failed else MUTED)


def _cache_pool(view: _View) -> str:
    return "kv_pages" if view.having("kv_pages") else "hisparse_logical"


def _floor(all_series: Sequence[Series]) -> float:
    """Weights and pools never move, so the axis starts just below them and shows what does."""
    low = min(min(series.values) for series in all_series)
    high = max(max(*series.values, series.capacity or 0) for series in all_series)
    return max(0.0, low - 0.25 * max(high - low, GIB))


def _peaks(all_series: Sequence[Series]) -> str:
    series = all_series[0]
    if len(all_series) > 1 and all(one.capacity for one in all_series):
        return "peak " + " and ".join(
            format_share(max(one.values) / (one.capacity or 1)) for one in all_series
        )
    peak = f"peak {format_amount(max(series.values), series.unit)}"
    return f"{peak} of {format_amount(series.capacity, series.unit)}" if series.capacity else peak


def draw_series(
    axes: Axes, series: Series, colour: str, label: str, scale: float = 1, fill: float = 0
) -> None:
    values = [value / scale for value in series.values]
    # Counts of requests jump; pages grow steadily between the samples of a leap.
    stepped = series.unit in ("requests", "rows", "slots", "bytes")
    width = 1.3 if len(values) < 400 else 0.8
    style = "steps-post" if stepped else "default"
    axes.plot(series.time_s, values, color=colour, label=label, lw=width, drawstyle=style)
    if fill:
        axes.fill_between(
            series.time_s, values, color=colour, alpha=fill, lw=0, step="post" if stepped else None
        )


def _cache_band(axes: Axes, used: Series, cached: Series) -> None:
    # The two series are thinned apart, so their sum is capped at what the pool can hold.
    ceiling = used.capacity or float("inf")
    tops = [
        min(ceiling, value + _value_at(cached, time))
        for time, value in zip(used.time_s, used.values, strict=True)
    ]
    tops = [max(top, value) for top, value in zip(tops, used.values, strict=True)]
    axes.fill_between(used.time_s, used.values, tops, color=TEAL, alpha=0.14, lw=0, label="evictable cache")


def _value_at(series: Series, time_s: float) -> int:
    return series.values[max(0, bisect_right(series.time_s, time_s) - 1)]


def _running(view: _View, axes: Axes, title: str) -> None:
    shown = view.having("running")
    for run, series, colour in shown:
        draw_series(
            axes, series, colour, printable(run.label) or "running", fill=0.2 if len(view.runs) == 1 else 0
        )
    _request_axis(axes, title, [series for _, series, _ in shown])
    _mark_failures(axes, view, "running")


def _queues(view: _View, axes: Axes, title: str) -> None:
    drawn = []
    for (name, label), own_colour, dashes in zip(
        _QUEUES.items(), (VIOLET, TEAL, ORANGE), ("-", "--", ":"), strict=True
    ):
        shown = [entry for entry in view.having(name) if name == "waiting" or max(entry[1].values)]
        drawn += [series for _, series, _ in shown]
        if len(view.runs) == 1:
            for _, series, _ in shown:
                draw_series(axes, series, own_colour, label, fill=0.12)
        elif shown:
            axes.plot([], [], color=MUTED, ls=dashes, label=label)
            for _, series, colour in shown:
                axes.plot(series.time_s, series.values, color=colour, ls=dashes, drawstyle="steps-post")
    _request_axis(axes, title, drawn)
    _mark_failures(axes, view, "waiting")


def _request_axis(axes: Axes, title: str, all_series: Sequence[Series]) -> None:
    peak = max((max(series.values) for series in all_series), default=0)
    axes.set_ylim(0, max(peak, 1) * 1.09)
    count_axis(axes)
    axes.set_ylabel("requests")
    caption(axes, title, f"peak {peak:,}")


def _mark_failures(axes: Axes, view: _View, name: str, scale: float = 1) -> bool:
    """A line on every panel, and words on that of the pool which ran dry. True if this is that panel."""
    failed = False
    for run in view.runs:
        failures = [failure for failure in run.failures if failure.role in (None, view.role)]
        pools = {failure.pool for failure in failures if failure.kind == "retraction"}
        if name == "running" or name in pools:
            _mark_retractions(axes, run.series(view.role, "retractions"))
        for failure in run.failures:
            if failure.kind in _FAILURE_WORDS:
                axes.axvline(failure.time_s, color=RED, lw=0.9, alpha=0.55, zorder=4)
        own = [
            one for one in failures if one.kind in _FAILURE_WORDS and _panel_of(one, run, view.role) == name
        ]
        series = run.series(view.role, name)
        for position, failure in enumerate(own if series else ()):
            assert series is not None
            _name_failure(axes, failure, _value_at(series, failure.time_s) / scale, view.end_s, position)
            failed = True
    return failed


def _panel_of(failure: Failure, run: RunView, role: Role) -> str:
    return failure.pool if failure.pool and run.series(role, failure.pool) else "waiting"


def _mark_retractions(axes: Axes, total: Series | None) -> None:
    if total is None or not total.values[-1]:
        return
    rises = pairwise((0, *total.values))
    times = [time for time, (before, after) in zip(total.time_s, rises, strict=True) if after > before]
    where = axes.get_xaxis_transform()
    label = f"retractions ({total.values[-1]:,})"
    axes.plot(
        times, [0.05] * len(times), "|", color=AMBER, ms=7, mew=1.1, transform=where, label=label, zorder=5
    )


def _name_failure(axes: Axes, failure: Failure, height: float, end_s: float, position: int) -> None:
    axes.plot(failure.time_s, height, "X", color=RED, mec=PAPER, mew=0.8, ms=10, zorder=6, clip_on=False)
    leftward = failure.time_s > 0.6 * end_s
    box: dict[str, Any] = {"boxstyle": "round,pad=0.3", "fc": RED, "ec": "none"}
    axes.annotate(
        f"{_FAILURE_WORDS[failure.kind]} at {format_seconds(failure.time_s)}",
        (failure.time_s, 0.45 - 0.18 * position),
        (-8 if leftward else 8, 0),
        xycoords=axes.get_xaxis_transform(),
        textcoords="offset points",
        ha="right" if leftward else "left",
        va="center",
        size=8,
        weight="bold",
        color=PAPER,
        bbox=box,
        zorder=7,
    )
