"""Notes every source file that a worker's kernels have imported or read."""

import os
import sys
import sysconfig
import time
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from runtime._jit import dsl

from .._errors import VariantError
from .._inputs.hashes import FileHashes
from .._inputs.sources import ABSENT, Sources, is_installed, locate, relative_name
from .._inputs.toolchain import dsl_folder

_NOT_SOURCES = (".pyc", ".so")
_BUILDER = f"{Path(__file__).parent}/"


class SourceTracker:
    """Made once the worker's own modules are in, which the toolchain's identity covers."""

    def __init__(self, folder: Path, hashes: FileHashes) -> None:
        self._folder = folder
        self._hashes = hashes
        self._started = time.time_ns()
        self._seen: set[str] = set()
        self._linked: set[str] = set()
        self._read: set[str] = set()
        self._executed: set[str] = set()
        self._covered = (f"{dsl_folder()}/", sysconfig.get_path("stdlib") + "/")
        self._paths = {
            getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())
        }
        self._data_folders = {f"{folder}/"}
        self.sources: Sources = {}
        self.own: set[str] = set()  # the names of those that are the user's, and not installed
        sys.addaudithook(self._audit)
        sys.meta_path.append(self)
        self._ignore_byte_code()
        # The compiler opens bitcode from C++, where the audit hook cannot see it.
        dsl.watch_linking(lambda path: self._linked.add(os.path.abspath(path)))

    def _is_own(self, path: str) -> bool:
        return not is_installed(path) and not path.startswith(self._covered)

    def _ignore_byte_code(self) -> None:
        """A .pyc can outlive an edit that keeps a file's size and time."""
        get_code = SourceFileLoader.get_code

        def from_source(loader: SourceFileLoader, name: str) -> CodeType | None:
            if not self._is_own(loader.path):
                return get_code(loader, name)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        SourceFileLoader.get_code = from_source  # type: ignore[assignment, method-assign]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Last in line, it hears of failed imports. A file that mends one changes the build."""
        frame: FrameType | None = sys._getframe(1)
        while frame and "importlib" in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        caller = frame.f_code.co_filename if frame else ""
        if os.path.isabs(caller) and self._is_own(caller) and not caller.startswith(_BUILDER):
            leaf = name.rpartition(".")[2]
            places = [f"{place}/{leaf}" for place in path or () if self._is_own(place)]
            stems = [relative_name(place, self._folder) for place in places] if path else [name]
            for stem in stems:
                self.sources |= dict.fromkeys((f"{stem}.py", f"{stem}/__init__.py"), ABSENT)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Catches data files, and code that is run without entering `sys.modules`."""
        if event == "open" and isinstance(args[0], (str, os.PathLike)):
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                self._read.add(os.path.abspath(args[0]))
        elif event == "exec" and (path := getattr(args[0], "co_filename", "")).endswith(".py"):
            self._executed.add(os.path.abspath(path))

    def update(self) -> bool:
        """Whether any of the user's own files is new since the last call."""
        before = len(self.own)
        for name in sorted(sys.modules.keys() - self._seen):
            self._seen.add(name)
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str):
                self._add(os.path.abspath(path), name)
        for path in sorted({*filter(self._is_own, self._executed), *self._linked}):
            self._add(path, None)
        for path in sorted(filter(self._is_own, self._read)):
            if path.startswith(tuple(self._data_folders)) and not path.endswith(_NOT_SOURCES):
                self._add(path, None)
        self._read.clear()
        self._executed.clear()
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
        if installed and not module:
            name = path.rpartition("-packages/")[2]
        elif module and (installed or not path.startswith(f"{self._folder}/")):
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
            if module:
                self._data_folders.add(f"{os.path.dirname(path)}/")
                if path.endswith(".py") and not os.path.exists(f"{path[:-3]}/__init__.py"):
                    self.sources[f"{name[:-3]}/__init__.py"] = ABSENT  # It would be found first.
