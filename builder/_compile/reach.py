"""Follows imports and reads from what a spec names, to find the files that a kernel's code uses.

A record cannot tell this. It also has what the builder and torch load, and hears of a module once.
"""

import builtins
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from runtime._jit.places import is_python

from . import objects

_SPEC = os.path.normpath(objects.__file__)  # It imports what a spec names.


def _callers(frame: FrameType | None) -> Iterator[tuple[FrameType, str]]:
    """Each with its module's file. Code that `exec` runs may have none, and is its caller's."""
    while frame and frame.f_globals.get("__name__") != "__main__":
        if isinstance(path := frame.f_globals.get("__file__"), str):
            yield frame, path
        frame = frame.f_back


@functools.cache
def _acts_for_others(path: str) -> bool:
    return path == __file__ or is_python(path)


def _importer(start: FrameType) -> str:
    for frame, path in _callers(start):
        if frame.f_code.co_name == "<module>" or not _acts_for_others(path):
            return path
    return _SPEC


def _reader(start: FrameType) -> str:
    """The module that is being imported or is importing. In a trace, every read is the kernel's."""
    for frame, path in _callers(start):
        if path == __file__:
            return _importer(frame)
        if frame.f_code.co_name == "<module>":
            return path
    return _SPEC


class Reach:
    def __init__(self) -> None:
        self._uses: defaultdict[str, set[str]] = defaultdict(set)
        self._heard: set[tuple[str, ...]] = set()

    def watch_imports(self) -> None:
        """For good. No audit event or finder hears of a module that is already loaded."""
        statement, function = builtins.__import__, importlib.import_module

        def import_statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            module = statement(name, globals, locals, fromlist, level)
            package = (globals or {}).get("__package__") if level else None
            self._imported("." * level + name, package, fromlist or ())
            return module

        def import_module(name: str, package: str | None = None) -> ModuleType:
            module = function(name, package)
            self._imported(name, package, ())
            return module

        vars(builtins)["__import__"] = import_statement
        vars(importlib)["import_module"] = import_module

    def _imported(self, name: str, package: str | None, members: Iterable[str]) -> None:
        importer = _importer(sys._getframe(2))
        if (key := (importer, name, *members)) in self._heard or (name[0] == "." and not package):
            return
        self._heard.add(key)
        parts = importlib.util.resolve_name(name, package).split(".")
        names = [".".join(parts[: end + 1]) for end in range(len(parts))]
        for each in [*names, *(f"{names[-1]}.{member}" for member in members)]:
            # An ordinary look-up would wake a lazy module.
            path = inspect.getattr_static(sys.modules.get(each), "__file__", None)
            if isinstance(path, str):
                self._add(importer, path)

    def note_read(self, path: str) -> None:
        self._add(_reader(sys._getframe(1)), path)

    def _add(self, user: str, path: str) -> None:
        self._uses[os.path.normpath(user)].add(os.path.normpath(path))

    def files(self, is_end: Callable[[str], bool]) -> set[str]:
        """All that the spec leads to. What a file uses is not followed if it `is_end`."""
        found: set[str] = set()
        waiting = [_SPEC]
        while waiting:
            new = self._uses[waiting.pop()] - found
            found |= new
            waiting += [path for path in new if not is_end(path)]
        return found
