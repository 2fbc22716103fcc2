"""Have SGLang's own allocator repeat a replay's calls, in the interpreter that has it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from kvplan._files import AnyPath
from kvplan.validate.allocators.pages import StampedPages
from kvplan.validate.checks import Check
from kvplan.validate.engine import recorder
from kvplan.validate.engine.environment import engine_release, find_interpreter
from kvplan.validate.engine.schema import driver_for

_NAME = "free pages in SGLang's allocator"
_MOST_WORK = 4000  # its kernels are interpreted, one request at a time
_TIMEOUT_S = 600


def check_engine_allocator(pages: StampedPages, engine_python: AnyPath) -> Check:
    release, size = engine_release(engine_python), pages.allocator.page_size
    where, calls = f"SGLang {release}'s allocator, on the CPU", _affordable(pages.calls or [])
    if not calls:
        return Check(_NAME, "not-run", where, detail="the replay allocated nothing")
    job = {"driver": driver_for(release).module, "tokens": pages.allocator.pages * size, "page_size": size}
    outcome = _run(job | {"calls": calls}, engine_python)
    if isinstance(outcome, str):
        return Check(_NAME, "not-run", where, detail=outcome)
    steps = [call[1:] for call in calls if call[0] == "step"]
    for (step, predicted), measured in zip(steps, outcome["free_tokens"], strict=False):
        if predicted != measured:
            return Check(_NAME, "failed", where, predicted // size, measured // size, "", f"step {step:,}")
    if outcome["fault"]:
        step = steps[min(len(outcome["free_tokens"]), len(steps) - 1)][0]
        return Check(_NAME, "failed", where, detail=f"by step {step:,}: {outcome['fault']}")
    predicted, measured = min(tokens for _, tokens in steps), min(outcome["free_tokens"])
    refusals = sum(call[-1] is None for call in calls)
    detail = f"the fewest, in {steps[-1][0]:,} steps" + (
        f"; it refused the same {refusals:,} calls" * bool(refusals)
    )
    return Check(_NAME, "passed", where, predicted // size, measured // size, "", detail)


def _affordable(calls: list[Any]) -> list[Any]:
    """Whole steps from the start, as many as the interpreter gets through in half a minute."""
    work = 0
    for number, call in enumerate(calls):
        if call[0] in ("extend", "decode"):
            work += len(call[1])
        elif call[0] == "step" and work > _MOST_WORK:
            return calls[: number + 1]
    return calls if any(call[0] == "step" for call in calls) else []


def _run(job: dict[str, Any], engine_python: AnyPath) -> dict[str, Any] | str:
    """The outcome, or why there is none."""
    script = Path(__file__).with_name("in_engine.py")
    with tempfile.TemporaryDirectory(prefix="kvplan-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job))
        # -c keeps this package's folder, whose modules could shadow SGLang's imports, off the path.
        launch = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        command = [find_interpreter(engine_python), "-c", launch, str(script), recorder.__path__[0]]
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=os.environ | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            return f"SGLang's allocator did not finish in {_TIMEOUT_S} s"
        if not (folder / "outcome.json").exists():
            if done.returncode < 0:
                return f"SGLang's allocator was ended by signal {-done.returncode}"
            last_line = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
            return f"SGLang's allocator did not run without a GPU: {last_line}"
        outcome: dict[str, Any] = json.loads((folder / "outcome.json").read_text())
        return outcome
