"""Where a name in a record leads on this machine, and where an import would.

`./helper.py` is relative to the project's folder. `@quack/rmsnorm.py` is wherever the search path
has `quack`. `/etc/os-release` is itself. So a record still holds after a project or a venv moves.
"""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PYTHON = (
    f"{_STANDARD_LIBRARY}/",
    f"{os.path.dirname(_STANDARD_LIBRARY)}/python{sys.version_info[0]}{sys.version_info[1]}.zip/",
)


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_python(path: str) -> bool:
    return f"{path}/".startswith(_PYTHON) and not is_installed(f"{path}/")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class Found(NamedTuple):
    entry: str | None  # of the search path; None for an editable install's own finder
    path: str  # a module's file, or one folder of a namespace package
    archive: str | None = None  # the zip file that it lies in


def _found(entry: str | None, spec: ModuleSpec) -> list[Found]:
    paths = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return [Found(entry, path, getattr(spec.loader, "archive", None)) for path in paths]


class Places:
    def __init__(
        self,
        folder: str,
        search: Sequence[str],
        tools: Sequence[str] = (),
        pinned: Mapping[str, str] | None = None,
    ) -> None:
        """`search` is `sys.path` as Python started with it. `tools` are the files and folders that
        the record's owner identifies by itself. `pinned` has folders that no search finds, by name.
        """
        self.folder = folder
        self.search = list(search)
        self.pinned = dict(pinned or {})
        self._tools = tuple(f"{path}/" for path in tools)
        self._finders: dict[str, Any] = {}
        self._homes: dict[str, str | None] = {}
        # Other finders may import or install things when they are asked.
        self._meta_path = [
            finder
            for finder in sys.meta_path
            if finder is PathFinder or "editable" in getattr(finder, "__module__", "").lower()
        ]

    def is_tool(self, path: str) -> bool:
        return f"{path}/".startswith(self._tools) or is_python(path)

    def _finder(self, entry: str) -> Any:
        if self._finders.get(entry) is None:
            for hook in sys.path_hooks:
                with contextlib.suppress(ImportError):
                    self._finders[entry] = finder = hook(entry)
                    getattr(finder, "invalidate_caches", lambda: None)()  # Zips share theirs.
                    break
        return self._finders.get(entry)

    def forget(self, folder: str) -> None:
        """A finder misses a file that was added within one tick of the folder's clock."""
        self._finders.pop(folder, None)

    def _search(self, module: str, entries: Sequence[str]) -> list[Found]:
        portions = []
        for entry in entries:
            if (finder := self._finder(entry)) and (spec := finder.find_spec(module)):
                if spec.loader:
                    return _found(entry, spec)
                portions += _found(entry, spec)
        return portions

    def find(self, module: str, entries: Sequence[str]) -> list[Found]:
        """What an import would load from these entries. Nothing is run."""
        for finder in self._meta_path:
            if finder is PathFinder:
                found = self._search(module, entries)
            else:
                try:
                    spec = finder.find_spec(module, list(entries) if "." in module else None)
                    found = _found(None, spec) if spec else []
                except KeyError:  # A namespace package wants its parent to be imported.
                    found = []
            if found:
                return found
        return []

    def _home(self, top: str) -> str | None:
        """The folder that holds `top`, which may be a module or any other file."""
        if top not in self._homes:
            module = top.partition(".")[0]
            paths = [found.path for found in self.find(module, self.search)] if module else []
            homes = [path.rpartition(f"/{top}/")[0] for path in (f"{p}/" for p in paths)]
            homes += [entry for entry in self.search if os.path.lexists(f"{entry}/{top}")]
            self._homes[top] = next(filter(None, homes), None)
        return self._homes[top]

    def origin(self, name: str) -> str | None:
        """The folder that a name starts from."""
        if name[0] != "@":
            return self.folder if name[0] == "." else "/"
        for start, folder in self.pinned.items():
            if is_within(name, start):
                return folder.removesuffix(start[1:]).rstrip("/")
        return self._home(name[1:].partition("/")[0])

    def locate(self, name: str) -> str | None:
        if name[0] != "@":
            return os.path.normpath(os.path.join(self.folder, name))
        origin = self.origin(name)
        return None if origin is None else f"{origin}/{name[1:]}"

    def plain_name(self, path: str) -> str:
        """Relative to the project, unless the two have nothing in common."""
        if path.split("/")[1] != self.folder.split("/")[1] and self.folder != "/":
            return path
        return "./" + os.path.relpath(path, self.folder)

    def installed_name(self, path: str) -> str | None:
        if is_installed(path):
            for entry in self.search:
                if path.startswith(f"{entry}/") and is_installed(f"{entry}/"):
                    name = "@" + path[len(entry) + 1 :]
                    if self.locate(name) in (path, None):
                        return name
        return None

    def module_name(self, module: str, path: str) -> str:
        """The name of what the search path, or an editable install, gave for a module."""
        depth = module.count(".") + 1 + os.path.basename(path).startswith("__init__.")
        name = "@" + "/".join(path.split("/")[-depth:])
        return name if self.locate(name) == path else self.plain_name(path)
