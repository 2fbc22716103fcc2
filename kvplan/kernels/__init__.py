"""The DSA indexer in bounded memory. Only the names exported here are part of the API."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "kvplan.kernels needs torch: pip install '.[kernels]' in kvplan's source", name="torch"
    )

from kvplan.kernels.indexer import indexer_topk
from kvplan.kernels.kpool import kpool_topk

__all__ = ["indexer_topk", "kpool_topk"]
