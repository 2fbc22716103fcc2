from dataclasses import replace

import pytest

import kvplan
from kvplan.planner.scenario import Scenario
from kvplan.validate.checks import Check
from kvplan.validate.suite import Suite
from kvplan.workload.workload import Workload

PASSED = Check("a check", "passed", "here")


@pytest.fixture(scope="module")
def plan():
    return kvplan.simulate(
        Scenario(launch=("--tp-size 8",), workload=Workload(input=9000, output=9, requests=2))
    )


def failed(plan, more_tokens=0, **more_bytes):
    (server,) = plan.servers
    memory = replace(
        server.memory,
        max_total_num_tokens=server.memory.max_total_num_tokens + more_tokens,
        gpu_bytes={part: size + more_bytes.get(part, 0) for part, size in server.memory.gpu_bytes.items()},
    )
    report = Suite(replace(plan, servers=(replace(server, memory=memory),))).report([PASSED])
    assert report.checks[-1] == PASSED
    assert report.status == ("failed" if report.checks[:-1] else "passed")
    return [check.name for check in report.checks[:-1]]


def test_a_doctored_figure_is_named(plan):
    assert failed(plan, more_tokens=64) == ["the plan's max_total_num_tokens"]
    assert failed(plan, kv_pool=-1, indexer_logits=1) == ["the plan's kv_pool", "the plan's indexer_logits"]
    assert failed(plan, weights=-(2**34)) == ["the plan's weights"]


def test_an_honest_plan_gains_no_check_even_if_an_estimate_has_moved(plan):
    assert failed(plan) == failed(plan, weights=2**20) == []
