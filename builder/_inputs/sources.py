"""Where a spec's kernels find their files, alike for a worker and for its parent."""

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from runtime._jit.hashes import Hashes, is_hash
from runtime._jit.inputs import (
    CHILD,
    UNSETTLED,
    Record,
    Surroundings,
    parts_of,
    question,
    shown,
    subject,
)
from runtime._jit.places import Places, is_installed, is_within

from .toolchain import toolchain_paths

Sources = dict[str, str]  # name: hash
OWN_ROOT = str(Path(__file__).parents[2])  # holds `builder` and `runtime`
# A worker imports this from where its parent did, whatever its search path says.
_PINNED = {"@builder/device": f"{OWN_ROOT}/builder/device"}
# Taken before any kernel can add to it, so that a worker and its parent search alike.
_SEARCH = [entry for entry in sys.path[0 if sys.flags.safe_path else 1 :] if entry]
_tools = functools.cache(toolchain_paths)


def places_for(folder: Path) -> Places:
    return Places(str(folder), _SEARCH, _tools(), _PINNED)


def surroundings_of(folder: Path, hashes: Hashes) -> Surroundings:
    return Surroundings(places_for(folder), hashes, os.environ)


def split_sources(record: Record, places: Places) -> tuple[Sources, Sources]:
    """The user's own files, and the rest: installed ones, and those at a fixed path.

    Those that the trace went on to write are left out, since each worker may find another version.
    """
    own, others = {}, {}
    for name, digest in record.files().items():
        if name in record.outputs:
            continue
        path = places.locate(name) or ""
        # The shipped specs are installed with the builder, and their kernels lie beside them.
        if name[0] == "/" or (is_installed(path) and not is_within(path, places.folder)):
            others[_printable(name)] = digest
        else:
            own[_printable(name)] = digest
    return own, others


def _words_in_modules(record: Record, places: Places) -> set[str]:
    words: set[str] = set()
    for name in record.files():
        path = places.locate(name) or ""
        if name[0] != "/" and path.endswith(".py") and not is_installed(path):
            with contextlib.suppress(OSError):
                words.update(re.findall(r"\w+", Path(path).read_text(errors="replace")))
    return words


def _project_searches(record: Record) -> dict[str, list[set[str]]]:
    """For each module, the project's folders in each search for it."""
    searches: dict[str, list[set[str]]] = {}
    for kind, *arguments in map(parts_of, record.answers):
        if kind == "import":
            folders = {entry for entry in arguments[1:] if entry.startswith("./")}
            searches.setdefault(arguments[0], []).append(folders)
    return searches


def project_answers(record: Record, places: Places) -> Sources:
    """The hash of each thing that a trace learnt about the project, other than a file's bytes.

    A bundle holds these, so they leave out what differs between checkouts or machines.
    """
    outputs = {os.path.normpath(name) for name in record.outputs}
    filled = {os.path.dirname(name) or "." for name in outputs}
    generated = {part.partition(".")[0] for name in outputs for part in name.split("/")}
    named = _words_in_modules(record, places) - sys.stdlib_module_names
    answers, searches = {}, _project_searches(record)
    for asked, answer in record.answers.items():
        if answer == UNSETTLED or len(parts := parts_of(asked)) < 2:
            continue
        kind, name, *details = parts
        if kind == "import":
            details = [entry for entry in details if entry.startswith("./")]
            answer = " ".join(p for p in parts_of(answer) if p.startswith("./") and ": " in p)
            last = name.rpartition(".")[2]
            # Libraries also search the project, for modules that differ between machines.
            counts = bool(details) and last not in generated and (bool(answer) or last in named)
            # One search is recorded in two spellings, of which the shorter varies by machine.
            counts &= not any(set(details) < other for other in searches[name])
        elif kind in ("file", "kind", "link", "real", "list", "access", "stat", "lstat"):
            counts = name.startswith("./") and not is_hash(answer)
            counts &= os.path.normpath(name) not in (
                outputs | filled if kind == "list" else outputs
            )
            counts &= not kind.endswith("stat") or details == ["st_size"]
            # The way to a place outside the project depends on where the project lies.
            counts &= not answer.startswith(("../../", "a link to /"))
        else:
            counts = kind == "matches"
        if counts:
            # A missing file takes the name that it has among the sources once it is there.
            how = "" if kind == "file" else f" ({' '.join([kind, *details])})"
            answers[_printable(subject(asked) + how)] = hashlib.sha256(
                os.fsencode(question(kind, answer))
            ).hexdigest()
    return answers


def remedy_for_change(records: Iterable[Record]) -> str:
    """For a file that changed during a build."""
    if any(CHILD in record.unfollowed for record in records):
        return (
            "If a child process writes it, have it write to a temporary folder, as from "
            "`tempfile.mkdtemp()`, since variants are compiled side by side. If you edited it, "
            "build again."
        )
    return "Build again."


def _printable(name: str) -> str:
    """A bundle holds only printable names."""
    return shown(name) if name.isprintable() else ascii(shown(name))
