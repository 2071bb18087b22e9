"""Tells an Observer what the running code does to its surroundings.

Audit events report most of it. The functions that raise none are wrapped.
"""

import _posixsubprocess
import contextlib
import functools
import glob
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import FileFinder, PathFinder, SourceFileLoader
from typing import Any

from .callers import Frameworks, is_copying_status, is_housekeeping, only_asker, python_asks
from .inputs import CHILD, kind_of
from .measurements import Entries, Status
from .native_code import reaches_outside
from .observer import Observer
from .places import is_installed

_UNFOLLOWED = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"), CHILD),
    **dict.fromkeys(("os.fork", "os.forkpty"), CHILD),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "uses a socket"),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), "looks up a host"),
    **dict.fromkeys(("os.getxattr", "os.listxattr"), "reads extended attributes"),
}
_DATABASES = ("_dbm", "_gdbm")  # Python's own, which open files with no audit event
_FEATURES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)


class _Thread(threading.local):
    paused = False


class Interception:
    def __init__(self, observer: Observer, frameworks: Collection[str] = ()) -> None:
        """The code of `frameworks` is recorded, but not their survey of the machine on import,
        and their native code is trusted to read nothing for a kernel."""
        self._observer = observer
        self._frameworks = Frameworks(frameworks, observer.places)
        self._thread = _Thread()
        self._listening = False
        self._wrapped: dict[str, Any] = {}
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "import": self._on_import,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "os.chdir": self._path,  # type: ignore[dict-item]
            "os.mkdir": self._on_mkdir,
            "os.remove": self._on_removal,
            "os.rmdir": self._on_removal,
            "os.rename": self._on_rename,
            "os.link": self._on_link,
            "os.symlink": self._on_symlink,
            "sqlite3.connect": self._on_database,
            "ctypes.dlopen": self._on_library,
            "ctypes.dlsym": self._on_symbol,
            **{event: functools.partial(self._give_up, d) for event, d in _UNFOLLOWED.items()},
        }
        sys.addaudithook(self._audit)  # Python cannot remove one.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For this thread."""
        before, self._thread.paused = self._thread.paused, True
        try:
            yield
        finally:
            self._thread.paused = before

    def _tell(self, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._listening or self._thread.paused:
            return None
        # A call with bad arguments must raise its own error.
        with self.paused(), contextlib.suppress(TypeError, ValueError, FileNotFoundError):
            return handler(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in self._handlers:
            self._tell(self._handlers[event], *args)

    def reads(self, path: str) -> None:
        """For a file that native code is known to open."""
        self._tell(lambda: self._observer.reads(self._path(path)))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """The first use wraps Python's functions for good: libraries keep what they import."""
        if not self._wrapped:
            self._wrap_all()
        self._listening = True
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            self._listening = False
            sys.meta_path.remove(self)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._listening or self._thread.paused:
                return real(*args, **kwargs)
            return around(real, *args, **kwargs)

        for feature in _FEATURES:
            if real in feature:
                feature.add(wrapper)
        stored = vars(owner).get(name)
        is_method = isinstance(owner, type) and not isinstance(stored, (classmethod, staticmethod))
        bound = wrapper if is_method or not isinstance(owner, type) else staticmethod(wrapper)
        setattr(owner, name, bound)
        self._wrapped[name] = wrapper

    def _before(self, handler: Callable[..., Any], hide: bool = False) -> Callable[..., Any]:
        """With `hide`, the handler's one question stands for all that the function does."""

        def around(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._tell(handler, *args, **kwargs)
            with self.paused() if hide else contextlib.nullcontext():
                return real(*args, **kwargs)

        return around

    def _wrap_all(self) -> None:
        before, observer, environment = self._before, self._observer, type(os.environ)
        current_folder = before(lambda: self._survey(observer.saw_current_folder))
        for owner, name, around in (
            (os, "stat", self._stat),
            (os, "lstat", functools.partial(self._stat, follow_symlinks=False)),
            (os, "fstat", self._stat),
            (os, "scandir", self._scandir),
            (os, "open", before(self._on_os_open, hide=True)),
            (os, "access", before(self._on_access)),
            (os, "readlink", before(lambda path, dir_fd=None: self._look("link", path, dir_fd))),
            (os, "getcwd", current_folder),
            (os, "getcwdb", current_folder),
            (os.path, "realpath", before(self._on_realpath, hide=True)),
            (environment, "__getitem__", before(self._on_variable)),
            (environment, "__iter__", before(lambda _: self._survey(observer.saw_all_variables))),
            (_posixsubprocess, "fork_exec", before(lambda *_: self._give_up(CHILD))),
            (PathFinder, "find_spec", before(self._on_search, hide=True)),
            (FileFinder, "find_spec", before(self._on_folder_search, hide=True)),
            (pkgutil, "get_importer", before(self._on_importer, hide=True)),
            (SourceFileLoader, "get_code", self._get_code),
            (importlib.metadata.MetadataPathFinder, "find_distributions", self._distributions),
        ):
            self._wrap(owner, name, around)
        if globber := getattr(glob, "_StringGlobber", None):  # Python 3.13 binds these early.
            for name in vars(globber).keys() & {"lstat", "scandir"} & self._wrapped.keys():
                if getattr(globber, name) is self._wrapped[name].__wrapped__:
                    setattr(globber, name, staticmethod(self._wrapped[name]))

    def _path(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        if isinstance(path, int):
            return self._observer.absolute(os.readlink(f"/proc/self/fd/{path}"))
        folder = "" if dir_fd in (None, -1) else self._path(dir_fd)
        return self._observer.absolute(os.path.join(folder, os.fsdecode(path or ".")), follow)

    def _counts(self) -> bool:
        return not is_housekeeping() and not self._frameworks.are_starting()

    def _look(self, kind: str, path: Any, dir_fd: int | None = None, *details: str) -> str | None:
        if not self._counts():
            return None
        self._observer.saw(kind, path := self._path(path, dir_fd, kind != "link"), *details)
        return str(path)

    def _survey(self, note: Callable[..., None], *args: str) -> None:
        if not is_housekeeping() and not self._frameworks.is_survey():
            note(*args)

    def _give_up(self, deed: str, *_: object) -> None:
        if not self._frameworks.is_survey() and not is_copying_status():
            self._observer.cannot_follow(deed)

    def _on_variable(self, _: object, key: str | bytes) -> None:
        self._survey(self._observer.saw_variable, os.fsdecode(key))

    def _on_access(self, path: Any, mode: int, *, dir_fd: int | None = None, **_: bool) -> None:
        self._look("access", path, dir_fd, str(int(mode)))

    def _on_realpath(self, filename: Any, *, strict: object = False) -> None:
        self._look("real", filename)
        if strict:
            self._look("kind", filename)

    def _on_listing(self, path: Any) -> None:
        self._look("list", path)

    def _scandir(self, real: Callable[..., Any], path: Any = ".") -> Any:
        def measure(name: Any, follow: bool) -> Any:
            if isinstance(path, int):
                return os.stat(name, dir_fd=path, follow_symlinks=follow)
            return os.stat(os.path.join(path or ".", name), follow_symlinks=follow)

        return Entries(real(path), measure)

    def _stat(
        self, real: Callable[..., Any], path: Any, *, follow_symlinks: bool = True, **where: Any
    ) -> Any:
        if isinstance(path, int):
            seen = self._tell(self._open_file, path)
        else:
            kind = "kind" if follow_symlinks else "link"
            seen = self._tell(self._look, kind, path, where.get("dir_fd"))
            self._tell(self._on_line_lookup, path)
        if real.__name__ == "stat":
            where["follow_symlinks"] = follow_symlinks
        status = real(path, **where)
        if seen is None:
            return status
        if follow_symlinks:  # It may have changed since the question was asked.
            self._tell(self._observer.saw, "kind", seen, answer=kind_of(status.st_mode))
        kind = "stat" if follow_symlinks else "lstat"
        return Status(status, functools.partial(self._tell, self._on_field, kind, seen))

    def _on_line_lookup(self, path: Any) -> None:
        """Code that calls linecache itself learns whether the file is there, but not its times."""
        if only_asker() == "linecache" and not self._frameworks.are_starting():
            self._observer.saw("kind", self._path(path))

    def _open_file(self, descriptor: int) -> str | None:
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        return path if os.path.isfile(path) and self._counts() else None

    def _on_field(self, kind: str, path: str, field: str, value: object) -> None:
        if is_copying_status():
            return
        # Python reads these to learn a path's kind, or whether two paths are one file.
        if field not in ("st_mode", "st_ino", "st_dev", "st_blksize") or not python_asks():
            self._observer.saw(kind, path, field, answer=str(value))
        elif field == "st_ino":  # Links decide that, and unlike inodes they survive a move.
            self._observer.saw("real", path)
            if os.path.isfile(path):
                self._observer.saw(kind, path, "st_nlink")

    def _on_os_open(self, path: Any, flags: int, mode: int = 0, *, dir_fd: Any = None) -> None:
        self._on_open(self._path(path, dir_fd), None, flags)

    def _on_open(self, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        path, observer = self._path(path), self._observer
        if flags & os.O_EXCL:
            self._look("kind", path)
        if flags & os.O_TRUNC or (flags & os.O_EXCL and not os.path.lexists(path)):
            if os.path.islink(path):  # The write goes through it, so where it leads counts.
                observer.saw("link", path)
                self._replace(os.path.realpath(path))
            self._replace(path)
        elif flags & (os.O_WRONLY | os.O_RDWR):
            if flags & os.O_RDWR:
                self._read(path)
            observer.extends(path)
        elif "/__pycache__/" not in path or not is_housekeeping():
            self._read(path)

    def _read(self, path: str) -> None:
        starting = self._frameworks.are_starting()
        if not starting or (is_installed(path) and "-info/" not in path) or is_housekeeping():
            self._observer.reads(path, may_spell_paths=not starting)

    def _replace(self, path: str) -> None:
        # Code that fails to write a file may go on to read the one that is there.
        place = path if os.path.exists(path) and not os.path.islink(path) else os.path.dirname(path)
        if path != os.devnull and os.access(place, os.W_OK):
            self._observer.replaces(path)
            # Its finder would miss a module that is written within one tick of the clock.
            sys.path_importer_cache.pop(os.path.dirname(path), None)

    def _on_mkdir(self, path: Any, _: int, dir_fd: int) -> None:
        if not os.path.isfile(path := self._path(path, dir_fd)):
            self._observer.made_folder(path)

    def _on_removal(self, path: Any, dir_fd: int) -> None:
        self._replace(self._path(path, dir_fd, follow=False))

    def _on_symlink(self, _: object, link: Any, dir_fd: int) -> None:
        if not os.path.lexists(link := self._path(link, dir_fd, follow=False)):
            self._replace(link)

    def _on_link(self, source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        is_link = os.path.islink(self._path(source, source_fd, follow=False))
        self._read(source := self._path(source, source_fd))
        if is_link or os.path.isfile(source):
            self._replace(self._path(target, target_fd, follow=False))

    def _on_rename(self, source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        self._on_link(source, target, source_fd, target_fd)
        self._on_removal(source, source_fd)

    def _on_database(self, database: Any) -> None:
        if database not in (":memory:", b":memory:"):
            self._give_up("opens an SQLite database")

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """First in line, it hears of the imports that never reach the search path."""
        self._tell(self._on_search, name, path)

    def _on_search(self, fullname: str, path: Any = None, target: object = None) -> None:
        self._observer.imports(fullname, list(sys.path if path is None else path))

    def _on_folder_search(self, finder: FileFinder, fullname: str, target: object = None) -> None:
        self._observer.imports(fullname, [finder.path])

    def _on_importer(self, path_item: Any) -> None:
        self._read(self._path(path_item))  # A zip file, a folder or nothing.

    def _distributions(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        default = importlib.metadata.DistributionFinder.Context()
        context = kwargs.get("context", args[-1] if args else default)
        with self.paused():
            if not self._frameworks.are_starting():
                entries = list(map(os.fspath, getattr(context, "path", sys.path)))
                self._observer.finds_distributions(getattr(context, "name", None), entries)
            return iter(list(real(*args, **kwargs)))

    def _get_code(self, real: Callable[..., Any], loader: Any, fullname: str) -> Any:
        with self.paused():
            path, framework = self._path(loader.path), self._frameworks.are_starting()
            framework = framework or self._frameworks.hold(path)
            self._observer.reads(path, may_spell_paths=not framework)
            trusted = self._observer.places.is_tool(path) or (
                is_installed(path) and (framework or _has_newer_byte_code(path))
            )
        if trusted:
            return real(loader, fullname)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    def _on_import(self, module: str, path: str | None, *_: object) -> None:
        """Only the loading of an extension gives a path."""
        if module in _DATABASES:
            self._give_up("opens a dbm database")
        elif path:
            self._load_native(self._path(path))

    def _load_native(self, path: str) -> None:
        self._observer.reads(path, may_spell_paths=False)
        trusted = self._frameworks.hold(path) or self._observer.places.is_tool(path)
        if not trusted and not self._frameworks.are_starting() and reaches_outside(path):
            self._observer.cannot_follow(
                f"loads {os.path.basename(path)}, native code that can read files"
            )

    def _on_library(self, name: Any) -> None:
        if "/" not in (name := os.fsdecode(name or "")):
            self._give_up(f"calls {name or 'the C library'} through ctypes")
        elif os.path.isfile(path := self._path(name)):
            self._load_native(path)
        else:
            self._look("kind", path)

    def _on_symbol(self, library: Any, name: object) -> None:
        """A handle on Python or a system library may be older than the observer."""
        named_by_path = "/" in str(getattr(library, "_name", None))
        if not named_by_path and not str(name).startswith(("Py", "_Py")):
            self._give_up(f"calls {name} through ctypes")


def _has_newer_byte_code(path: str) -> bool:
    """Python would also take a .pyc that has outlived an edit which kept the size and the mtime."""
    try:
        compiled = importlib.util.cache_from_source(path)
        return os.stat(compiled).st_ctime_ns > os.stat(path).st_ctime_ns
    except OSError:
        return False
