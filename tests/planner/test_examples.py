"""The known crashes. Their figures and texts are those of the upstream reports and of recorded runs."""

from dataclasses import replace
from pathlib import Path

import pytest

from kvplan import check, simulate
from kvplan.planner.scenario_file import read_scenario

EXAMPLES = Path(__file__).parents[2] / "examples"
CRASHES = {
    "hisparse-host-full": ("hisparse_logical", ["NotImplementedError"]),
    "indexer-logits": ("gpu_bytes", ["CUDA out of memory", "Tried to allocate 18.1"]),
    "page-boundary": ("kv_pages", ["Try to allocate 148 tokens", "Avaliable tokens: 2048"]),
    "session-leak": ("kv_pages", ["memory leak detected", "available_size=3738", "session_held=139"]),
    "hisparse-buffer-growth": ("hisparse_device", ["HiSparse _grow_device_buffers failed"]),
}


def example(name):
    return read_scenario(EXAMPLES / f"{name}.toml")


def series(answer, name):
    return next(series for series in answer.timeline if series.name == name)


@pytest.mark.parametrize("name", CRASHES)
def test_the_crash_is_predicted(name):
    pool, texts = CRASHES[name]
    answer = simulate(example(name))
    crash = answer.failures[-1]
    assert (answer.verdict, crash.kind, crash.pool) == ("crashes", "crash", pool)
    assert crash.time_s > 0
    assert all(text in crash.message for text in texts)


@pytest.mark.parametrize("name", CRASHES)
def test_its_twin_is_one_change_away_and_lives(name):
    original, twin = (
        [line for line in (EXAMPLES / f"{stem}.toml").read_text().splitlines() if not line.startswith("#")]
        for stem in (name, f"{name}-twin")
    )
    assert sum(a != b for a, b in zip(original, twin, strict=True)) == 1
    answer = simulate(example(f"{name}-twin"))
    assert answer.verdict in ("safe", "survived")
    assert answer.metrics.completed == answer.metrics.requests


@pytest.mark.parametrize("name", [name for name in CRASHES if name != "session-leak"])
def test_its_fix_checks_as_safe(name):
    scenario = example(name)
    fix = check(scenario).fix
    assert len(fix.changes) <= 3
    assert check(replace(scenario, launch=tuple(server.command for server in fix.servers))).verdict == "safe"


def test_no_flag_helps_the_leak_and_the_answer_says_what_does():
    answer = check(example("session-leak"))
    assert answer.fix is None
    assert "upgrade" in " ".join(answer.notes)
    assert "without prompt logprobs" in " ".join(answer.notes)


def test_the_leak_grows_as_recorded_while_nothing_checks_for_it():
    scenario = example("session-leak")
    unchecked = f"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE=0 sglang serve {scenario.launch[0]}"
    runs = [
        simulate(replace(scenario, launch=(unchecked,), workload=replace(scenario.workload, turns=turns)))
        for turns in (2, 3, 4)
    ]
    assert [series(run, "kv_pages").values[-1] for run in runs] == [119, 358, 717]


def test_the_indexer_runs_out_while_the_kv_pool_is_far_from_full():
    pages = series(simulate(example("indexer-logits")), "kv_pages")
    assert max(pages.values) < pages.capacity / 4


def test_the_host_pools_fill_and_a_later_release_recomputes():
    host = series(simulate(example("hisparse-host-full")), "hisparse_host")
    assert max(host.values) > 0.99 * host.capacity
    assert simulate(example("hisparse-host-full-twin")).metrics.retractions > 0
