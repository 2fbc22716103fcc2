"""The environment variables that change what a server does with memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from kvplan._errors import InputError

SPECULATION_OVERLAP = "SGLANG_ENABLE_SPEC_V2"
EXTRA_ROWS = "SGLANG_DISAGGREGATION_NUM_PRE_ALLOCATE_REQS"


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "y", "false", "0", "no", "n"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes", "y")


def _number(kind: Callable[[str], float], least: float, most: float = 2**40) -> Callable[[str], float]:
    def convert(text: str) -> float:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            raise ValueError(text)
        return value

    return convert


# Variable: the field of `Settings` that it sets, how it is read, and an example.
SETTINGS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": ("clip_max_new_tokens", _number(int, 0), "4096"),
    "SGLANG_INIT_NEW_TOKEN_RATIO": ("init_new_token_ratio", _number(float, 0), "0.7"),
    "SGLANG_MIN_NEW_TOKEN_RATIO_FACTOR": ("min_new_token_ratio_factor", _number(float, 0), "0.14"),
    "SGLANG_NEW_TOKEN_RATIO_DECAY_STEPS": ("new_token_ratio_decay_steps", _number(int, 1), "600"),
    "SGLANG_RETRACT_DECODE_STEPS": ("retract_decode_steps", _number(int, 0), "20"),
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": ("strict_idle_check", _switch, "0"),
    "SGLANG_DSA_MQA_LOGITS_FREE_MEM_FRACTION": ("logits_free_memory_fraction", _number(float, 0, 1), "0.2"),
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": ("bootstrap_timeout_s", _number(int, 0), "300"),
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": ("waiting_timeout_s", _number(int, 0), "300"),
    SPECULATION_OVERLAP: ("overlap_schedule", _switch, "1"),
    EXTRA_ROWS: ("decode_extra_slots", _number(int, 0), "64"),
}


def read_variable(name: str, text: str) -> Any:
    _, convert, example = SETTINGS[name]
    try:
        return convert(text)
    except ValueError:
        raise InputError(f"{name} cannot be {text[:40]!r}. Write a value such as {example}.") from None


@lru_cache(maxsize=256)
def plain_settings(env: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """The fields of `Settings` that `env` sets outright."""
    plain = SETTINGS.keys() - {SPECULATION_OVERLAP, EXTRA_ROWS}
    return {SETTINGS[name][0]: read_variable(name, text) for name, text in env if name in plain}
