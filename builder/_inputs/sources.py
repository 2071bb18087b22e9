"""Where a spec's kernels find their files, alike for a worker and for its parent."""

import functools
import os
import sys
from pathlib import Path

from runtime._jit.hashes import Hashes
from runtime._jit.inputs import Record, Surroundings, shown
from runtime._jit.places import Places, is_installed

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
    """The user's own files, and the rest: installed ones, and those at a fixed path."""
    own, others = {}, {}
    for name, digest in record.files().items():
        if name[0] == "/" or is_installed(places.locate(name) or ""):
            others[_printable(name)] = digest
        else:
            own[_printable(name)] = digest
    return own, others


def _printable(name: str) -> str:
    """A bundle holds only printable names."""
    return shown(name) if name.isprintable() else ascii(shown(name))
