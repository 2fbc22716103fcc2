"""kvplan's own trace: JSONL that holds every field of every request."""

import json
import os
from collections.abc import Iterable
from typing import Any, Final

from kvplan._files import AnyPath, write_atomically
from kvplan.workload.traffic import Request, Traffic

FORMAT: Final = "kvplan-trace"
FORMAT_VERSION: Final = 1


def write_trace(path: AnyPath, requests: Iterable[Request] | Traffic) -> None:
    """Writes a file that --trace replays exactly. Bare requests are sent at their `arrival_ns`."""
    header: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION, "arrivals": "timed"}
    if isinstance(requests, Traffic):
        settings = {name: getattr(requests, name) for name in ("arrivals", "concurrency", "session_timeout_s")}
        header |= {name: value for name, value in settings.items() if value is not None}
        requests = requests.requests
    content = "\n".join(map(json.dumps, [header, *map(_record, requests)])).encode() + b"\n"
    if os.fspath(path).endswith(".gz"):
        import gzip

        content = gzip.compress(content, mtime=0)
    write_atomically(path, content)


def _record(request: Request) -> dict[str, Any]:
    defaults = Request._field_defaults
    return {name: value for name, value in request._asdict().items() if defaults.get(name, ...) != value}
