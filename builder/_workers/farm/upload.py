"""The files that a farm's worker needs for one spec, found without running any of them."""

import ast
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from runtime._errors import UsageError
from runtime._formats.store import MANIFEST
from runtime._jit.inputs import matching_files
from runtime._jit.places import is_installed

from ..._inputs.sources import OWN_ROOT, places_for
from ..._spec.jobs import Job
from ..._spec.values import Reference

MAX_UPLOAD_BYTES = 64 << 20
_NOT_SENT = (".pyc", ".cubin", ".ptx", ".whl")


class Upload(NamedTuple):
    """Paths are the client's. A worker puts them under a root of its own."""

    digest: str
    files: dict[str, bytes]
    search: tuple[str, ...]  # where the client finds modules that are not installed


def _tree(folder: str, skipped: Path) -> Iterator[str]:
    """All but hidden files, virtual environments, bundles and the cache."""
    seen = {os.path.realpath(skipped)}
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or "pyvenv.cfg" in names or (MANIFEST in names and "cubins" in folders):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        yield from (f"{parent}/{n}" for n in names if n[0] != "." and not n.endswith(_NOT_SENT))


def _package_root(path: str) -> str:
    root = os.path.dirname(path)
    while os.path.isfile(f"{root}/__init__.py") and root != "/":
        root = os.path.dirname(root)
    return root


class _Packer:
    def __init__(self, folder: Path, import_folders: Iterable[str], cache: Path) -> None:
        self._import_folders = sorted(import_folders)
        self._folder = folder
        self._places = places_for(folder)
        self._cache = cache
        self._size = 0
        self._roots = {str(folder)}  # where a kernel may make Python search
        self._modules: set[str] = set()
        self._followed: set[str] = set()
        self._trees: set[str] = set()
        self.files: dict[str, bytes] = {}
        self.search: set[str] = set()

    def add_file(self, path: str) -> None:
        if path in self.files or not os.path.isfile(path):
            return
        self._size += os.path.getsize(path)
        if self._size > MAX_UPLOAD_BYTES:
            raise UsageError(
                f"{self._folder}: expected at most {MAX_UPLOAD_BYTES >> 20} MiB of sources to send "
                f"to the farm, and {path} passes that. Give the spec a folder of its own."
            )
        self.files[path] = Path(path).read_bytes()

    def add_tree(self, folder: str) -> None:
        if folder not in self._trees:
            self._trees.add(folder)
            for path in _tree(folder, self._cache):
                self.add_file(path)

    def add_reference(self, reference: Reference) -> None:
        if reference.module.endswith(".py"):
            self.add_code(os.path.normpath(self._folder / reference.module))
        else:
            self._modules.add(reference.module.partition(".")[0])

    def add_code(self, path: str) -> None:
        """A file with its whole package, and a note of all that those import."""
        root = _package_root(path)
        self._roots.add(root)
        self._add_module(root, os.path.relpath(path, root).partition("/")[0].removesuffix(".py"))

    def _add_module(self, root: str, top: str) -> bool:
        """Whether it is there."""
        base = os.path.join(root, top)
        if base not in self._followed:
            self._followed.add(base)
            code = [path for path in _tree(base, self._cache) if path.endswith(".py")]
            if code:
                self.add_tree(base)
            for path in [f"{base}.py", *code]:
                self.add_file(path)
                self._read_imports(path)
        return f"{base}.py" in self.files or base in self._trees

    def _read_imports(self, path: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                nodes = list(ast.walk(ast.parse(self.files.get(path, b""))))
        except (SyntaxError, ValueError, RecursionError):
            return  # If it is imported, the worker says what is wrong with it.
        for node in nodes:
            if isinstance(node, ast.Import):
                self._modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self._modules.add(node.module.partition(".")[0])
        if b"sys.path" in self.files.get(path, b""):
            # It adds a folder near itself, and probably spells that folder's name.
            words = [node.value for node in nodes if isinstance(node, ast.Constant)]
            for parent in Path(path).parents[:3]:
                guesses = [f"{parent}/{word}" for word in ["", *words] if isinstance(word, str)]
                self._roots.update(map(os.path.normpath, filter(os.path.isdir, guesses)))

    def _homes(self, top: str) -> list[str]:
        """The folders that hold a top-level module or package, as a worker would search for it."""
        found = self._places.find(top, [str(self._folder), *self._places.search])
        paths = [re.sub(r"/__init__\.[^/]+$", "", each.path) for each in found]
        return [os.path.dirname(path) for path in paths]

    def follow_imports(self) -> None:
        state = None
        while state != (state := (len(self._modules), len(self._roots))):
            for top in sorted(self._modules - sys.stdlib_module_names):
                for root in self._import_folders:  # A worker searches these by its job alone.
                    self._add_module(root, top)
                found = self._homes(top)
                if found == [OWN_ROOT] and top in ("builder", "runtime"):
                    continue  # The farm has its own.
                for root in found:
                    sent = not is_installed(f"{root}/") and self._add_module(root, top)
                    if sent and root != str(self._folder):
                        self.search.add(root)
                for root in () if found else sorted(self._roots):
                    self._add_module(root, top)


def pack(jobs: Iterable[Job], cache: Path) -> Upload:
    """The jobs are those of one folder."""
    jobs = list(jobs)
    packer = _Packer(jobs[0].folder, {f for job in jobs for f in job.import_folders}, cache)
    packer.add_tree(str(jobs[0].folder))
    for reference in {reference for job in jobs for reference in job.references}:
        packer.add_reference(reference)
    for pattern in {pattern for job in jobs for pattern in job.inputs or ()}:
        if not os.path.isabs(pattern):
            for path in matching_files(str(jobs[0].folder), pattern):
                packer.add_file(os.path.normpath(path))
    packer.follow_imports()
    files, search = dict(sorted(packer.files.items())), tuple(sorted(packer.search))
    listing = [(path, hashlib.sha256(content).hexdigest()) for path, content in files.items()]
    return Upload(hashlib.sha256(repr((listing, search)).encode()).hexdigest(), files, search)
