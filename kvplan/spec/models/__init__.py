"""From what a user calls a model to its facts: a preset, a config.json, or a name on the Hub."""

import os
import re
from dataclasses import replace

from kvplan._errors import InputError, did_you_mean
from kvplan.spec.model import Model
from kvplan.spec.models.presets import PRESETS, preset_named
from kvplan.spec.models.quantization import quantized, weight_format_named

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_CACHE_FOLDER = re.compile(r"models--[\w.-]+?--([\w.-]+)")


def model_names() -> list[str]:
    """The presets' Hub names. Each also answers to its last part, in any case."""
    return [model.name for model in PRESETS]


def find_model(name: str, quantization: str | None = None) -> Model:
    """The model that `--model-path name --quantization quantization` would load."""
    model = _find(name)
    if quantization is None:
        return model
    weight_format = weight_format_named(quantization, model)
    # SGLang quantizes to fp8 as it loads. The 4-bit formats need a checkpoint of their own.
    if weight_format not in (model.weight_format, "bf16", "fp8") and model in PRESETS:
        family = _last_part(model.name).removesuffix("-FP8").removesuffix("-NVFP4").removesuffix("-W4AFP8")
        return preset_named(f"{family}-{weight_format}") or quantized(model, quantization)
    return quantized(model, quantization)


def _find(name: str) -> Model:
    path = os.path.expanduser(name)
    if os.path.isfile(path) or os.path.isfile(os.path.join(path, "config.json")):
        from kvplan.spec.models.files import read_model

        return read_model(path)
    if preset := preset_named(_last_part(name)):
        if "/" not in name or name.lower() == preset.name.lower():
            return preset
        return replace(preset, name=name)  # a path on the serving machine, or a mirror
    if os.path.isdir(path):
        raise InputError(f"The folder {name} has no config.json. Name the model's folder, or a preset.")
    if _HUB_NAME.fullmatch(name) and not name.endswith(".json"):
        from kvplan.spec.models.files import fetch_model

        return fetch_model(name, _way_out(name))
    if "/" in name or name.endswith(".json"):
        raise InputError(f"The model {name} does not exist on this machine.{_way_out(name)}")
    raise InputError(f"Unknown model {name!r}.{_way_out(name)}")


def _last_part(name: str) -> str:
    if cached := _HUB_CACHE_FOLDER.search(name):
        return cached[1]
    return name.rstrip("/").rpartition("/")[2].rpartition("--")[2]


def _way_out(name: str) -> str:
    close = did_you_mean(_last_part(name), map(_last_part, model_names()))
    return f"{close} Give --model a preset (see `planner models`), a Hub name, or the path of a config.json."
