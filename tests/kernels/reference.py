"""A slow float64 indexer that shares nothing with the package, and batches that are hard to get right."""

import numpy as np
import torch

from kvplan.kernels.inputs import Inputs

_CODES = np.arange(256)
_EXPONENTS, _MANTISSAS = _CODES >> 3 & 15, (_CODES & 7) / 8
_E4M3 = np.where(_CODES < 128, 1, -1) * np.where(
    _EXPONENTS == 0, _MANTISSAS * 2.0**-6, (1 + _MANTISSAS) * 2.0 ** (_EXPONENTS - 7)
)
PATTERNS = ("random", "ascending", "descending", "tied", "zeros", "few_values")


def reference_scores(q, k, k_scale, weights, starts, ends):
    """Each row's scores, by position."""
    q, k = (tensor.view(torch.uint8).cpu().numpy() for tensor in (q, k))
    k, k_scale, weights = _E4M3[k], k_scale.cpu().numpy(), weights.cpu().numpy().astype(np.float64)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        yield weights[row] @ np.maximum(_E4M3[q[row]] @ k[start:end].T, 0) * k_scale[start:end]


def reference_topk(inputs, top_k):
    """In the form of `in_order`."""
    rows = reference_scores(*inputs[:4], inputs.starts.tolist(), inputs.ends.tolist())
    chosen = [sorted(np.argsort(-scores, kind="stable")[:top_k].tolist()) for scores in rows]
    return [row + [-1] * (top_k - len(row)) for row in chosen]


def in_order(result):
    """Each row's leading positions sorted. A -1 that is not at the end stays where it shows."""
    rows = result.tolist()
    counts = [len(row) - row.count(-1) for row in rows]
    return [sorted(row[:count]) + row[count:] for row, count in zip(rows, counts, strict=True)]


def ragged_windows(rng, requests):
    """Causal windows for (rows, keys) pairs, some of them emptied or cut at the front."""
    starts, ends, key = [], [], 0
    for rows, keys in requests:
        for row in range(rows):
            end = key + max(0, keys - (rows - 1 - row))
            starts.append(rng.choice([key, end, rng.integers(key, end + 1)], p=[0.7, 0.1, 0.2]))
            ends.append(end)
        key += keys
    return starts, ends


def make_inputs(rng, windows, keys, heads, head_dim, pattern="random", device="cpu"):
    """Small integers, whose scores no order of summation rounds."""
    starts, _ = windows
    q, k = rng.integers(-2, 3, (len(starts), heads, head_dim)), rng.integers(-2, 3, (keys, head_dim))
    k_scale, weights = 2.0 ** rng.integers(-1, 2, keys), rng.integers(-3, 4, (len(starts), heads))
    if pattern in ("ascending", "descending", "tied"):
        q[:], k[:], weights[:] = 1, 1, -1 if pattern == "descending" else 1
        k_scale = np.ones(keys) if pattern == "tied" else np.arange(1, keys + 1)
    elif pattern == "zeros":  # +0.0 and -0.0 must tie
        weights[:], k_scale = 0, rng.choice([-1.0, 1.0], keys)
    elif pattern == "few_values":
        k = k[rng.integers(0, min(3, max(keys, 1)), keys)]
    tensors = [torch.tensor(array, dtype=torch.float32) for array in (q, k, k_scale, weights)]
    tensors[:2] = [tensor.to(torch.float8_e4m3fn) for tensor in tensors[:2]]
    tensors += [torch.tensor(np.array(bounds), dtype=torch.int32) for bounds in windows]
    return Inputs(*(tensor.to(device) for tensor in tensors))


def least_budget(plan):
    """The smallest budget that `plan(budget_bytes)` accepts."""
    low, high = 1, 2**40
    while low < high:
        middle = (low + high) // 2
        try:
            plan(middle)
            high = middle
        except ValueError:
            low = middle + 1
    return low
