"""Lets a kernel import an application's own top-level `runtime` or `builder`."""

import contextlib
import importlib.abc
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from runtime._jit import dsl

from .. import device, restore

_PACKAGES = ("builder", "runtime")
# What kernels and captured specs name keeps its name in every application.
_ALWAYS_OURS = (f"{device.__name__}.", f"{dsl.__name__}.", f"{restore.__name__}.")


def _remove_packages() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _PACKAGES]
    return {
        name: sys.modules.pop(name) for name in names if not f"{name}.".startswith(_ALWAYS_OURS)
    }


class TopLevelNames(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self._ours: dict[str, ModuleType] = {}
        self._theirs: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def left_to_kernels(self) -> Iterator[None]:
        """Within this, the builder's own code must import nothing of either package."""
        self._ours = _remove_packages()
        sys.modules.update(self._theirs)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._theirs = _remove_packages()
            sys.modules.update(self._ours)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Where the application has no such package, a kernel gets the one that is running."""
        if name not in _PACKAGES:
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        origin = next((spec.origin for spec in specs if spec and spec.origin), None)
        return ModuleSpec(name, self) if origin in (None, self._ours[name].__file__) else None

    def exec_module(self, module: ModuleType) -> None:
        package = module.__name__
        sys.modules.update({n: m for n, m in self._ours.items() if n.partition(".")[0] == package})
