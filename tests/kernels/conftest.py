import gc
import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from kvplan.kernels.deep_gemm_backend import find_scorer
from tests.kernels.deep_gemm_standin import standin

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


class Target(NamedTuple):
    backend: str
    device: torch.device
    head_dim: int
    cases: int  # the interpreter can afford few


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device("cuda")


@pytest.fixture
def interpreter():
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, the Triton kernels are compiled and not interpreted")
    gc.freeze()  # which makes the collections that the interpreter needs quick
    yield
    gc.unfreeze()


@pytest.fixture
def install_deep_gemm(monkeypatch):
    def install(module):
        monkeypatch.setitem(sys.modules, "deep_gemm", module)
        find_scorer.cache_clear()

    yield install
    find_scorer.cache_clear()


@pytest.fixture(
    params=[
        "torch",
        "triton-interpreted",
        "deep_gemm-0.1.4",
        "deep_gemm-0.2.5",
        *(pytest.param(f"{name}-cuda", marks=pytest.mark.gpu) for name in ("torch", "triton", "deep_gemm")),
    ]
)
def target(request, install_deep_gemm):
    """Every backend, wherever it can run. A version stands for the stand-in of that wheel."""
    backend, _, where = request.param.partition("-")
    if where == "cuda":
        device = request.getfixturevalue("cuda")
        if backend == "deep_gemm" and isinstance(find_scorer(), str):
            pytest.skip(find_scorer())
        return Target(backend, device, 128, 40)
    if not where:
        return Target(backend, torch.device("cpu"), 128, 24)
    request.getfixturevalue("interpreter")
    if backend == "deep_gemm":
        install_deep_gemm(standin(where))
    return Target(backend, torch.device("cpu"), 32, 2)
