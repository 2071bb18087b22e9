"""Combines newly built kernels with the bundle that is already in a folder."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from runtime._console import warn
from runtime._formats.index import Library
from runtime._formats.store import MANIFEST, open_store
from runtime._formats.targets import Target

from .._errors import BuildError
from .contents import Contents, Part, contents_of
from .tables import after_partial_build, after_whole_build

# What a build replaces: the whole bundle, its own kernels, or only its own targets of those.
SCOPES = ("bundle", "kernels", "targets")


def updated(
    folder: Path, parts: Sequence[Part], scope: str, gone: Collection[tuple[str, Target]] = ()
) -> Contents:
    """`gone` has the targets, by kernel, that the specs no longer have."""
    if not (folder / MANIFEST).exists():
        return Contents(parts)
    if scope == "bundle":
        return Contents(parts, after_whole_build(folder, parts))
    rebuilt = {(part.kernel, part.target) for part in parts}
    wholly = {kernel for kernel, _ in rebuilt} if scope == "kernels" else set()
    old = contents_of(open_store(folder), lambda kernel: kernel not in wholly)
    kept = [part for part in old.parts if (part.kernel, part.target) not in {*rebuilt, *gone}]
    _check_one_version(folder, kept, parts)
    for kernel, target in sorted(gone):
        warn(f"{kernel} for {target} is dropped from {folder}, since its spec no longer has it.")
    return Contents([*kept, *parts], after_partial_build(folder, [*kept, *parts]))


def differing_libraries(
    first: Part, second: Part, aspect: Callable[[Library], object]
) -> list[tuple[Library, Library]]:
    """Those that both used, where neither has an `aspect` of it that the other has."""
    ours, theirs = (part.provenance.libraries or () for part in (first, second))
    pairs = [(a, b) for a in ours for b in theirs if a.name == b.name and a.role == "library"]
    agreed = {a.name for a, b in pairs if aspect(a) == aspect(b)}
    return [(a, b) for a, b in pairs if a.name not in agreed]


def _check_one_version(folder: Path, kept: Sequence[Part], parts: Sequence[Part]) -> None:
    """`merge` cannot compile the other targets again, nor can a build those added as it ran."""
    for old, new in ((o, n) for o in kept for n in parts if o.kernel == n.kernel):
        if pairs := differing_libraries(old, new, lambda library: library.version):
            was, library = pairs[0]
            raise BuildError(
                f"{folder}: its {old.kernel} for {old.target} was built from {was.name} "
                f"{was.version}, and the new one for {new.target} from {library.version}. Build "
                "all of its targets together."
            )
        before, now = old.provenance.answers, new.provenance.answers
        changed = [name for name in sorted(before.keys() & now.keys()) if before[name] != now[name]]
        if old.interface.spec != new.interface.spec:
            changed.append(old.interface.spec)
        if changed:
            raise BuildError(
                f"{folder}: its {old.kernel} for {old.target} was built from another {changed[0]} "
                f"than the new one for {new.target}. Build all of its targets together."
            )
