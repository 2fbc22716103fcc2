"""From a `Workload` to the `Traffic` of one run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvplan._files import AnyPath
from kvplan.workload.clients import as_clients_send, with_arrivals
from kvplan.workload.generate import generate, generated_defaults, generated_limits
from kvplan.workload.options import check_workload
from kvplan.workload.table import RequestTable
from kvplan.workload.traffic import Limits, Request, Traffic
from kvplan.workload.workload import Workload


def build_traffic(workload: Workload, default_requests: int) -> Traffic:
    """`default_requests` applies where neither --requests, sessions nor a trace says how many."""
    check_workload(workload)
    if workload.trace is not None:
        from kvplan.workload.replay import trace_traffic  # the readers load only when there is a trace

        return trace_traffic(workload)
    requests, warnings = generate(workload, default_requests)
    traffic = Traffic(requests, "backlog", generated_limits(workload), warnings=tuple(warnings))
    return with_arrivals(as_clients_send(traffic, workload), workload)


def workload_limits(workload: Workload) -> Limits:
    """The same for every seed and number of generated requests."""
    check_workload(workload)
    return generated_limits(workload) if workload.trace is None else build_traffic(workload, 0).limits


def workload_defaults(workload: Workload) -> dict[str, Any]:
    """What was filled in, by the option's name. The number of requests is the caller's to add."""
    limits = workload_limits(workload)
    if workload.trace is not None:
        from kvplan.workload.replay import trace_defaults

        defaults = trace_defaults(workload)
    else:
        defaults = generated_defaults(workload)
        if workload.rate is None and workload.concurrency is None:
            defaults["arrivals"] = "backlog"
    if workload.max_input is None:
        defaults["max_input"] = limits.max_input_tokens
    if workload.max_output is None:
        defaults["max_output"] = limits.max_output_tokens
    return defaults


def write_trace(path: AnyPath, requests: Iterable[Request] | Traffic) -> None:
    """Writes a file that --trace replays exactly. Bare requests are sent at their `arrival_ns`."""
    from kvplan.workload.traces.native import write_native

    write_native(path, requests)


def head(traffic: Traffic, count: int) -> Traffic:
    """The first `count` requests, under the same limits. Sessions stay whole, so there may be a few more."""
    if len(traffic.requests) <= count:
        return traffic
    table = RequestTable.of(traffic.requests)
    if all(session is None for session in table.values("session")):
        return replace(traffic, requests=table[:count])
    turns = Counter(table.column("session"))
    kept: set[int | None] = set()
    rows = []
    for row, session in enumerate(table.column("session")):
        if session is not None and session in kept:
            rows.append(row)
        elif count > 0:
            count -= 1 if session is None else turns[session]
            kept.add(session)
            rows.append(row)
    return replace(traffic, requests=table.take(rows))


def mean_lengths(traffic: Traffic) -> tuple[float, float]:
    """Of the input and the output, in tokens. A session's turn counts its new tokens."""
    table = RequestTable.of(traffic.requests)
    count = max(1, len(table))
    return sum(table.column("input_tokens")) / count, sum(table.column("output_tokens")) / count
