"""The kinds of file that an answer can be written as. Each renderer loads when it is used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvplan.cli.outputs import Renderers

if TYPE_CHECKING:
    from kvplan.planner.answer import Answer

SUFFIXES = ("json", "html", "csv", "png", "svg")


def renderers_of(answers: Sequence["Answer"], labels: Sequence[str]) -> Renderers:
    def json() -> str:
        from kvplan.planner.saved import to_json

        return to_json(answers[0])

    def html() -> str:
        from kvplan.report.page import render_page

        return render_page(answers, labels)

    def csv() -> str:
        from kvplan.report.timeline_csv import render_csv

        return render_csv(answers, labels)

    def picture(kind: str) -> bytes:
        from kvplan.report.plots.sheet import render_picture

        return render_picture(answers, labels, kind)

    return {
        "json": json,
        "html": html,
        "csv": csv,
        "png": lambda: picture("png"),
        "svg": lambda: picture("svg"),
    }
