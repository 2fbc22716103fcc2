"""The commands that ask the planner a question, and the one that draws its answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import kvplan
from kvplan._errors import InputError
from kvplan.cli import options
from kvplan.cli.command import Command, Given, Option, Section
from kvplan.cli.console import show, working
from kvplan.cli.options import GOALS, HARDWARE, SCENARIO, SEARCH, SERVERS, WORKLOAD
from kvplan.cli.outputs import Renderers, announce, output_files, suffix, unused_name, write_files

if TYPE_CHECKING:
    from kvplan.planner.answer import Answer
    from kvplan.planner.scenario import Scenario

SUFFIXES = ("json", "html", "csv", "png", "svg")
_LONGEST_LABEL = 28
_TITLES = {"recommend": "Searching", "check": "Checking", "simulate": "Simulating"}


def recommend(given: Given) -> int:
    """Choose the fastest flags that cannot overflow.

    Searches layouts and memory flags, keeps those that no traffic within the limits can break, and ranks them
    by simulated throughput. Given --rate and no --gpus, it finds the fewest GPUs.
    """
    return _answer("recommend", given)


def check(given: Given) -> int:
    """Judge existing flags, and find the smallest fix.

    Simulates the traffic, and bounds the worst that any traffic within the same limits can do.
    """
    return _answer("check", given)


def simulate(given: Given) -> int:
    """Run one workload on one deployment.

    Follows SGLang's scheduler step for step, and reports each pool's peak, any failure, and the speed.
    """
    return _answer("simulate", given)


def plot(given: Given) -> int:
    """Draw a scenario or a saved run, or overlay two.

    A scenario with --launch is simulated; without it, the recommended flags are. A run saved by `check` is
    drawn with its fix.
    """
    from kvplan.planner.saved import to_json

    sources = [*given.get("runs", ()), *([given["scenario"]] if "scenario" in given else [])]
    paths = output_files(given, SUFFIXES) or [unused_name("timeline.png")]
    _check_plot_sources(sources, paths, given)
    answers = [_run_to_plot(source, given) for source in sources or [None]]
    write_files(paths, _renderers(answers, _labels(sources)))
    if given.get("json"):
        show(to_json({"files": paths, "verdicts": [answer.verdict for answer in answers]}))
    announce(paths)
    return 0


def _answer(kind: str, given: Given) -> int:
    from kvplan.cli.scenario import read_scenario

    scenario = read_scenario(given)
    paths = output_files(given, SUFFIXES, (scenario.workload.trace, scenario.profile, *scenario.launch))
    answer = _ask(kind, scenario, given)
    if answer.attack:
        from kvplan.cli.attack import hand_over

        answer = hand_over(answer, scenario, given)
    renderers = _renderers([answer], ())
    write_files(paths, renderers)
    if given.get("json"):
        show(str(renderers["json"]()))
    else:
        from kvplan.report.terminal import render_answer

        show(render_answer(answer))
    announce(paths)
    return 0 if answer.verdict in ("safe", "survived") else 1


def _ask(kind: str, scenario: "Scenario", given: Given) -> "Answer":
    with working(_TITLES[kind]) as progress:
        if kind == "recommend":
            where = {name: given.get(name) for name in ("workers", "cluster")}
            return kvplan.recommend(scenario, progress=progress, **where)
        return (kvplan.check if kind == "check" else kvplan.simulate)(scenario, progress=progress)


def _renderers(answers: Sequence["Answer"], labels: Sequence[str]) -> Renderers:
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


def _is_saved_run(source: str) -> bool:
    return suffix(source) != "toml"


def _check_plot_sources(sources: Sequence[str], paths: Sequence[str], given: Given) -> None:
    from kvplan.cli.scenario import refuse_scenario_options

    if len(sources) > 2:
        raise InputError(f"plot draws one run or overlays two, not {len(sources)}.")
    if len(sources) == 2 and "json" in map(suffix, paths):
        raise InputError("A JSON file holds one run. Write the overlay as .png, .svg, .html or .csv.")
    if sources and "scenario" not in given and all(map(_is_saved_run, sources)):
        refuse_scenario_options(given, "a saved run is drawn as it was saved")


def _run_to_plot(source: str | None, given: Given) -> "Answer":
    from kvplan.cli.scenario import read_scenario
    from kvplan.planner.saved import load_answer

    if source is not None and source != given.get("scenario") and _is_saved_run(source):
        return load_answer(source)
    scenario = read_scenario(given if source is None else given | {"scenario": source})
    return _ask("simulate" if scenario.launch else "recommend", scenario, given)


def _labels(sources: Sequence[str]) -> list[str]:
    """Short enough for a legend: the files' names, or else their folders'."""
    paths = [Path(source) for source in sources]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        labels = [name[-_LONGEST_LABEL:].lstrip("_") for name in names]
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    return ["first", "second"]


_FILES = "Write a file, its type by suffix: .json, .html, .csv, .png or .svg. Repeatable."
_ATTACK_FILE = Option(
    "--attack-file",
    "FILE",
    "Where to save traffic that is found to break the flags. Default: a new attack-*.jsonl beside the first "
    "-o file, or in the current folder.",
)
_RUNS = Option(
    "", "RUN", "A run saved with -o run.json, or a .toml scenario. One or two.", field="runs", repeats=True
)

RECOMMEND = Command(
    "recommend",
    recommend,
    (HARDWARE, GOALS, *WORKLOAD, SERVERS, SEARCH, SCENARIO, options.results(_FILES, _ATTACK_FILE)),
    (
        "planner recommend --gpus 8 --host-ratio 1",
        "planner recommend --model Qwen3-32B --gpu H100 --input 2k-8k --output 500 \\",
        "  --rate 10 --tpot 40ms",
        "planner recommend --trace requests.jsonl -o plan.json -o report.html",
    ),
)
CHECK = Command(
    "check",
    check,
    (SERVERS, HARDWARE, *WORKLOAD, SCENARIO, options.results(_FILES, _ATTACK_FILE)),
    (
        'planner check --launch "--tp 8 --mem-fraction-static 0.92" --input 120k',
        "planner check --launch serve.sh --trace requests.jsonl -o report.html",
        "planner check --launch prefill.yaml --launch decode.yaml --sglang 0.5.10",
    ),
)
SIMULATE = Command(
    "simulate",
    simulate,
    (SERVERS, HARDWARE, *WORKLOAD, SCENARIO, options.results(_FILES, _ATTACK_FILE)),
    (
        'planner simulate --launch "--tp 8" --input 8k --output 1k --concurrency 64',
        'planner simulate --launch "--tp 8" --replicas 4 --trace day.csv -o run.json',
        "planner simulate scenario.toml --sglang 0.5.10 --json",
    ),
)
PLOT = Command(
    "plot",
    plot,
    (
        Section("What to draw", (_RUNS, options.SCENARIO_OPTION)),
        options.results("Write .png, .svg, .html, .csv or .json. Repeatable. Default: a new timeline.png."),
        options.briefly(SERVERS, HARDWARE, *WORKLOAD, GOALS, SEARCH),
    ),
    (
        'planner plot --launch "--tp 8" --input 8k --output 1k -o memory.png',
        "planner plot run.json -o memory.svg",
        "planner plot before.json after.json -o comparison.html",
    ),
)
