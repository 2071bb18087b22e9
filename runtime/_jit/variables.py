"""Notes which modules read which environment variables."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .fingerprints import is_followed, is_foundation
from .references import MAIN, OWN_FOLDERS, module_label

SCAN = "="  # in place of a name: the reader went through all of them
Read = tuple[str, str]  # the module that read a variable, and the variable


class VariableReads:
    """From when it is made, for good."""

    def __init__(self) -> None:
        self.on_import: dict[str, set[Read]] = {}  # by the module that was being imported
        self._listeners: list[set[Read]] = []
        environment: Any = type(os.environ)
        real, real_scan = environment.__getitem__, environment.__iter__

        def read(variables: Any, name: Any) -> Any:
            self._note(os.fsdecode(name), sys._getframe(1))
            return real(variables, name)

        def scan(variables: Any) -> Any:
            self._note(SCAN, sys._getframe(1))
            return real_scan(variables)

        environment.__getitem__, environment.__iter__ = read, scan

    def _note(self, name: str, frame: FrameType | None) -> None:
        while frame and _is_plumbing(frame):
            frame = frame.f_back
        reader = str(frame.f_globals.get("__name__")) if frame else "os"
        if not is_followed(reader) or "._jit." in reader:
            return
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importer = module_label(str(frame.f_globals.get("__name__"))) if frame else MAIN
        if is_foundation(importer):
            return
        for listener in self._listeners:
            listener.add((module_label(reader), name))
        self.on_import.setdefault(importer, set()).add((module_label(reader), name))

    @contextlib.contextmanager
    def collected(self) -> Iterator[set[Read]]:
        self._listeners.append(names := set[Read]())
        try:
            yield names
        finally:
            self._listeners = [each for each in self._listeners if each is not names]


def _is_plumbing(frame: FrameType) -> bool:
    """Whether it only passes on another's request."""
    if frame.f_code.co_filename.startswith(OWN_FOLDERS):
        return frame.f_code.co_name in ("read", "scan", "wrapper", "around")
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")
