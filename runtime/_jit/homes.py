"""Says where a builder finds the application's modules that are not installed."""

import ast
import functools
import os
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import NamedTuple

from .fingerprints import is_followed
from .places import is_installed
from .references import MAIN, OWN_FOLDERS, file_of, module_label, source_of
from .values import Undescribable


class Homes(NamedTuple):
    """Paths from the folder of specs."""

    roots: list[str]  # to import from
    files: dict[str, str]  # by module, for those that no import finds by their names


@functools.cache
def _script_is_importable() -> bool:
    tests = (node.test for node in ast.parse(source_of(MAIN)).body if isinstance(node, ast.If))
    return any("__name__" in ast.unparse(test) for test in tests)


@functools.cache
def _holds_distributions(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))


def _root_of(module: str) -> str:
    """Empty if its file is not named after it."""
    stem = os.path.abspath(file_of(module)).removesuffix(".py").removesuffix("/__init__")
    ending = "/" + module.replace(".", "/")
    return stem.removesuffix(ending) or "/" if stem.endswith(ending) else ""


def _is_applications(module: str) -> bool:
    path = file_of(module)
    if not is_followed(module) or not path.endswith(".py"):
        return False
    if is_installed(os.path.realpath(path)) or path.startswith(OWN_FOLDERS):
        return False
    return not _holds_distributions(_root_of(module))


def _with_their_imports(modules: Iterable[str]) -> set[str]:
    pending, found = list(modules), set()
    while pending:
        if (module := pending.pop()) in found or not _is_applications(module):
            continue
        found.add(module)
        for value in list(vars(sys.modules[module]).values()):
            if type(value) is ModuleType:
                pending.append(module_label(value.__name__))
            elif issubclass(type(value), type | FunctionType):
                pending.append(module_label(str(value.__module__)))
    return found


def find_homes(modules: list[str], folder: str) -> Homes:
    if MAIN in modules and not (file_of(MAIN) and _script_is_importable()):
        raise Undescribable(
            "it is defined in the main script, which the builder would have to run. Put the "
            "script's work under `if __name__ == '__main__':`, or move the kernel to a module"
        )
    own = _with_their_imports(modules)
    by_file = [m for m in modules if m == MAIN or (m in own and not _root_of(m))]
    roots = {os.path.realpath(root) for m in own - {MAIN} if (root := _root_of(m))}
    return Homes(
        sorted(os.path.relpath(root, folder) for root in roots),
        {m: os.path.relpath(os.path.realpath(file_of(m)), folder) for m in by_file},
    )
