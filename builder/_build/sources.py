"""Names the files that a kernel was built from, in a way that holds in any folder.

`./helper.py` is relative to the spec. `quack/rmsnorm.py` is wherever `quack` is found.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

from .hashes import FileHashes

Sources = dict[str, str]  # name: hash
_INSTALLED = ("site-packages", "dist-packages")


def is_installed(path: str) -> bool:
    return any(f"/{folder}/" in path for folder in _INSTALLED)


def relative_name(path: str, folder: Path) -> str:
    return "./" + os.path.relpath(path, folder)


@functools.cache
def _places(top: str, folder: Path) -> list[str]:
    """The folders that hold a top-level module or package, as a worker would search for it."""
    search = [str(folder), *(entry for entry in sys.path[1:] if entry)]
    spec = importlib.machinery.PathFinder.find_spec(top, search)
    if spec is None or spec.origin is None:  # An editable install has a finder of its own.
        try:
            spec = importlib.util.find_spec(top) or spec
        except (ImportError, ValueError):
            return []
    if spec is None:
        return []
    inside = list(spec.submodule_search_locations or [spec.origin or ""])
    return [os.path.dirname(path) for path in inside]


def locate(name: str, folder: Path) -> str | None:
    if name.startswith("./"):
        return os.path.normpath(folder / name)
    top = name.partition("/")[0].partition(".")[0]
    paths = [f"{place}/{name}" for place in _places(top, folder)]
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), None)


def changed_sources(sources: Sources, folder: Path, hashes: FileHashes) -> list[str]:
    return [
        name
        for name, digest in sources.items()
        if (path := locate(name, folder)) is None or hashes.of(path) != digest
    ]
