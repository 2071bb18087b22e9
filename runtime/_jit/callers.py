"""Tells from the stack on whose behalf Python is looking at its surroundings."""

import itertools
import sys
from collections.abc import Collection, Iterator
from types import FrameType

from .places import Places, is_installed, is_python

# These look at files only to find the source of loaded code, or a translation of their messages.
# What they then read still counts.
_HOUSEKEEPERS = ("argparse", "inspect", "linecache", "zipimport", "importlib._bootstrap_external")


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_python(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith("<frozen ") or is_python(path)


def python_asks() -> bool:
    """Whether the standard library itself made the call."""
    return _is_python(next(_stack()))


def only_asker() -> str | None:
    """The module of the standard library that made the call, if no other of them led to it."""
    modules = set(map(_module, itertools.takewhile(_is_python, _stack())))
    return modules.pop() if len(modules) == 1 else None


def is_copying_status() -> bool:
    """Whether shutil is handing a file's times and attributes on to its copy."""
    frame = next(_stack())
    return _module(frame) == "shutil" and frame.f_code.co_name in ("copystat", "_copyxattr")


def is_housekeeping() -> bool:
    for frame in _stack():
        if not _is_python(frame) or frame.f_code.co_name == "<module>":
            return False
        if _module(frame) in _HOUSEKEEPERS:
            return True
    return False


class Frameworks:
    """Packages that survey the machine as they are imported, for reasons that no kernel shares."""

    def __init__(self, packages: Collection[str], places: Places) -> None:
        self._packages = packages
        self._places = places

    def hold(self, path: str) -> bool:
        return is_installed(path) and path.split("-packages/")[-1].split("/")[0] in self._packages

    def are_starting(self) -> bool:
        """Whether the call comes from importing one of them, with none of the user's code since."""
        for frame in _stack():
            path = frame.f_code.co_filename
            if frame.f_code.co_name == "<module>" and self.hold(path):
                return True
            if not (path.startswith("<") or is_installed(path) or self._places.is_tool(path)):
                return False
        return False

    def is_survey(self) -> bool:
        """Whether the call comes from importing one of them, or a part of the standard library."""
        inner = itertools.takewhile(_is_python, _stack())
        return any(frame.f_code.co_name == "<module>" for frame in inner) or self.are_starting()
