"""The invariant `determinism`, over any number of workers; and that no worker outlives its search."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache

import psutil
import pytest
from distributed import Client, LocalCluster

from kvplan import Scenario, Workload, recommend

SCENARIO = Scenario(
    model="Llama-3.1-8B-Instruct",
    gpu="L40S",
    gpus=2,
    workload=Workload(input="4k-12k", output="400", requests=64),
)


@cache
def alone():
    return recommend(SCENARIO, workers=1)


def test_determinism_on_several_cores():
    assert recommend(SCENARIO, workers=3) == alone()


def test_determinism_on_a_dask_cluster_that_loses_a_worker():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        victims = list(client.run(os.getpid).values())[:1]

        def kill_a_worker(done, total):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)

        answer = recommend(SCENARIO, cluster=cluster.scheduler_address, progress=kill_a_worker)
    assert not victims
    assert answer == alone()


SEARCH = """
import time, kvplan
def pause(done, total):
    print("searching", flush=True)
    time.sleep(600)
kvplan.recommend(kvplan.Scenario(), workers=2, progress=pause)
"""


def living_members(group):
    count = 0
    for process in psutil.process_iter(["status"]):
        with suppress(ProcessLookupError):
            count += process.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) == group
    return count


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_no_process_is_left_behind(stop):
    def as_at_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", SEARCH], preexec_fn=as_at_a_terminal, **options) as search:
        search.stdout.readline()
        assert living_members(search.pid) == 3
        if stop == "ctrl-c":
            os.killpg(search.pid, signal.SIGINT)
        else:
            search.kill()
    deadline = time.monotonic() + 60
    while living_members(search.pid) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert living_members(search.pid) == 0
