"""What a trace asked of its surroundings and the answers that it got, and the check for changes.

A question is a kind and its arguments. To check a record, each one is asked again.
"""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .hashes import ABSENT, FOLDER, SPECIAL, UNREADABLE, Hashes, is_hash
from .places import Places, is_installed

SEARCH_PATH = "*"  # among an import's entries: all those that Python started with
UNSETTLED = "more than one answer"
CHILD = "starts a child process"
_SEPARATOR = "\0"  # No path holds one.


def question(kind: str, *arguments: str) -> str:
    return _SEPARATOR.join((kind, *arguments))


def parts_of(text: str) -> list[str]:
    """Of a question, or of an import's answer."""
    return text.split(_SEPARATOR)


class Record(NamedTuple):
    """`Record(*json.loads(json.dumps(record)))` gives it back."""

    answers: dict[str, str]  # by question
    unfollowed: list[str]  # what the trace did whose inputs cannot be seen
    unsettled: list[str]  # what changed while it ran
    outputs: Sequence[str] = ()  # the names of what it wrote, perhaps after asking about them

    def files(self) -> dict[str, str]:
        """The hash of each file that was read or loaded, by its name."""
        start = question("file", "")
        return {
            asked.removeprefix(start): answer
            for asked, answer in self.answers.items()
            if asked.startswith(start) and is_hash(answer)
        }


def shown(name: str) -> str:
    return name.removeprefix("./").removeprefix("@")


def subject(asked: str) -> str:
    """What a question is about, for a message."""
    kind, *arguments = asked.split(_SEPARATOR)
    name = shown(arguments[0]) if arguments else ""
    return {
        "list": f"the listing of {name}",
        "real": f"where {name} leads",
        "import": f"what `import {name}` finds",
        "shadow": f"what `import {name}` finds",
        "distributions": f"the distribution {name}" if name else "the set of distributions",
        "matches": f"what {name} matches",
        "variable": f"${name}",
        "cwd": "the current folder",
        "search": "the search path",
    }.get(kind, name)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode(_SEPARATOR.join(lines))).hexdigest()[:32]


def kind_of(mode: int) -> str:
    kinds = {stat.S_IFREG: "a file", stat.S_IFDIR: FOLDER, stat.S_IFLNK: "a link"}
    return kinds.get(stat.S_IFMT(mode), SPECIAL)


def matching_files(folder: str, pattern: str) -> list[str]:
    """The files that a path or a glob names, with all that lies in the folders that it names."""
    paths = set()
    for match in {pattern, *glob.glob(pattern, root_dir=folder, recursive=True)}:
        paths.add(path := os.path.join(folder, match))
        inside = glob.glob("**", root_dir=path, recursive=True, include_hidden=True)
        paths.update(f"{path}/{name}" for name in inside if "__pycache__" not in name.split("/"))
    return sorted(filter(os.path.isfile, paths))


def _canonical(distribution: str) -> str:
    return re.sub(r"[-_.]+", "_", distribution).lower()


class Surroundings:
    """Answers questions as things are now."""

    def __init__(self, places: Places, hashes: Hashes, variables: Mapping[str, str]) -> None:
        self.places = places
        self._hashes = hashes
        self._checked: dict[str, str] = {}
        self._about_a_path: dict[str, Callable[..., str]] = {
            "file": hashes.of,
            "kind": lambda path: kind_of(os.stat(path).st_mode),
            "link": self._link,
            "stat": lambda path, field: str(getattr(os.stat(path), field)),
            "lstat": lambda path, field: str(getattr(os.lstat(path), field)),
            "access": lambda path, mode: "yes" if os.access(path, int(mode)) else ABSENT,
            "list": self._listing,
        }
        self._others: dict[str, Callable[..., str]] = {
            "real": self._real,
            "import": self._import,
            "shadow": self._shadow,
            "distributions": self._distributions,
            "matches": self._matches,
            "variable": lambda name: _digest([variables[name]]) if name in variables else ABSENT,
            "cwd": lambda: places.plain_name(os.getcwd()),
            "search": lambda: _digest(places.search),
        }

    def changes(self, record: Record) -> list[str]:
        """The questions whose answers differ now. One object asks each only once."""
        checked = self._checked
        for asked in record.answers.keys() - checked.keys():
            checked[asked] = self.answer(*asked.split(_SEPARATOR))
        return [asked for asked, answer in record.answers.items() if checked[asked] != answer]

    def answer(self, kind: str, *arguments: str) -> str:
        try:
            if kind in self._others:
                return self._others[kind](*arguments)
            path = self.places.locate(arguments[0])
            return ABSENT if path is None else self._about_a_path[kind](path, *arguments[1:])
        except (PermissionError, ImportError, SyntaxError):  # A zip's finder compiles its modules.
            return UNREADABLE
        except (OSError, ValueError):
            return ABSENT

    def _link(self, path: str) -> str:
        mode = os.lstat(path).st_mode
        return f"a link to {os.readlink(path)}" if stat.S_ISLNK(mode) else kind_of(mode)

    def _real(self, name: str) -> str:
        path, origin = self.places.locate(name), self.places.origin(name)
        if path is None or origin is None:
            return ABSENT
        return os.path.relpath(os.path.realpath(path), os.path.realpath(origin))

    def _listing(self, path: str) -> str:
        # Whether an installer compiles byte code is no change to a package.
        skipped = "__pycache__" if is_installed(path) else None
        if os.path.basename(path) == skipped:
            return ABSENT
        with os.scandir(path) as entries:
            return _digest(
                sorted(
                    f"{entry.name} {entry.is_dir()} {entry.is_file()} {entry.is_symlink()}"
                    for entry in entries
                    if entry.name != skipped
                )
            )

    def _matches(self, pattern: str) -> str:
        folder = self.places.folder
        return _digest(path.removeprefix(folder) for path in matching_files(folder, pattern))

    def _entries(self, names: Iterable[str]) -> dict[str, str]:
        """Each entry of a search, in order, with the name that it has in the question."""
        entries: dict[str, str] = {}
        for name in names:
            for entry in self.places.search if name == SEARCH_PATH else [self.places.locate(name)]:
                if entry:
                    entries.setdefault(entry, name)
        return entries

    def _import(self, module: str, *names: str) -> str:
        entries, answers = self._entries(names), []
        for entry, path, archive in self.places.find(module, list(entries)):
            if self.places.is_tool(path):
                continue
            if entry is None or entries[entry] == SEARCH_PATH:
                answers.append(self.places.module_name(module, path))
            else:
                answers.append(f"{entries[entry]}: {path.removeprefix(entry)}")
            if archive:
                answers.append(self._hashes.of(archive))
        return _SEPARATOR.join(answers)

    def _shadow(self, module: str, generated: str, *names: str) -> str:
        """What would be found in place of a module that the trace writes."""
        found = self.places.find(module, list(self._entries(names)))
        own = self.places.locate(generated)
        return " ".join(
            each.path for each in found if os.path.isfile(each.path) and each.path != own
        )

    def _distributions(self, wanted: str, *names: str) -> str:
        found = []
        for entry in self._entries(names):
            if os.path.isfile(entry):
                found.append(self._hashes.of(entry))
            for child in sorted(os.listdir(entry)) if os.path.isdir(entry) else ():
                stem, _, suffix = child.rpartition(".")
                matches = not wanted or _canonical(stem.partition("-")[0]) == _canonical(wanted)
                if suffix in ("dist-info", "egg-info") and matches:
                    path = f"{entry}/{child}"
                    found.append(self.places.installed_name(path) or self.places.plain_name(path))
        return _digest(found)
