import os
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CRASH, TWIN = ROOT / "examples" / "page-boundary.toml", ROOT / "examples" / "page-boundary-twin.toml"
RUN, PLAN = (
    ROOT / "tests" / "data" / "saved" / "run-v1.json",
    ROOT / "tests" / "data" / "saved" / "plan-v1.json",
)
TRACE = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,900,100\n0.5,2000,20\n0.7,50,300\n"


def test_json_has_the_promised_keys(planner, small):
    result = planner("recommend", *small, "--gpus", 1, "--workers", 1, "--json")
    answer = result.json
    assert (result.code, result.err, answer["verdict"], answer["format_version"]) == (0, "", "safe", 1)
    assert {"assumed", "servers", "failures", "metrics", "fix"} <= answer.keys()
    server, metrics = answer["servers"][0], answer["metrics"]
    assert {"role", "count", "command", "argv", "env"} <= server.keys()
    assert {"max_total_num_tokens", "host_bytes_per_node"} <= server["memory"].keys()
    assert {"weights", "kv_pool"} <= server["memory"]["gpu_bytes"].keys()
    assert {"input_tokens", "output_tokens", "output_tok_s"} <= metrics.keys()
    assert metrics["completed"] == 40
    assert metrics["ttft_ms"].keys() == metrics["tpot_ms"].keys() == {"mean", "p50", "p99"}


def test_the_command_on_the_screen_checks_as_safe(planner, small):
    screen = planner("recommend", *small, "--gpus", 1, "--workers", 1).out
    command = next(block for block in screen.split("\n\n") if "launch_server" in block)
    assert planner("check", *small, "--launch", command).out.startswith("SAFE")


def test_the_exit_code_follows_the_verdict(planner):
    crash = planner("simulate", CRASH, "--json")
    assert (crash.code, crash.json["verdict"]) == (1, "crashes")
    assert {"kind": "crash", "pool": "kv_pages", "count": 1}.items() <= crash.json["failures"][0].items()
    assert planner("simulate", "--scenario", TWIN).code == 0
    refused = planner("simulate", "--launch", "--tp-size 1")
    assert (refused.code, refused.out[:11]) == (1, "WON'T START")


def test_options_override_the_scenario_file_and_displace_what_they_contradict(planner):
    Path("s.toml").write_text(
        'model = "Qwen3-8B"\ngpu = "H100"\ngpus = 1\ninput = 500\noutput = 9\nrate = 5\nrequests = 8\n'
    )
    Path("t.csv").write_text(TRACE)
    setup = planner("simulate", "s.toml", "--gpu", "B200", "--concurrency", 2, "--json").json["setup"]
    assert (setup["gpu"]["name"], setup["model"]["name"]) == ("B200", "Qwen/Qwen3-8B")
    assert (setup["workload"]["rate"], setup["workload"]["concurrency"], setup["workload"]["input"]) == (
        None,
        2,
        500,
    )
    assert planner("simulate", "s.toml", "--trace", "t.csv", "--json").json["metrics"]["output_tokens"] == 420


def test_a_docker_line_and_a_trace_give_a_fix_and_a_report_without_the_secret(planner):
    Path("t.csv").write_text(TRACE)
    docker = (
        "docker run --gpus all -e HF_TOKEN=hf_secret123 lmsysorg/sglang:v0.5.10 "
        "python3 -m sglang.launch_server --model-path Qwen/Qwen3-8B "
        "--api-key secret456 --context-length 1024"
    )
    result = planner("check", "--launch", docker, "--trace", "t.csv", "-o", "report.html", "-o", "plan.json")
    assert (result.code, result.out[:8]) == (1, "DEGRADES")
    assert "SGLang 0.5.10" in result.out
    assert "  - --context-length 1024\n" in result.out
    written = Path("report.html").read_text() + Path("plan.json").read_text()
    assert not any(secret in result.out + result.err + written for secret in ("secret123", "secret456"))


def test_each_file_gets_the_type_of_its_suffix(planner, small):
    starts = {
        "a.json": b"{",
        "a.HTML": b"<!doctype",
        "a.csv": b"time_s,",
        "a.png": b"\x89PNG",
        "a.svg": b"<?xml",
    }
    result = planner(
        "simulate", *small, "--gpus", 1, "--json", *(word for name in starts for word in ("-o", name))
    )
    assert sorted(os.listdir()) == sorted(starts)
    assert all(Path(name).read_bytes().startswith(start) for name, start in starts.items())
    assert Path("a.json").read_text() == result.out


def test_a_failed_run_leaves_existing_files_as_they_were(planner, small, monkeypatch):
    for name in ("a.json", "a.csv"):
        Path(name).write_text("mine")
    assert planner("simulate", "--gpu", "nothing", "-o", "a.json").code == 2
    monkeypatch.setattr("kvplan.report.timeline_csv.render_csv", lambda *_: 1 / 0)
    assert planner("simulate", *small, "--gpus", 1, "-o", "a.json", "-o", "a.csv").code == 70
    assert {name: Path(name).read_text() for name in os.listdir()} == {"a.json": "mine", "a.csv": "mine"}


def test_an_input_is_never_overwritten(planner):
    Path("t.csv").write_text(TRACE)
    assert "is an input" in planner("simulate", "--trace", "t.csv", "-o", "./t.csv").refusal
    Path("s.toml").write_text('trace = "t.csv"\nlaunch = "--model Qwen3-8B"\n')
    assert "is an input" in planner("plot", "s.toml", "-o", "t.csv").refusal
    assert "is an input" in planner("check", "s.toml", "--attack-file", "t.csv").refusal
    assert Path("t.csv").read_text() == TRACE


@pytest.fixture
def survivor():
    """One request is harmless; many at once are not."""
    return ["check", CRASH, "--requests", 1, "--json"]


def test_an_attack_comes_as_a_trace_whose_command_replays_the_failure(planner, survivor):
    answer = planner(*survivor).json
    attack = answer["attack"]
    assert (answer["verdict"], os.listdir()) == ("survived", [attack["trace_file"]])
    replayed = planner(*shlex.split(attack["replay_command"])[1:], "--json")
    assert replayed.code == 1
    assert attack["failure"] in replayed.json["failures"]


def test_an_attack_is_saved_once_and_never_over_a_users_file(planner, survivor):
    name = planner(*survivor).json["attack"]["trace_file"]
    assert planner(*survivor).json["attack"]["trace_file"] == name
    Path(name).write_text("mine")
    assert planner(*survivor).json["attack"]["trace_file"] != name
    assert Path(name).read_text() == "mine"
    assert planner(*survivor, "--attack-file", "x.jsonl").json["attack"]["trace_file"] == "x.jsonl"


def test_plot_runs_a_scenario_and_never_replaces_an_unnamed_file(planner):
    Path("timeline.png").write_text("mine")
    assert planner("plot", CRASH, "--json").json == {"files": ["timeline-2.png"], "verdicts": ["crashes"]}
    assert Path("timeline.png").read_text() == "mine"
    assert Path("timeline-2.png").read_bytes().startswith(b"\x89PNG")


def test_plot_overlays_a_saved_run_and_a_scenario(planner):
    assert planner("plot", RUN, TWIN, "-o", "both.svg").code == 0
    assert all(f">{label}<" in Path("both.svg").read_text() for label in ("run-v1", "page-boundary-twin"))
    assert "one run" in planner("plot", RUN, PLAN, "-o", "both.json").refusal
