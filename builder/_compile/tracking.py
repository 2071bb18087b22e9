"""Notes every source file that a worker's kernels have imported or read."""

import os
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

from .._build.hashes import FileHashes
from .._build.sources import Sources, is_installed, locate, relative_name
from .._build.toolchain import dsl_folder
from .._errors import VariantError

_NOT_SOURCES = (".pyc", ".so")


class SourceTracker:
    """Made once the worker's own modules are in, which the toolchain's identity covers."""

    def __init__(self, folder: Path, hashes: FileHashes) -> None:
        self._folder = folder
        self._hashes = hashes
        self._started = time.time_ns()
        self._seen = set(sys.modules)
        self._opened: set[str] = set()
        self._covered = (f"{dsl_folder()}/", sysconfig.get_path("stdlib") + "/")
        self._paths: set[str] = set()
        self.sources: Sources = {}
        self.own: set[str] = set()  # the names of those that are the user's, and not installed
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Catches data files, and code that is run without entering `sys.modules`."""
        if event == "open" and isinstance(args[0], (str, os.PathLike)):
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                path = os.path.abspath(args[0])
                if path.startswith(f"{self._folder}/") and not path.endswith(_NOT_SOURCES):
                    self._opened.add(path)
        elif event == "exec" and (path := getattr(args[0], "co_filename", "")).endswith(".py"):
            self._opened.add(os.path.abspath(path))

    def update(self) -> bool:
        """Whether any of the user's own files is new since the last call."""
        before = len(self.own)
        for name in sorted(sys.modules.keys() - self._seen):
            self._seen.add(name)
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str):
                self._add(os.path.abspath(path), name)
        for path in sorted(self._opened):
            if not is_installed(path):
                self._add(path, None)
        self._opened.clear()
        return len(self.own) > before

    def _add(self, path: str, module: str | None) -> None:
        installed = is_installed(path)
        covered = path.startswith(self._covered[0]) or (
            path.startswith(self._covered[1]) and not installed
        )
        if covered or path in self._paths or not os.path.isfile(path):
            return
        self._paths.add(path)
        name = relative_name(path, self._folder)
        if module and (installed or not path.startswith(f"{self._folder}/")):
            depth = module.count(".") + 1 + os.path.basename(path).startswith("__init__.")
            by_module = "/".join(path.split("/")[-depth:])
            if locate(by_module, self._folder) == path:
                name = by_module
            elif installed:  # An alias, or a vendored copy.
                name = path.rpartition("-packages/")[2]
        digest = self._hashes.of(path)
        if digest is None or os.stat(path).st_mtime_ns in range(self._started, time.time_ns()):
            raise VariantError(f"{path} changed during the build. Build again.")
        self.sources[name] = digest
        if not installed:
            self.own.add(name)
