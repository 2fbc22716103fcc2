"""Where candidates run: in this process, on its cores, or on a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from kvplan._errors import InputError

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # yields results in the jobs' order

_CONNECT_TIMEOUT_S = 10
_WORKER_WAIT_S = 60


@contextmanager
def mapper(workers: int | None, cluster: str | None) -> Iterator[Map]:
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    if cluster is not None:
        with _dask(cluster) as on_cluster:
            yield on_cluster
    elif (workers or _cores()) == 1 or multiprocessing.current_process().daemon:
        yield map
    else:
        with _processes(workers or _cores()) as on_cores:
            yield on_cores


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _processes(workers: int) -> Iterator[Map]:
    # Forked workers start with the package loaded, and the caller's script needs no __main__ guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, context, initializer=_follow_parent)
    try:
        yield pool.map
    except BaseException:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive it however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _dask(address: str) -> Iterator[Map]:
    """Dask runs the jobs of a lost worker again, and jobs are deterministic."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask: pip install '.[cluster]' in kvplan's source") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_S)
        except TimeoutError:
            raise InputError(
                f"The Dask cluster at {address} has no workers. Start one with `dask worker`."
            ) from None
        yield client.get_executor(pure=False).map  # type: ignore[no-untyped-call]
