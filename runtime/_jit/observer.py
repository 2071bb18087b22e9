"""Keeps the record of a trace's inputs. interception.py tells it what the trace does."""

import itertools
import os
import sys
import time
from collections.abc import Collection, Iterable, Sequence

from .hashes import ABSENT, SPECIAL, Hashes, is_hash
from .inputs import (
    CHILD,
    SEARCH_PATH,
    UNSETTLED,
    Record,
    Surroundings,
    matching_files,
    question,
    shown,
    subject,
)
from .naming import Naming
from .places import Places, is_installed, is_within

_MAX_TEXT_BYTES = 1 << 20
_MAX_LINKS = 40  # as in Linux
_TICK_NS = 20_000_000  # Files' times may lag the clock by this much.
_KERNELS_FILES = ("/proc/", "/sys/")
# Installers put these in to find packages. What they find is recorded instead.
_INSTALLERS_MODULES = ("__editable__", "_editable", "_distutils_hack", "_virtualenv")


class Observer:
    """Its methods use files too, so call them only while interception is off or paused."""

    def __init__(
        self,
        places: Places,
        hashes: Hashes,
        variables: Collection[str] | None = None,
        scratch: str | None = None,
    ) -> None:
        """Only the named `variables` count, or all. `scratch` is a folder that starts empty."""
        self.places = places
        self.naming = Naming(places)
        self._hashes = hashes
        self._environment = dict(os.environ)
        self._variables = variables
        self._scratches = (f"{scratch}/", f"{os.path.realpath(scratch)}/") if scratch else ()
        self._now = Surroundings(places, hashes, self._environment)
        self._first_folder = os.getcwd(), self._now.answer("cwd")
        self._answers: dict[str, str] = {}
        self._unfollowed: dict[str, None] = {}
        self._unsettled: dict[str, None] = {}
        self._opened: dict[str, tuple[str, str]] = {}  # path: (stamp, hash)
        self._written: set[str] = set()
        self._made: set[str] = set()
        self._extended: dict[str, str] = {}  # path: its hash before the trace added to it
        self._child_ns: int | None = None  # when the first child process started
        self._from_child: dict[str, str] = {}  # path: hash, of what was written since then
        self.edited: list[str] = []  # files of which the trace may have used two versions

    def _note(self, asked: str, answer: str) -> None:
        if self._answers.setdefault(asked, answer) != answer:
            self._answers[asked] = UNSETTLED
            self._unsettled[subject(asked)] = None

    def _ask(self, kind: str, *arguments: str) -> None:
        self._note(question(kind, *arguments), self._now.answer(kind, *arguments))

    def absolute(self, path: str, follow: bool = True) -> str:
        """With no `..` in it, and through no link that the trace made, since those are not inputs.

        Without `follow`, the path may still end in such a link.
        """
        path = self._without_dots(path)
        for _ in range(_MAX_LINKS):
            if not (link := self._own_link(path if follow else os.path.dirname(path))):
                break
            target = os.path.join(os.path.dirname(link), os.readlink(link))
            path = self._without_dots(target + path.removeprefix(link))
        return path

    def _own_link(self, path: str) -> str | None:
        """The first on the way to `path`."""
        if not self._written and not f"{path}/".startswith((*self._scratches, "/proc/self/fd/")):
            return None
        for start in itertools.accumulate(path.split("/"), "{}/{}".format):
            is_own = self._is_output(start) or start.startswith("/proc/self/fd/")
            if is_own and os.path.islink(start):
                return start
        return None

    def _without_dots(self, path: str) -> str:
        """What stands before a `..` decides where that leads, and whether it leads anywhere."""
        if not path.startswith("/"):
            self.saw_current_folder()
            path = f"{os.getcwd()}/{path}"
        while "/../" in f"{path}/":
            before, _, after = f"{path}/".partition("/../")
            before = os.path.normpath(before or "/")
            self.saw("real", before)
            self.saw("kind", before)
            path = f"{os.path.dirname(os.path.realpath(before))}/{after}"
        return "/" + os.path.normpath(path).lstrip("/")

    def _is_output(self, path: str) -> bool:
        return path in self._written or f"{path}/".startswith(self._scratches)

    def _names(self, path: str) -> list[str]:
        return [] if self._is_output(path) or self.places.is_tool(path) else self.naming.of(path)

    def saw(self, kind: str, path: str, *details: str, answer: str | None = None) -> None:
        """A look at a path that does not read it. Without `answer`, the path is asked now."""
        if kind == "kind" and path in self._made:
            return
        for name in self._names(path):
            if answer is None:
                self._ask(kind, name, *details)
            else:
                self._note(question(kind, name, *details), answer)
            if kind == "real" and name == path:  # Where it leads is as fixed as it is.
                self.naming.add_text(f"'{os.path.realpath(path)}'")

    def reads(self, path: str, may_spell_paths: bool = True) -> None:
        """Called before the file is opened. `record` checks that it has not been touched since."""
        if path in self._opened or path == os.devnull or not (names := self._names(path)):
            return
        special = path.startswith(_KERNELS_FILES)
        stamp, digest = ("", SPECIAL) if special else self._hashes.stamped(path)
        if digest == SPECIAL:
            self.cannot_follow(f"reads {path}")
            return
        if is_hash(digest):
            self._opened[path] = stamp, digest
            is_new = self._child_ns and os.stat(path).st_ctime_ns >= self._child_ns
            if is_new and self._from_child.setdefault(path, digest) != digest:
                self.edited.append(path)
            if may_spell_paths and os.path.getsize(path) < _MAX_TEXT_BYTES:
                with open(path, errors="replace") as file:
                    self.naming.add_text(file.read(), least_depth=1 + is_installed(path))
        for name in names:
            self._note(question("file", name), self._extended.get(path, digest))

    def replaces(self, path: str) -> None:
        """What is there from now on is the trace's own work."""
        self._check_untouched(path)
        # If it has changed, another worker generated it first.
        self.edited = [each for each in self.edited if each != path]
        self._opened.pop(path, None)
        self._written.add(path)
        self.places.forget(os.path.dirname(path))

    def made_folder(self, path: str) -> None:
        """That it is there is the trace's doing. What it holds may not be."""
        self._made.add(path)

    def extends(self, path: str) -> None:
        """What was there before counts, if the file is ever read."""
        if not self._is_output(path):
            self._check_untouched(path)
            self._opened.pop(path, None)
            self._extended.setdefault(path, self._hashes.of(path))

    def _searches(self, entries: Iterable[str]) -> set[tuple[str, ...]]:
        """The entries by name, in each way that they can be named."""
        entries, usual = [e for e in entries if isinstance(e, str)], self.places.search
        starts = (i for i in range(len(entries)) if entries[i : i + len(usual)] == usual)
        start = next(starts, None)
        if start is not None:
            entries[start : start + len(usual)] = [SEARCH_PATH]
        elif not set(usual).isdisjoint(entries):
            self._ask("search")
        names = []
        for entry in entries:
            if entry == SEARCH_PATH:
                names.append([entry])
            elif not f"{(path := self.absolute(entry))}/".startswith(self._scratches):
                names.append([] if self.places.is_tool(path) else self.naming.of(path))
        return {tuple(each[end] for each in names if each) for end in (0, -1)} - {()}

    def imports(self, module: str, entries: Sequence[str]) -> None:
        if not (searches := self._searches(entries)):
            return
        paths = [self.absolute(entry) for entry in entries if isinstance(entry, str)]
        try:
            found = self.places.find(module, paths)
        except (ImportError, SyntaxError):  # The import is about to say so.
            found = []
        if found and self._is_output(found[0].path) and (entry := found[0].entry):
            for search in self._searches(paths[: paths.index(entry) + 1]):
                self._ask("shadow", module, self.naming.of(found[0].path)[0], *search)
            return
        for entry, path, _ in found:
            if "." not in module and (entry is None or entry in self.places.search):
                self.naming.add_package(module, path)
        for search in searches:
            self._ask("import", module, *search)

    def finds_distributions(self, name: str | None, entries: Sequence[str]) -> None:
        for search in self._searches(entries):
            self._ask("distributions", name or "", *search)

    def adopt_loaded_modules(self, since_ns: int) -> None:
        """For those that were imported, no earlier than `since_ns`, before interception began."""
        for module in ("sitecustomize", "usercustomize"):
            self.imports(module, self.places.search)
        for module, loaded in sorted(sys.modules.items()):
            path = getattr(loaded, "__dict__", {}).get("__file__")
            if not isinstance(path, str) or module.startswith(_INSTALLERS_MODULES):
                continue
            if self.places.is_tool(path) or any(
                is_within(path, p) for p in self.places.pinned.values()
            ):
                continue
            if "." not in module:
                self.imports(module, self.places.search)
            self.reads(path := self.absolute(path), may_spell_paths=False)
            if path in self._opened and since_ns <= os.stat(path).st_ctime_ns <= time.time_ns():
                self._unsettled[shown(self.naming.of(path)[0])] = None

    def declare(self, pattern: str) -> None:
        """Files that the trace is said to use in a way that cannot be followed."""
        self._ask("matches", pattern)
        for path in matching_files(self.places.folder, pattern):
            self.reads(self.absolute(path))

    def saw_variable(self, name: str) -> None:
        if self._variables is None or name in self._variables:
            self._ask("variable", name)
            self.naming.add_text(self._environment.get(name, ABSENT))

    def saw_all_variables(self) -> None:
        for name in self._environment if self._variables is None else self._variables:
            self.saw_variable(name)

    def saw_current_folder(self) -> None:
        folder, answer = self._first_folder
        if os.getcwd() == folder:  # Any other is where the trace itself has gone.
            self._note(question("cwd"), answer)

    def cannot_follow(self, deed: str) -> None:
        self._unfollowed[deed] = None
        if deed == CHILD:
            self._child_ns = self._child_ns or time.time_ns() - _TICK_NS
            # It may write these again. They are hashed anew when they are next read.
            for path in self._from_child.keys() & self._opened.keys():
                self._check_untouched(path)
                del self._opened[path]

    def _check_untouched(self, path: str) -> None:
        before = self._opened.get(path)
        if before and (now := self._hashes.stamped(path)) != before:
            # With the same bytes again, it may still have held others while it was being read.
            self._unsettled[shown(self.naming.of(path)[0])] = None
            if now[1] != before[1]:
                self.edited.append(path)

    def record(self) -> Record:
        """All that was observed so far: a module may keep what an earlier trace read."""
        for path in self._opened:
            self._check_untouched(path)
        answers = dict(sorted(self._answers.items()))
        return Record(answers, list(self._unfollowed), list(self._unsettled), self._outputs())

    def _outputs(self) -> list[str]:
        paths = {*self._written, *self._made, *self._extended}
        paths.update(
            path
            for path in self._from_child
            if self._answers.get(question("kind", self.naming.of(path)[0])) == ABSENT
        )
        lasting = (path for path in paths if not f"{path}/".startswith(self._scratches))
        return sorted({name for path in lasting for name in self.naming.of(path)})
