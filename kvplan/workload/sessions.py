"""How many of a trace's sessions are open at once, before the server's speed is known."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from kvplan._errors import InputError
from kvplan._units import NS_PER_S
from kvplan.workload.traffic import Request, Traffic

# A slow server, so that the count errs high.
_WAIT_NS: Final = 30 * NS_PER_S
_NS_PER_INPUT_TOKEN: Final = NS_PER_S // 1000
_NS_PER_OUTPUT_TOKEN: Final = NS_PER_S // 10
_NEVER: Final = 2**63 - 1


def with_open_sessions(traffic: Traffic, stated: int | None) -> Traffic:
    """Narrows `limits.sessions` from all of the trace's to those that overlap. `stated` is --sessions."""
    total, warnings = traffic.limits.sessions, traffic.warnings
    if not total:
        return traffic
    if stated is not None:
        count, certain = stated, _most_at_once(_lifetimes(traffic.requests, slow=False))
        if stated < certain and traffic.arrivals != "closed_loop":
            raise InputError(
                f"The trace has {certain:,} sessions open at once on any server, which is above --sessions "
                f"{stated:,}. A verdict covers only traffic within the limits: raise it."
            )
    elif traffic.concurrency is not None:
        # A session whose rows have all been taken holds a client; one client is opening a new session.
        count = min(total, _most_at_once(_row_spans(traffic.requests)) + traffic.concurrency - 1)
    else:
        count = _most_at_once(_lifetimes(traffic.requests, slow=True))
        if count < total:
            warnings += (
                f"The limit is {count:,} of the trace's {total:,} sessions open at once, as on a server that "
                "waits 30 s and then makes 10 tokens a second. --sessions states another.",
            )
    return replace(traffic, limits=replace(traffic.limits, sessions=count), warnings=warnings)


def _lifetimes(requests: Iterable[Request], *, slow: bool) -> Iterable[tuple[int, int]]:
    spans: dict[int, tuple[int, int]] = {}
    closed = set()
    for turn in requests:
        if turn.session is not None:
            opened, ended = spans.get(turn.session, (turn.arrival_ns, 0))
            sent = max(turn.arrival_ns, ended + turn.think_ns)
            takes = (
                _WAIT_NS + turn.input_tokens * _NS_PER_INPUT_TOKEN + turn.output_tokens * _NS_PER_OUTPUT_TOKEN
            )
            spans[turn.session] = opened, sent + takes * slow
            closed.add(turn.session if turn.closes_session else None)
    return ((opened, ended if session in closed else _NEVER) for session, (opened, ended) in spans.items())


def _row_spans(requests: Iterable[Request]) -> Iterable[tuple[int, int]]:
    spans: dict[int, tuple[int, int]] = {}
    for row, turn in enumerate(requests):
        if turn.session is not None:
            spans[turn.session] = spans.get(turn.session, (row,))[0], row if turn.closes_session else _NEVER
    return spans.values()


def _most_at_once(spans: Iterable[tuple[int, int]]) -> int:
    """Both ends of a span count as inside it."""
    starts, ends = map(sorted, zip(*spans, strict=True))
    most = ended = 0
    for started, start in enumerate(starts, 1):
        while ends[ended] < start:
            ended += 1
        most = max(most, started - ended)
    return most
