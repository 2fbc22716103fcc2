"""DeepGEMM's scoring call on a CPU: its signatures, its demands, its padding and its garbage."""

import gc
import inspect
from types import SimpleNamespace

import torch

from tests.kernels.reference import reference_scores

_FP8 = "q, kv, weights, ks, ke, clean_logits=False, max_seqlen_k=0"
_FP4 = "q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end"
_FP4_OPTIONS = "clean_logits=False, max_seqlen_k=0, logits_dtype=torch.float"
_FIRST = {"fp8_mqa_logits": _FP8, "fp8_fp4_mqa_logits": f"{_FP4}, {_FP4_OPTIONS}"}
# As the sgl-deep-gemm wheels define them. test_deep_gemm.py holds this table against the wheels.
SIGNATURES = {
    "0.1.0": _FIRST,
    "0.1.4": _FIRST,
    "0.1.7": _FIRST,
    "0.2.3.post2": _FIRST | {"fp8_fp4_mqa_logits": f"{_FP4}, {_FP4_OPTIONS}, schedule_meta=None"},
    "0.2.5": {"fp8_fp4_mqa_logits": f"{_FP4}, max_seqlen_k, schedule_meta=None"},
}


def standin(version, names=None):
    functions = SIGNATURES[version]
    return SimpleNamespace(**{name: _function(version, name, functions[name]) for name in names or functions})


def _function(version, name, parameters):
    signature = inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch}))

    def function(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        q, (k, k_scale), weights, starts, ends = call.args[:5]
        if name == "fp8_fp4_mqa_logits" and isinstance(q, tuple):
            q, q_scale = q
            assert q_scale is None
        width = call.arguments["max_seqlen_k"]
        assert width > 0 or "clean_logits" in call.arguments
        assert not call.arguments.get("clean_logits")
        _check(q, k, k_scale, weights, starts, ends, width)
        return _logits(version, (q, k, k_scale, weights), starts.tolist(), ends.tolist(), width)

    function.__name__, function.__signature__ = name, signature
    return function


def _check(q, k, k_scale, weights, starts, ends, width):
    """The real one checks the types. A bad window or base address hangs it or corrupts memory."""
    rows, heads, dim = q.shape
    assert heads in (32, 64) and dim in (32, 64, 128) and rows and len(k)
    assert q.dtype == k.dtype == torch.float8_e4m3fn and k_scale.dtype == weights.dtype == torch.float32
    assert starts.dtype == ends.dtype == torch.int32
    assert weights.shape == (rows, heads) and starts.shape == ends.shape == (rows,)
    assert k.shape == (len(k_scale), dim)
    assert all(tensor.is_contiguous() for tensor in (q, k, k_scale, weights, starts, ends))
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (q, k, k_scale, weights))
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        assert 0 <= start <= end <= len(k) and (not width or end - start <= width)


def _logits(version, tensors, starts, ends, width):
    (rows, heads, _), keys = tensors[0].shape, len(tensors[1])
    multiple = 8 if version == "0.1.0" and not width else 256
    stride = -(-(width or keys + 256) // multiple) * multiple
    gc.collect()  # Triton's interpreter leaves the last logits in a reference cycle
    logits = torch.empty(-(-rows // (128 // heads)) * (128 // heads), stride)
    cells = logits.numpy()
    cells[:, 0::2], cells[:, 1::2] = float("nan"), float("inf")
    for row, scores in enumerate(reference_scores(*tensors, starts, ends)):
        first = 0 if width else starts[row]
        cells[row, first : first + len(scores)] = scores
    return logits[:rows, : width or keys]
