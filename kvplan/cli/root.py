"""`planner` itself: its commands, in the order that the help lists them."""

from kvplan.cli.answers import CHECK, RECOMMEND, SIMULATE
from kvplan.cli.calibrate import CALIBRATE
from kvplan.cli.command import Command, Given, Option, Section
from kvplan.cli.console import show
from kvplan.cli.listings import GPUS, MODELS, RELEASES
from kvplan.cli.plot import PLOT
from kvplan.cli.validate import VALIDATE


def planner(_: Given) -> int:
    """Predict an SGLang server's memory, and choose launch flags that never overflow.

    `planner COMMAND --help` lists a command's options. The exit code is 0 for safe or survived; 1 for
    degrades, crashes, wont-start or a failed check; 2 for bad input.
    """
    from importlib.metadata import version

    show(f"kvplan {version('kvplan')}\n")  # --version is the only way to get here
    return 0


PLANNER = Command(
    "planner",
    planner,
    (Section("Options", (Option("--version", "", "Print the version."),)),),
    (
        "planner recommend --gpus 8 --host-ratio 1",
        "planner check --launch serve.sh --trace requests.jsonl -o report.html",
    ),
    (RECOMMEND, CHECK, SIMULATE, PLOT, CALIBRATE, VALIDATE, MODELS, GPUS, RELEASES),
)
