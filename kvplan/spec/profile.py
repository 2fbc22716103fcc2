"""Measurements of one deployment that correct our estimates."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Profile:
    """The default corrects nothing."""

    free_at_start_offset_bytes: int = 0  # measured less estimated, before the weights load
    weights_scale: float = 1.0
    cuda_graphs_scale: float = 1.0
    prefill_time_scale: float = 1.0
    decode_time_scale: float = 1.0
