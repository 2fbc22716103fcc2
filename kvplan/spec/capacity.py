"""What one scheduler may hand out. With `Settings` and a `Release`, all that it needs to know."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Capacity:
    max_total_num_tokens: int  # the device KV pool, in whole pages
    max_running_requests: int
    extra_rows: int = 0  # a decode server's rows for requests that are not running yet
    state_slots: int = 0  # recurrent states, for models with linear attention
    state_slots_per_request: int = 0  # what SGLang sets aside for each running request
