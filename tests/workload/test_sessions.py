"""The limit on open sessions that a trace gives."""

import json

import pytest

from kvplan._errors import InputError


def trace(sessions, gap_s, delay_s=0):
    """Sessions of two short turns. On the slow server that the count assumes, each turn takes 31 s."""
    turn = {"input_length": 10, "output_length": 10}
    rows = []
    for session in range(sessions):
        first = {} if gap_s is None else {"timestamp": session * gap_s * 1000}
        rows += [turn | {"session_id": session} | more for more in (first, {"delay": delay_s * 1000})]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("text", "options", "limit"),
    [
        (trace(50, 100), {}, 1),
        (trace(50, 10), {}, 7),
        (trace(50, 10, delay_s=100), {}, 17),
        (trace(50, 100), {"speedup": 10}, 7),
        (trace(50, 100), {"keep_sessions_open": True}, 50),
        (trace(50, 100), {"sessions": 20}, 20),
        (trace(50, None), {}, 50),
        (trace(50, None), {"concurrency": 4}, 4),
        (trace(50, None), {"concurrency": 4, "keep_sessions_open": True}, 50),
    ],
    ids=lambda value: "trace" if isinstance(value, str) else str(value),
)
def test_only_sessions_that_overlap_count(load, text, options, limit):
    assert load(text, **options).limits.sessions == limit


def test_the_assumed_speed_is_stated(load):
    assert "7 of the trace's 50 sessions open at once, as on" in load(trace(50, 10)).warnings[0]


def test_a_stated_limit_must_cover_the_trace(load):
    with pytest.raises(InputError, match="11 sessions open at once"):
        load(trace(50, 10, delay_s=100), sessions=10)


def test_speedup_scales_delays_without_arrival_times(load):
    assert load(trace(1, None, delay_s=4), speedup=2).requests[1].think_ns == 2 * 10**9
