"""Run scenarios through the real SGLang scheduler, in the interpreter that has it."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Final

from kvplan._errors import InputError
from kvplan._files import AnyPath
from kvplan.validate.engine.environment import engine_release, find_interpreter
from kvplan.validate.engine.recorder.job import Json
from kvplan.validate.engine.schema import complete, driver_for

Progress = Callable[[int, int], object]

# Imports recorder/ as a package of its own, so that the other interpreter sees nothing else of ours.
_LAUNCH: Final = """
import importlib, sys, types
sys.modules["kvplan_recorder"] = package = types.ModuleType("kvplan_recorder")
package.__path__ = [sys.argv[1]]
importlib.import_module("kvplan_recorder.main").main(*sys.argv[2:])
"""


def record(
    scenarios: Sequence[Json], engine_python: AnyPath, *, progress: Progress | None = None
) -> list[Json]:
    """A recording of each scenario. A crash of the engine is a result; any other failure is an error."""
    recordings = []
    for index, result in enumerate(try_to_record(scenarios, engine_python, progress=progress)):
        if isinstance(result, str):
            raise InputError(f"Scenario {index} could not be recorded: {result}")
        recordings.append(result)
    return recordings


def try_to_record(
    scenarios: Sequence[Json], engine_python: AnyPath, *, progress: Progress | None = None
) -> list[Json | str]:
    """For each scenario its recording, or the reason why there is none.

    The engine is imported once for each distinct `env`, which takes longer than most scenarios do.
    """
    release = engine_release(engine_python)
    jobs = [complete(scenario, release) for scenario in scenarios]
    with tempfile.TemporaryDirectory(prefix="kvplan-") as name:
        folder = Path(name)
        paths = [folder / f"{index:06}.job" for index in range(len(jobs))]
        for path, job in zip(paths, jobs, strict=True):
            path.write_text(json.dumps(job | {"unread": driver_for(release).unread}))
        recorder = str(Path(__file__).with_name("recorder"))
        command = [find_interpreter(engine_python), "-c", _LAUNCH, recorder, driver_for(release).module, name]
        with open(folder / "log", "wb") as log:
            _run(command, folder, log, lambda done: progress and progress(done, len(jobs)))
        return [_result(path) for path in paths]


def _run(command: list[str], folder: Path, log: IO[bytes], on_done: Callable[[int], object]) -> None:
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},  # so that an interrupted run leaves nothing behind
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout is not None
            done = 0
            while process.stdout.read(1):
                done += 1
                on_done(done)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _result(job: Path) -> Json | str:
    if job.with_suffix(".json").exists():
        recording: Json = json.loads(job.with_suffix(".json").read_text())
        return recording
    if job.with_suffix(".error").exists():
        return job.with_suffix(".error").read_text()
    if job.with_name("import.error").exists():
        return f"SGLang did not import without a GPU: {job.with_name('import.error').read_text()}"
    last_lines = job.with_name("log").read_text(errors="replace").strip().splitlines()[-1:]
    return f"the recorder ended early. {''.join(last_lines)}".strip()
