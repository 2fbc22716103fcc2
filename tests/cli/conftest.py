import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from kvplan.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def refusal(self):
        """The one message of a run that was refused as bad input."""
        assert (self.code, self.out) == (2, "")
        assert self.err.count("Error: ") == 1
        assert "Traceback" not in self.err
        return self.err


@pytest.fixture(autouse=True)
def plain_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "KVPLAN_DEBUG", "KVPLAN_ENGINE_PYTHON"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def planner(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        return Result(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spawn():
    """The command as a process of its own."""

    def start(*words, python=(), env=None, **streams):
        command = [sys.executable, *python, "-m", "kvplan", *words]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | streams
        return subprocess.Popen(command, env=os.environ | (env or {}), **streams)

    return start


@pytest.fixture
def small():
    """A question that takes a moment."""
    return [
        "--model",
        "Qwen3-8B",
        "--gpu",
        "H100",
        "--input",
        "1k-2k",
        "--output",
        "100-300",
        "--requests",
        "40",
    ]
