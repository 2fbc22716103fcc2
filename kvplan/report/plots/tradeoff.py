"""Panels of throughput against latency, for the configurations that a search weighed."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from kvplan.planner.answer import Alternative, Answer
from kvplan.report import wording
from kvplan.report.palette import FAINT, INK, PAPER, VERDICT_COLOURS
from kvplan.report.plots.style import caption, count_axis, legend_above
from kvplan.report.plots.timelines import Panel
from kvplan.report.text import format_ms

_MARKERS = {"safe": "o", "survived": "^", "degrades": "v", "crashes": "X", "wont-start": "X"}


def tradeoff_panels(answer: Answer) -> list[Panel]:
    return [
        Panel(f"Throughput against {quantity.upper()}", partial(_tradeoff, answer, quantity))
        for quantity in ("tpot", "ttft")
        if len(_points(answer, quantity)) > 1
    ]


def _points(answer: Answer, quantity: str) -> list[tuple[float, Alternative]]:
    latencies = [(getattr(other, f"{quantity}_ms"), other) for other in answer.alternatives]
    return sorted((point for point in latencies if (point[0] or 0) > 0), key=lambda point: point[0])


def _tradeoff(answer: Answer, quantity: str, axes: Axes) -> None:
    points = _points(answer, quantity)
    axes.plot(*zip(*_frontier(points), strict=True), color=FAINT, lw=1, drawstyle="steps-post", zorder=1)
    for verdict, marker in _MARKERS.items():
        if own := [(latency, other.output_tok_s) for latency, other in points if other.verdict == verdict]:
            colour = VERDICT_COLOURS[verdict]
            axes.plot(
                *zip(*own, strict=True), marker, color=colour, mec=PAPER, mew=0.6, ms=6.5, label=verdict
            )
    for latency, other in points:
        if wording.is_chosen(answer, other):
            axes.plot(latency, other.output_tok_s, "o", mfc="none", mec=INK, ms=11, label="recommended")
    if points[-1][0] > 20 * points[0][0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=6))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, points[-1][0] * 1.08)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: format_ms(value).replace(".0 ", " ") if value else "0")
    )
    axes.set_ylim(0, 1.15 * max(1, *(other.output_tok_s for _, other in points)))
    count_axis(axes, whole=False)
    axes.set_ylabel(wording.typeset(f"tok/s {wording.error_mark(answer, 'throughput')}"))
    error = wording.typeset(wording.error_mark(answer, quantity))
    caption(axes, f"Throughput against {quantity.upper()}", f"mean {quantity.upper()} {error}")
    legend_above(axes)


def _frontier(points: list[tuple[float, Alternative]]) -> list[tuple[float, float]]:
    """The safe configurations that no other safe one beats on both counts."""
    frontier: list[tuple[float, float]] = []
    for latency, other in points:
        if other.verdict == "safe" and (not frontier or other.output_tok_s > frontier[-1][1]):
            frontier.append((latency, other.output_tok_s))
    return frontier
