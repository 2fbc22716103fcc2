"""A rehearsal of one rank on one GPU, with no model."""

from kvplan.validate.hardware.check import check_hardware, missing_gpu

__all__ = ["check_hardware", "missing_gpu"]
