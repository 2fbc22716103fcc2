"""Panels put together: one picture of a whole answer, or each panel alone for a page."""

import re
from collections.abc import Sequence
from textwrap import shorten
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kvplan._units import GIB
from kvplan.planner.answer import Answer, ServerMemory
from kvplan.report import wording
from kvplan.report.budget import budget_parts, free_bytes, part_colours, spare_phrase
from kvplan.report.palette import GRID, INK, MUTED, PAPER, RED, VERDICT_COLOURS
from kvplan.report.plots.style import add_axes, encode, styled
from kvplan.report.plots.timelines import Panel, run_colours, timeline_panels
from kvplan.report.plots.tradeoff import tradeoff_panels
from kvplan.report.runs import RunView, runs_of
from kvplan.report.text import printable

# In inches.
WIDTH, MARGIN = 10.8, 0.2
TEXT_LEFT = MARGIN + 0.6  # where the axes begin
CELL_WIDTH, CELL_HEIGHT = 5.2, 2.25
PAGE_CELL_WIDTH = 4.6  # narrower, so that its text can still be read on a phone
BAR_HEIGHT = 0.5
LINE_HEIGHT = 0.24


def render_picture(answers: Sequence[Answer], labels: Sequence[str], kind: str) -> bytes:
    """One answer, or two overlaid under their `labels`, as png or svg."""
    runs = runs_of(answers, labels)
    rows = _rows(timeline_panels(runs)) + _rows(tradeoff_panels(answers[0]) if len(answers) == 1 else [])
    bars = wording.budget_titles(runs)
    header = 0.15 + (2 * LINE_HEIGHT + 0.08) * len(answers)
    budget = (0.85 + BAR_HEIGHT * len(bars)) * bool(bars)
    with styled():
        figure = Figure((WIDTH, header + budget + CELL_HEIGHT * len(rows) + 0.15))
        _header(figure, answers, runs)
        if bars:
            _budget(add_axes(figure, TEXT_LEFT, header + 0.5, WIDTH - 2 * MARGIN - 0.8, budget - 0.85), bars)
        for position, row in enumerate(rows):
            top, width = header + budget + position * CELL_HEIGHT, 2 * CELL_WIDTH / len(row)
            for column, panel in enumerate(row):
                panel.draw(_cell(figure, MARGIN + column * width, top, width))
        return encode(figure, kind)


def _rows(panels: list[Panel]) -> list[list[Panel]]:
    """Two to a row, but a pool that ran dry has one to itself."""
    rest = [panel for panel in panels if not panel.ran_dry]
    return [[panel] for panel in panels if panel.ran_dry] + [rest[n : n + 2] for n in range(0, len(rest), 2)]


def render_panels(title: str, subtitle: str, panels: Sequence[Panel], kind: str) -> bytes:
    """`panels` one below the other, at the full width."""
    with styled():
        figure = Figure((WIDTH, 1.0 + CELL_HEIGHT * len(panels) + 0.15))
        _write(figure, TEXT_LEFT, 0.45, title, 14, INK, "bold")
        _write(figure, TEXT_LEFT, 0.72, subtitle, 9.5, MUTED)
        for row, panel in enumerate(panels):
            panel.draw(_cell(figure, MARGIN, 1.0 + row * CELL_HEIGHT, WIDTH - 2 * MARGIN))
        return encode(figure, kind)


def inline_svg(panel: Panel) -> str:
    """One panel as an element of a page, which shares its ids and styles with other panels."""
    with styled():
        figure = Figure((PAGE_CELL_WIDTH, CELL_HEIGHT), frameon=False)
        panel.draw(_cell(figure, 0, 0, PAGE_CELL_WIDTH))
        svg = encode(figure, "svg").decode()
    box = re.search(r'viewBox="[^"]*"', svg)
    assert box is not None
    body = svg[svg.index("</defs>") + len("</defs>") :]
    return f"<svg {box[0]}>" + re.sub(r'<g id="[^"]*"', "<g", body)


def _cell(figure: Figure, left: float, top: float, width: float) -> Axes:
    return add_axes(figure, left + 0.6, top + 0.5, width - 0.8, CELL_HEIGHT - 0.85)


def _write(
    figure: Figure, left: float, top: float, text: str, size: float, colour: str, weight: str = "normal"
) -> float:
    """Returns where the text ends."""
    across, down = figure.get_size_inches()
    room = int((across - MARGIN - left) * 72 / (0.56 * size))
    text = shorten(printable(text), max(room, 10), placeholder=" ...")
    drawn = figure.text(left / across, 1 - top / down, text, size=size, color=colour, weight=weight)
    return float(drawn.get_window_extent().x1 / figure.dpi)


def _header(figure: Figure, answers: Sequence[Answer], runs: Sequence[RunView]) -> None:
    for position, (answer, run, colour) in enumerate(zip(answers, runs, run_colours(runs), strict=False)):
        top, left = 0.45 + position * (2 * LINE_HEIGHT + 0.08), TEXT_LEFT
        if len(answers) > 1:
            left = _write(figure, left, top, f"{run.label}:", 11, colour, "bold") + 0.1
        name = wording.VERDICT_NAMES[answer.verdict]
        left = _write(
            figure, left, top, name, 14 if len(answers) == 1 else 11, VERDICT_COLOURS[answer.verdict], "bold"
        )
        _write(figure, left + 0.09, top, wording.scope(answer), 11.5 if len(answers) == 1 else 10, INK)
        _write(figure, TEXT_LEFT, top + LINE_HEIGHT, wording.picture_subtitle(answer), 9, MUTED)


def _budget(axes: Axes, bars: Sequence[tuple[str, ServerMemory]]) -> None:
    colours = part_colours([memory for _, memory in bars])
    widest = max(max(memory.gpu_total_bytes, sum(memory.gpu_bytes.values()), 1) for _, memory in bars) / GIB
    keys: dict[str, Patch] = {}
    for row, (title, memory) in enumerate(bars):
        left, total, free = 0.0, memory.gpu_total_bytes / GIB, free_bytes(memory)
        axes.barh(row, total, 0.5, color=GRID)
        for part in budget_parts(memory, colours):
            size = part.size_bytes / GIB
            axes.barh(row, size, 0.5, left, color=part.colour, ec=PAPER, lw=0.6)
            if size > 0.035 * widest:
                text = (
                    f"{part.name} {size:.1f}"
                    if size > 0.008 * widest * (len(part.name) + 6)
                    else f"{size:.1f}"
                )
                axes.text(
                    left + size / 2,
                    row + 0.02,
                    printable(text),
                    ha="center",
                    va="center",
                    size=8,
                    color=PAPER,
                )
            keys[part.name] = Patch(color=part.colour)
            left += size
        axes.plot([total, total], [row - 0.28, row + 0.3], color=INK, lw=1.6, clip_on=False)
        remark = spare_phrase(memory)
        axes.text(0, row - 0.36, printable(title), size=8, color=MUTED)
        axes.text(widest, row - 0.36, remark, size=8, ha="right", color=MUTED if free >= 0 else RED)
    axes.set(xlim=(0, widest), ylim=(len(bars) - 0.6, -0.6))
    axes.set_axis_off()
    title = "Each GPU in the worst batch, GiB"
    axes.annotate(title, (0, 1), (0, 6), "axes fraction", "offset points", size=9.5, weight="bold")
    names = [printable(name) for name in keys]
    size = 8 if sum(len(name) + 6 for name in names) < 160 else 7
    where: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "borderaxespad": 0.2}
    axes.legend(list(keys.values()), names, ncols=max(1, len(keys)), handlelength=0.8, fontsize=size, **where)
