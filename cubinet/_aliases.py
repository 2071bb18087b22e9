"""Loads the runtime once, however it is named, and leaves `runtime` to an application that has one.

Whichever of `runtime` and `cubinet._runtime` is imported first is the real package. Every module
under the other name is then the very same object.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

RUNTIME = "cubinet._runtime"
_FRONT_ENDS = ("collectives", "torch", "tuning")
_ROOT = os.path.dirname(os.path.dirname(__file__))


def own_spec(package: str, name: str) -> ModuleSpec:
    """Loads Cubinet's `runtime` or `builder` as `name`, whatever the search path holds."""
    spec = importlib.util.spec_from_file_location(name, f"{_ROOT}/{package}/__init__.py")
    assert spec
    return spec


def _is_our_runtime(spec: ModuleSpec | None) -> bool:
    origin = spec.origin if spec else None
    return os.path.realpath(origin or "") == os.path.realpath(f"{_ROOT}/runtime/__init__.py")


class _AliasLoader:
    def __init__(self, real_name: str) -> None:
        self._real_name = real_name

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real_name)


def _alias(name: str, real_name: str) -> ModuleSpec | None:
    if (real := importlib.util.find_spec(real_name)) is None:
        return None
    spec = ModuleSpec(name, _AliasLoader(real_name), origin=real.origin)  # type: ignore[arg-type]
    spec.submodule_search_locations = real.submodule_search_locations
    return spec


class AliasFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == RUNTIME:
            loaded = getattr(sys.modules.get("runtime"), "__spec__", None)
            return _alias(name, "runtime") if _is_our_runtime(loaded) else own_spec("runtime", name)
        if name == "runtime" and RUNTIME in sys.modules:
            others = (finder for finder in sys.meta_path if not isinstance(finder, AliasFinder))
            found = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
            return _alias(name, RUNTIME) if _is_our_runtime(found) else None
        parent, _, leaf = name.rpartition(".")
        if parent == "cubinet" and leaf in _FRONT_ENDS:
            return _alias(name, f"{RUNTIME}.{leaf}")
        if name.startswith(("cubinet.", "runtime.")):
            real_parent = getattr(sys.modules.get(parent), "__name__", parent)
            if real_parent != parent and (
                name.startswith("cubinet.") or real_parent.startswith(RUNTIME)
            ):
                return _alias(name, f"{real_parent}.{leaf}")
        return None
