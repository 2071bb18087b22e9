"""Names the files that a kernel was built from, in a way that holds in any folder.

`./helper.py` is relative to the spec. `quack/rmsnorm.py` is wherever `quack` is found.
"""

import functools
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from .hashes import FileHashes

Sources = dict[str, str]  # name: hash
ABSENT = ""  # in place of a hash: the kernel would change if this file appeared
_INSTALLED = ("site-packages", "dist-packages")
OWN_ROOT = str(Path(__file__).parents[2])  # holds `builder` and `runtime`
# A worker imports this from where its parent did, whatever its search path says.
_DEVICE_LIBRARY = "builder/device/"
# Taken before any kernel can add to them, so that a worker and its parent search alike.
_SEARCH = [entry for entry in sys.path[0 if sys.flags.safe_path else 1 :] if entry]
_FINDERS = [f for f in sys.meta_path if "editable" in getattr(f, "__module__", "").lower()]


def is_installed(path: str) -> bool:
    return any(f"/{folder}/" in path for folder in _INSTALLED)


def relative_name(path: str, folder: Path) -> str:
    return "./" + os.path.relpath(path, folder)


@functools.cache
def places(top: str, folder: Path) -> list[str]:
    """The folders that hold a top-level module or package, as a worker would search for it."""
    spec = PathFinder.find_spec(top, [str(folder), *_SEARCH])
    if spec is None or spec.origin is None:  # An editable install has a finder of its own.
        found = (finder.find_spec(top, None) for finder in _FINDERS)
        spec = next(filter(None, found), spec) if top.isidentifier() else None
    if spec is None:
        return []
    inside = list(spec.submodule_search_locations or [spec.origin or ""])
    return [os.path.dirname(path) for path in inside]


def locate(name: str, folder: Path) -> str | None:
    if name.startswith("./"):
        return os.path.normpath(folder / name)
    if name.startswith(_DEVICE_LIBRARY):
        return f"{OWN_ROOT}/{name}"
    top = name.partition("/")[0].partition(".")[0]
    paths = [f"{place}/{name}" for place in places(top, folder)]
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), None)


def changed_sources(sources: Sources, folder: Path, hashes: FileHashes) -> list[str]:
    return [
        name
        for name, digest in sources.items()
        if (((path := locate(name, folder)) and hashes.of(path)) or ABSENT) != digest
    ]
