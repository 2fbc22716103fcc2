"""Servers in YAML: Compose services, Kubernetes pods, and the mappings of --config files and recipes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kvplan._errors import InputError
from kvplan.spec.launch.documents import load_documents
from kvplan.spec.launch.found import Launch, Neighbours, image_release, is_server_entrypoint
from kvplan.spec.launch.placeholders import is_secret_name, placeholder
from kvplan.spec.launch.shell.expansion import Budget, Scope
from kvplan.spec.launch.shell.script import Shell
from kvplan.spec.launch.shell.words import tokenize
from kvplan.spec.launch.shell.wrappers import MENTIONS_SERVER, read_env_file
from kvplan.spec.launch.tokens import is_flag
from kvplan.spec.releases.options import options_of_any_release

Mapping = dict[str, Any]

_POD_VARIABLE = re.compile(r"\$\(([A-Z_][A-Z0-9_]*)\)")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$\{(?:[^{}$]|\$\{[^{}$]*\}|\$\w){0,500}\}|\$[A-Za-z_]\w*")
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True)
class _Place:
    """What the mappings around a value say about it."""

    path: tuple[str, ...] = ()
    replicas: int | None = None
    env: dict[str, str] = field(default_factory=dict)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _whole(value: Any) -> int | None:
    number = re.fullmatch(r"([0-9]{1,6})|\$\{\w+:?-([0-9]{1,6})\}", value) if isinstance(value, str) else None
    return int(number[1] or number[2]) if number else None


def _mappings(value: Any, place: _Place) -> Iterator[tuple[Mapping, _Place]]:
    for item in value if isinstance(value, list) else []:
        yield from _mappings(item, place)
    if not isinstance(value, dict):
        return
    counts = map(_whole, (value.get("replicas"), _at(value, "deploy", "replicas"), value.get("scale")))
    place = replace(place, replicas=next((n for n in counts if n is not None), place.replicas))
    yield value, place
    for key, child in value.items():
        if isinstance(child, dict | list):
            env = place.env | _group_variables(value, key)
            yield from _mappings(child, _Place((*place.path, key), place.replicas, env))


def _group_variables(parent: Mapping, key: str) -> dict[str, str]:
    """What a LeaderWorkerSet gives its pods."""
    if key not in ("leaderTemplate", "workerTemplate"):
        return {}
    follows = key == "workerTemplate" and "leaderTemplate" in parent
    return {"LWS_GROUP_SIZE": str(_whole(parent.get("size")) or 1), "LWS_WORKER_INDEX": str(int(follows))}


@dataclass(slots=True)
class _Reader:
    files: Neighbours
    config_maps: dict[str, Mapping]
    budget: Budget = field(default_factory=Budget)

    def shell(self, env: dict[str, str], image: Any = None, gpus: int | None = None) -> Shell:
        shell = Shell(
            self.files, Scope(self.budget), image=image if isinstance(image, str) else None, gpus=gpus
        )
        shell.export(env)
        return shell

    def container(self, spec: Mapping, place: _Place) -> list[Launch]:
        parts = [spec.get(key) for key in ("entrypoint", "command", "args")]
        if not any(parts) or place.replicas == 0 or _is_aside(place.path):
            return []
        image, env = spec.get("image"), place.env | self.environment(spec, place)
        if place.path[:1] == ("services",):
            host = self.shell(read_env_file(self.files.read(".env") or "")).scope
            parts, image = [_interpolate(part, host) for part in parts], _interpolate(image, host)
            env = {name: _interpolate(value, host) for name, value in env.items()}
        shell = self.shell(env, image, _gpus(spec))
        words = [word for part in parts for word in _words(part, shell.scope)]
        words = [self.substitute(word, env) for word in words]
        strings = [part for part in parts if part is not None]
        if len(strings) == 1 and isinstance(strings[0], str) and _is_script(strings[0], place):
            shell.read(self.substitute(strings[0], env))
        elif words and (not words[0].startswith("--") or is_server_entrypoint(shell.image, words)):
            shell.run(words, {})
        return [replace(launch, replicas=place.replicas) for launch in shell.found()]

    def substitute(self, text: str, env: dict[str, str]) -> str:
        def value(match: re.Match[str]) -> str:
            self.budget.spend(len(env.get(match[1], "")))
            known = match[1] in env and not is_secret_name(match[1])
            return env[match[1]] if known else placeholder(match[1])

        return _POD_VARIABLE.sub(value, text)

    def environment(self, spec: Mapping, place: _Place) -> dict[str, str]:
        env: dict[str, Any] = {}
        for name in _items(spec.get("env_file")):
            env |= read_env_file(self.files.read(str(_at(name, "path") or name)) or "")
        for source in _items(spec.get("envFrom")):
            env |= self.config_maps.get(str(_at(source, "configMapRef", "name")), {})
        for entry in (item for key in ("environment", "env", "envs") for item in _items(spec.get(key))):
            if isinstance(entry, dict) and isinstance(entry.get("name"), str):
                value = self.pod_value(entry, place)
                known = {k: v for k, v in (place.env | env).items() if isinstance(v, str)}
                self.budget.spend(len(known))
                env[entry["name"]] = self.substitute(value, known) if isinstance(value, str) else None
            elif isinstance(entry, dict):
                env |= entry
            elif isinstance(entry, str) and "=" in entry:
                env[entry.partition("=")[0]] = entry.partition("=")[2]
        return {name: value for name, value in env.items() if isinstance(value, str)}

    def pod_value(self, entry: Mapping, place: _Place) -> Any:
        field_path = str(_at(entry, "valueFrom", "fieldRef", "fieldPath"))
        for suffix, name in (("/size']", "LWS_GROUP_SIZE"), ("/worker-index']", "LWS_WORKER_INDEX")):
            if field_path.endswith(suffix):
                return place.env.get(name)
        source = _at(entry, "valueFrom", "configMapKeyRef")
        from_map = _at(self.config_maps, str(_at(source, "name")), str(_at(source, "key")))
        return entry.get("value", from_map or placeholder(entry["name"]))

    def loose_scripts(self, spec: Mapping, place: _Place) -> list[Launch]:
        """A command under any other key: a job's `run`, a chart's values, an anchor by itself."""
        launches = []
        for text in (item for value in spec.values() for item in _items(value)):
            if isinstance(text, str) and MENTIONS_SERVER.search(text):
                shell = self.shell(self.environment(spec, place), spec.get("image"))
                shell.read(text)
                launches += [replace(launch, replicas=place.replicas) for launch in shell.found()]
        return launches


def _is_script(command: str, place: _Place) -> bool:
    """Compose splits a command into words, line ends and all; other tools hand it to a shell."""
    plain = place.path[:1] == ("services",) and not re.search("[;&|]", command)
    return not (plain or command.lstrip().startswith("-"))


def _is_aside(path: tuple[str, ...]) -> bool:
    """Templates for anchors, probes and hooks start no server of their own."""
    return any(key.startswith("x-") or key.endswith(("Probe", "initContainers", "lifecycle")) for key in path)


def _interpolate(value: Any, host: Scope) -> Any:
    if isinstance(value, list):
        return [_interpolate(item, host) for item in value]
    if not isinstance(value, str):
        return value
    return _COMPOSE_VARIABLE.sub(lambda match: "$" if match[0] == "$$" else host.text(match[0]), value)


def _words(part: Any, scope: Scope) -> list[str]:
    if isinstance(part, str):
        return [w for token in tokenize(part) if token.kind == "word" for w in scope.fields(token.text)]
    words = []
    for item in _items(part):
        text = item if isinstance(item, str) else json.dumps(item)
        flag, _, value = text.partition(" ")
        words += [flag, value.strip()] if is_flag(flag) and "=" not in flag and value.strip() else [text]
    return words


def _gpus(spec: Mapping) -> int | None:
    for device in _items(_at(spec, "deploy", "resources", "reservations", "devices")):
        return _whole(_at(device, "count")) or len(_items(_at(device, "device_ids"))) or None
    return _whole(_at(spec, "resources", "limits", "nvidia.com/gpu"))


def _as_flag(key: str) -> str:
    return "--" + key.lstrip("-").replace("_", "-")


def is_config(mapping: Mapping) -> bool:
    options = options_of_any_release()
    known = [options.get(_as_flag(key)) for key in mapping]
    sets_memory = any(o and o.kind == "modelled" and o.key != "--model-path" for o in known)
    flags = [key for key, option in zip(mapping, known, strict=True) if option or key in ("tp", "dp")]
    nested = any(isinstance(mapping[key], dict) for key in ("model", "config") if key in mapping)
    enough = 2 * len(flags) > len(mapping) and (sets_memory or len(flags) == len(mapping) > 0)
    return enough and not nested


def config_argv(mapping: Mapping) -> list[str]:
    argv = []
    for key, value in mapping.items():
        flag = _as_flag(key)
        option = options_of_any_release().get(flag)
        switch = _SWITCH.get(value.lower()) if isinstance(value, str) else None
        if switch is not None and (option is None or option.takes == "0"):
            argv += [flag] * switch
        elif isinstance(value, dict):
            argv += [flag, json.dumps(_typed(value))]
        elif value not in (None, []):
            argv += [flag, *map(str, _items(value))]
    return argv


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    is_literal = isinstance(value, str) and re.fullmatch(
        r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?", value
    )
    return json.loads(value) if is_literal else value


def _recipes(mappings: list[tuple[Mapping, _Place]]) -> list[Launch]:
    """Mappings of flags. A recipe keeps the rest under keys such as `prefill_workers` and `container`."""
    everything = {key: value for mapping, _ in mappings for key, value in mapping.items()}
    image = next((v for k in ("image", "container") if isinstance(v := everything.get(k), str)), "")
    model = next((v for m, place in mappings if place.path == ("model",) and (v := m.get("path"))), None)
    configs = [(m, place) for m, place in mappings if is_config(m) and not _is_aside(place.path)]
    launches = []
    for mapping, place in configs:
        if any(place.path[: len(outer.path)] == outer.path != place.path for _, outer in configs[:64]):
            continue
        argv = config_argv(mapping)
        role = next(
            (r for key in reversed(place.path) for r in ("prefill", "decode") if r in key.lower()), None
        )
        if role and "--disaggregation-mode" not in argv:
            argv += ["--disaggregation-mode", role]
        if isinstance(model, str) and not {"--model", "--model-path"} & set(argv):
            argv = ["--model-path", model, *argv]
        env = everything.get(f"{role or 'aggregated'}_environment")
        env = {k: v for k, v in env.items() if isinstance(v, str)} if isinstance(env, dict) else {}
        replicas = _whole(everything.get(f"{role or 'agg'}_workers")) or place.replicas
        launches.append(Launch(tuple(argv), env, image_release(image), replicas))
    return launches


def read_manifests(documents: list[Any], files: Neighbours) -> list[Launch]:
    documents = [{"args": d} if isinstance(d, list) and d and isinstance(d[0], str) else d for d in documents]
    mappings = list(_mappings(documents, _Place()))
    config_maps = {
        str(_at(mapping, "metadata", "name")): mapping["data"]
        for mapping, _ in mappings
        if mapping.get("kind") == "ConfigMap" and isinstance(mapping.get("data"), dict)
    }
    for data in config_maps.values():
        files.inline |= {name: text for name, text in data.items() if isinstance(text, str)}
    reader = _Reader(files, config_maps)
    for read in (reader.container, reader.loose_scripts):
        if launches := [launch for mapping, place in mappings for launch in read(mapping, place)]:
            return launches
    return _recipes(mappings)


def read_config(path: str, files: Neighbours) -> list[str]:
    """The flags in the file that --config names."""
    text = files.read(path)
    if text is None:
        raise InputError(
            f"The launch takes its flags from --config {path[:200]}, which is not here. "
            "Put that file beside the launch, or give it to --launch itself."
        )
    documents = [document for document in load_documents(text) if document is not None]
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise InputError(f"{path[:200]} must hold one mapping of flags, such as `tp-size: 8`.")
    return config_argv(documents[0]) if documents else []
