"""Gives each path that a trace uses the names under which its record keeps it."""

import os
import re

from .places import Places, is_installed, is_within

_ABSOLUTE_PATH = re.compile(r"""["'](/[^"'\n{%*]+)|(?:^|[=:] *)(/[^\s"':,{%*]+)""", re.MULTILINE)


class Naming:
    """A path that is made from `__file__` moves with its project, and one that is spelt out does
    not. They look alike when they are used, so the text that the trace has read tells them apart.
    """

    def __init__(self, places: Places) -> None:
        self._places = places
        self._spelt: set[str] = set()
        self._packages = {folder: name for name, folder in places.pinned.items()}

    def add_text(self, text: str, least_depth: int = 1) -> None:
        for quoted, bare in _ABSOLUTE_PATH.findall(text):
            if (path := (quoted or bare).rstrip("/")).count("/") >= least_depth:
                self._spelt.add(path)

    def add_package(self, module: str, path: str) -> None:
        """Its files are named through the search path from now on."""
        name = self._places.module_name(module, path)
        if name[0] == "@":
            top = name.partition("/")[0]
            home = self._places.origin(top)
            for folder in (home, os.path.realpath(home)) if home else ():
                self._packages[f"{folder}/{top[1:]}"] = top

    def _in_package(self, path: str) -> str | None:
        start = path
        while start and start not in self._packages:
            start = start.rpartition("/")[0]
        if start:
            return self._packages[start] + path[len(start) :]
        return self._places.installed_name(path)

    def of(self, path: str) -> list[str]:
        """More than one where it could have been reached in more than one way."""
        folder, package = self._places.folder, self._in_package(path)
        inside = is_within(path, folder) and is_installed(path) == is_installed(f"{folder}/")
        if package and not inside:
            return [package]
        names = [self._places.plain_name(path)]
        if package and not is_installed(path):
            names.append(package)
        # What is spelt may end within the name of a file.
        spelt = [start for start in self._spelt if path.startswith(start)]
        if inside:
            return [*names, path] if any(is_within(each, folder) for each in spelt) else names
        if any(not folder.startswith(each) for each in spelt):
            return [path]
        return list(dict.fromkeys([*names, path])) if spelt else names
