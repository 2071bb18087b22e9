"""Combines newly built kernels with the bundle that is already in a folder."""

from collections.abc import Sequence
from pathlib import Path

from runtime._formats.store import MANIFEST, open_store

from .contents import Contents, Part, contents_of
from .tables import after_partial_build, after_whole_build

# What a build replaces: the whole bundle, its own kernels, or only its own targets of those.
SCOPES = ("bundle", "kernels", "targets")


def updated(folder: Path, parts: Sequence[Part], scope: str) -> Contents:
    if not (folder / MANIFEST).exists():
        return Contents(parts)
    if scope == "bundle":
        return Contents(parts, after_whole_build(folder, parts))
    rebuilt = {(part.kernel, part.target) for part in parts}
    wholly = {kernel for kernel, _ in rebuilt} if scope == "kernels" else set()
    old = contents_of(open_store(folder), lambda kernel: kernel not in wholly)
    kept = [part for part in old.parts if (part.kernel, part.target) not in rebuilt]
    return Contents([*kept, *parts], after_partial_build(folder, [*kept, *parts]))
