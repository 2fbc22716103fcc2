"""From a `Workload` to the `Traffic` of one run."""

import math
from array import array
from collections import Counter
from dataclasses import replace
from typing import Any

from kvplan.workload.draws import poisson_arrivals
from kvplan.workload.generate import generate, generated_defaults, generated_limits
from kvplan.workload.native import write_trace
from kvplan.workload.options import check_workload
from kvplan.workload.table import RequestTable
from kvplan.workload.traffic import Limits, Traffic
from kvplan.workload.workload import Workload

__all__ = ["build_traffic", "head", "mean_lengths", "workload_defaults", "workload_limits", "write_trace"]


def build_traffic(workload: Workload, default_requests: int) -> Traffic:
    """`default_requests` applies where neither --requests, sessions nor a trace says how many."""
    check_workload(workload)
    requests, warnings = generate(workload, default_requests)
    traffic = Traffic(requests, "backlog", generated_limits(workload), warnings=tuple(warnings))
    return _with_arrivals(_as_clients_send(traffic, workload), workload)


def workload_limits(workload: Workload) -> Limits:
    """The same for every seed and number of generated requests."""
    check_workload(workload)
    return generated_limits(workload)


def workload_defaults(workload: Workload) -> dict[str, Any]:
    """What was filled in, by the option's name. The number of requests is the caller's to add."""
    limits = workload_limits(workload)
    defaults = generated_defaults(workload)
    if workload.rate is None and workload.concurrency is None:
        defaults["arrivals"] = "backlog"
    if workload.max_input is None:
        defaults["max_input"] = limits.max_input_tokens
    if workload.max_output is None:
        defaults["max_output"] = limits.max_output_tokens
    return defaults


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


def _as_clients_send(traffic: Traffic, workload: Workload) -> Traffic:
    table, limit = RequestTable.of(traffic.requests), traffic.limits.max_output_tokens
    outputs, warnings = table.column("output_tokens"), traffic.warnings
    if max(outputs) > limit:
        cut = sum(tokens > limit for tokens in outputs)
        warnings += (f"--max-output ends {cut:,} of {len(table):,} outputs early, at {limit:,} tokens.",)
        outputs = array("i", (min(tokens, limit) for tokens in outputs))
    table = table.replace(
        output_tokens=outputs,
        max_new_tokens=outputs if workload.ignore_eos else limit,
        ignore_eos=workload.ignore_eos,
        logprob_start_len=workload.logprob_start_len,
    )
    if workload.keep_sessions_open:
        table = table.replace(closes_session=False)
    return replace(traffic, requests=table, warnings=warnings, session_timeout_s=workload.session_timeout_s)


def _with_arrivals(traffic: Traffic, workload: Workload) -> Traffic:
    table = RequestTable.of(traffic.requests)
    if workload.concurrency is not None:
        requests = table.replace(arrival_ns=0)
        return replace(traffic, requests=requests, arrivals="closed_loop", concurrency=workload.concurrency)
    if workload.rate == math.inf:  # as benchmark clients spell a backlog
        return replace(traffic, requests=table.replace(arrival_ns=0), arrivals="backlog", concurrency=None)
    if workload.rate is not None:
        requests = table.replace(arrival_ns=poisson_arrivals(workload.rate, len(table), workload.seed))
        return replace(traffic, requests=requests, arrivals="timed", concurrency=None)
    return traffic
