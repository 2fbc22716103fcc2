"""The simulator as plain Python, even where the wheel compiled it: compiled methods cannot be tapped."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_CLUSTER = "kvplan.sim.cluster.cluster"
# Callers catch and subclass what the interface defines, so both copies use the one, and its `Req`.
_SHARED = tuple(f"kvplan.sim.scheduler.{name}" for name in ("interface", "req", "tokens"))


class _SourceFinder:
    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules or not path:
            return None
        return spec_from_file_location(name, Path(path[0], f"{name.rpartition('.')[2]}.py"))


@cache
def interpreted_cluster() -> ModuleType:
    """A second copy of the compiled modules, from their source. Other callers keep the fast ones."""
    import_module(_CLUSTER)
    compiled = {
        name: module
        for name, module in list(sys.modules.items())
        if name.startswith(("kvplan.sim.cluster.", "kvplan.sim.scheduler."))
        and name not in _SHARED
        and str(module.__file__).endswith(tuple(EXTENSION_SUFFIXES))
    }
    finder = _SourceFinder(compiled)
    sys.meta_path.insert(0, finder)
    try:
        for name in compiled:
            del sys.modules[name]
        return import_module(_CLUSTER)
    finally:
        sys.meta_path.remove(finder)
        sys.modules.update(compiled)
        for name, module in compiled.items():
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)
