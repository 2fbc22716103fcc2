import pytest

from kvplan._units import NS_PER_S
from kvplan.sim.simulate import simulate
from tests.sim.cluster.setups import fixed_times, generated, listed, request, series, unified

STREAMING = {"enable_streaming_session": True, "disable_overlap_schedule": True}


def run(deployment, traffic):
    return simulate(deployment, traffic, step_times=fixed_times(100, 10))


def turns(count, think_s, session=0, closes=True):
    return [
        request(
            640, 11, session=session, think_ns=think_s * NS_PER_S, closes_session=closes and n == count - 1
        )
        for n in range(count)
    ]


@pytest.mark.parametrize("arrivals", ["timed", "closed_loop", "backlog"])
def test_turns_follow_each_other_after_the_think_time(arrivals):
    result = run(unified(**STREAMING), listed(turns(3, 5), arrivals, concurrency=2))
    assert result.metrics.duration_s == pytest.approx(3 * 0.2 + 2 * 5)
    assert result.metrics.ttft_ms.p99 == pytest.approx(100)
    assert series(result, "kv_pages").values[-1] == 0


def test_a_session_left_open_keeps_its_pages_and_its_row():
    result = run(unified(**STREAMING), listed(turns(2, 1, closes=False)))
    assert series(result, "kv_pages").values[-1] == -(-(2 * 651 - 1) // 64)
    assert series(result, "request_rows").values[-1] == 1


def test_a_turn_after_the_timeout_is_refused():
    result = run(unified(**STREAMING), listed(turns(3, 20), session_timeout_s=10))
    (failure,) = result.failures
    assert (failure.kind, failure.count, result.metrics.completed) == ("timeout", 2, 1)
    assert failure.message == "Invalid request: session id 0 does not exist"


@pytest.mark.parametrize(("timeout_s", "kinds"), [(None, ["stall"]), (30, [])])
def test_idle_sessions_block_the_rows_until_they_time_out(timeout_s, kinds):
    requests = [*turns(1, 0, 0, closes=False), *turns(1, 0, 1, closes=False), request(640, 11, at_s=1)]
    result = run(unified(max_running_requests=2, **STREAMING), listed(requests, session_timeout_s=timeout_s))
    assert [failure.kind for failure in result.failures] == kinds
    assert all(failure.pool == "request_rows" for failure in result.failures)
    assert (result.metrics.duration_s > 30) == (timeout_s is not None)


@pytest.mark.parametrize("router", ["round_robin", "least_loaded", "prefix_affinity"])
def test_a_session_stays_on_its_replica(router):
    traffic = generated(input=640, output=11, sessions=5, turns=2)
    assert run(unified(3, router, **STREAMING), traffic).metrics.cached_tokens == 5 * 650
