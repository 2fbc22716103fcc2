"""The invariant `sound bounds`: no traffic within the limits breaks a configuration that is `safe`."""

from dataclasses import replace
from itertools import islice

import pytest

from benchmarks.edge_cases import broken_promises, edge_case, hostile_traffic
from benchmarks.soundness import cases, on_the_engine
from kvplan import Scenario, Workload, check, simulate
from kvplan.planner.adversary import find_attack
from kvplan.planner.bounds import deployment_bounds, tokens
from tests.deployments import deployment_and_traffic
from tests.engine_parser import engine_python


def failures_of(case):
    return [failure for traffic in hostile_traffic(case) for failure in broken_promises(case, traffic)[0]]


@pytest.mark.parametrize("first_seed", [0, 1000, 2000, 3000])
def test_sound_bounds(first_seed):
    for case in islice(cases(first_seed), 50):
        assert not failures_of(case), f"seed {case.seed}"


@pytest.mark.engine
def test_sound_bounds_on_the_real_scheduler():
    tally = on_the_engine(3, first_seed=0, engine_python=engine_python())
    assert (tally["configurations"], tally["failed"]) == (3, 0)


@pytest.mark.parametrize(
    ("label", "share"),
    [
        ("KV pages", 0.9),
        ("HiSparse logical and host pages", 0.8),
        ("HiSparse device pages", 0.8),
        ("last request after retraction", 0.6),
        ("one request", 0.9),
        ("context length", 0.99),
        ("request rows", 0.7),
        ("pages held by sessions", 0.7),
    ],
)
def test_a_loosened_bound_is_caught(label, share):
    def loosened(bound):
        return (
            replace(bound, holds=share * bound.worst_case <= bound.capacity)
            if bound.label == label
            else bound
        )

    def leans_on_it(case):
        return any(b.label == label and b.holds and b.worst_case > b.capacity for b in case.bounds)

    drawn = filter(None, (edge_case(seed, judge=loosened) for seed in range(1500)))
    assert any(failures_of(case) for case in drawn if leans_on_it(case))


def test_a_loosened_reserve_is_caught(monkeypatch):
    monkeypatch.setattr(tokens, "reserve_against_retraction", lambda env: env.output // 2)
    drawn = islice(cases(0), 500)
    assert any(
        failures_of(case) for case in drawn if "reserved decode tokens" in {b.label for b in case.bounds}
    )


def test_a_loosened_gpu_bound_is_caught():
    """Counting one request where a batch holds many would pass flags that long cache hits break."""
    launch = "--tp-size 4 --chunked-prefill-size 16384 --mem-fraction-static 0.85"
    scenario = Scenario(model="GLM-5.3-Flash", sglang="0.5.20", workload=Workload(output=256, requests=8))
    assert simulate(replace(scenario, launch=(f"{launch} --prefill-max-requests 1",))).verdict == "safe"

    deployment, traffic = deployment_and_traffic(replace(scenario, launch=(launch,)))
    attack = find_attack(deployment, traffic.limits, deployment_bounds(deployment, traffic.limits))
    assert (attack.failure.kind, attack.failure.pool) == ("crash", "gpu_bytes")


def test_a_loosened_host_bound_is_caught():
    """A node that only just holds the estimated pools does not hold those that lighter weights leave."""
    launch = "--tp-size 8 --disaggregation-mode decode --enable-hisparse --max-running-requests 2"
    scenario = Scenario(launch=(f"{launch} --mem-fraction-static 0.85",), workload=Workload(requests=4))
    host = next(bound for bound in simulate(scenario).bounds if bound.pool == "host_ram")
    pinned = simulate(scenario).servers[0].memory.host_bytes_per_node
    tight = replace(scenario, host_ram=simulate(scenario).setup.host_ram_bytes - host.capacity + pinned)
    assert simulate(tight).verdict == "survived"
    assert simulate(replace(tight, launch=(f"{launch} --mem-fraction-static 0.86",))).verdict == "wont-start"


def test_a_pool_without_one_whole_buffer_admits_nothing():
    """SGLang 1.0.1 stalls at once with a pool of 768, although the requests would never fill a buffer."""
    launch = (
        "--tp-size 8 --disaggregation-mode decode --max-running-requests 1 --mem-fraction-static 0.85"
        " --disaggregation-decode-extra-slots 0 --num-reserved-decode-tokens 1"
        " --enable-hisparse --max-total-tokens"
    )
    workload = Workload(input=600, output=60, requests=2)
    small, large = (
        simulate(Scenario(launch=(f"{launch} {pool}",), workload=workload)) for pool in (768, 8192)
    )
    assert [bound.label for bound in small.bounds if not bound.holds] == ["HiSparse device pages"]
    assert (small.verdict, large.verdict) == ("degrades", "safe")


@pytest.mark.parametrize("sglang", ["0.5.10", "1.0.1"])
def test_a_buffer_of_part_of_a_page_is_never_safe(sglang):
    """The real 0.5.10 dies in `alloc_device_buffer`, and the real 1.0.1 does not start."""
    launch = (
        "--tp-size 8 --disaggregation-mode decode --max-running-requests 4 --mem-fraction-static 0.85"
        """ --enable-hisparse --hisparse-config '{"top_k":2048,"device_buffer_size":6000}'"""
    )
    answer = check(
        Scenario(launch=(launch,), sglang=sglang, workload=Workload(input="8k", output=100, requests=4))
    )
    assert answer.verdict == {"0.5.10": "crashes", "1.0.1": "wont-start"}[sglang]
    assert [change.flag for change in answer.fix.changes] == ["--hisparse-config"]
    assert '"device_buffer_size":6016' in answer.fix.servers[0].command


@pytest.mark.parametrize("sglang", ["0.5.10", "0.5.23", "1.0.1"])
def test_chunked_turns_need_the_radix_cache_before_1_0(sglang):
    """The real scheduler fails an assertion on such a turn, but only if it sets ignore_eos."""
    launch = (
        "--enable-streaming-session --disable-radix-cache --chunked-prefill-size 512 --max-running-requests 8"
    )
    workload = Workload(input=1000, output=20, sessions=2, turns=3)
    answer = check(
        Scenario(model="Llama-3.1-8B-Instruct", launch=(launch,), sglang=sglang, workload=workload)
    )
    if sglang == "1.0.1":
        assert answer.verdict == "safe"
        return
    assert (answer.verdict, answer.attack.failure.kind) == ("survived", "crash")
    assert [change.flag for change in answer.fix.changes] == ["--disable-radix-cache"]
    assert "--disable-radix-cache" not in answer.fix.servers[0].command


def test_a_parked_chunk_can_get_the_last_request_aborted():
    """SGLang 1.0.1 aborts a request here, although each fits the pool alone."""
    launch = (
        "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION=64 sglang serve --page-size 16 --max-total-tokens 1152"
        " --chunked-prefill-size 128 --max-running-requests 4"
    )
    workload = Workload(input=670, output=400, requests=1)
    answer = check(Scenario(model="Llama-3.1-8B-Instruct", launch=(launch,), workload=workload))
    assert [bound.label for bound in answer.bounds if not bound.holds and bound.risk == "loss"] == [
        "last request after retraction"
    ]
    assert (answer.verdict, answer.attack.failure.kind) == ("survived", "abort")
