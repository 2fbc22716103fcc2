"""The plan's worst prefill batch, run through the real indexer."""

from kvplan.validate.kernels.check import check_kernels

__all__ = ["check_kernels"]
