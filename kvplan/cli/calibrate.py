"""`planner calibrate`: measurements in, a profile out."""

from kvplan.cli import options
from kvplan.cli.command import Command, Given, Option, Section
from kvplan.cli.console import show, working
from kvplan.cli.outputs import announce, output_files, unused_name, write_files


def calibrate(given: Given) -> int:
    """Fit the estimates to a log or a benchmark.

    Writes a profile that --profile applies. A start-up log or server info corrects memory; a benchmark result
    corrects step times. Without --launch, the flags are read from those files.
    """
    from kvplan.cli.scenario import read_scenario
    from kvplan.planner.calibrate import calibrate
    from kvplan.planner.profile_file import FORMAT_VERSION, profile_json
    from kvplan.planner.saved import to_json
    from kvplan.report.calibration import render_calibration

    updating = {name: value for name, value in given.items() if name != "profile"}  # it may be rewritten
    paths = output_files(updating, ["json"]) or [unused_name("profile.json")]
    with working("Calibrating"):
        result = calibrate(read_scenario(given), given.get("evidence", ()))
    write_files(paths, {"json": lambda: profile_json(result.profile)})
    if given.get("json"):
        found = {"profile": result.profile, "corrections": result.corrections, "notes": result.notes}
        show(to_json({"format_version": FORMAT_VERSION, **found, "files": paths}))
    else:
        show(render_calibration(result, paths[0]))
    announce(paths)
    return 0


_FILES = "Start-up logs, server-info JSON or benchmark results, of one deployment."
CALIBRATE = Command(
    "calibrate",
    calibrate,
    (
        Section(
            "What was measured",
            (Option("", "FILE...", _FILES, field="evidence", repeats=True), options.SCENARIO_OPTION),
        ),
        options.HARDWARE,
        options.SERVERS,
        options.results("Where to write the profile, as .json. Default: a new profile.json."),
    ),
    (
        "planner calibrate serve.log --gpu H200 -o profile.json",
        'planner calibrate bench.jsonl --launch "--tp 8" -o profile.json',
        "planner recommend --profile profile.json",
    ),
)
