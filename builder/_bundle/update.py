"""Combines newly built kernels with the bundle that is already in a folder."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from runtime import BundleError
from runtime._console import warn
from runtime._formats.schema import parse_json
from runtime._formats.store import MANIFEST, open_store
from runtime._formats.targets import Target
from runtime._formats.tuning_table import encode_table, fresh_and_stale, read_table

from .._errors import BuildError
from .contents import Contents, Part, contents_of, named_entries

# What a build replaces: the whole bundle, its own kernels, or only its own targets of those.
SCOPES = ("bundle", "kernels", "targets")


def updated(
    folder: Path, parts: Sequence[Part], scope: str, gone: Collection[tuple[str, Target]] = ()
) -> Contents:
    """`gone` has the targets, by kernel, that the specs no longer have."""
    if not (folder / MANIFEST).exists():
        return Contents(parts)
    if scope == "bundle":
        with contextlib.suppress(BundleError):  # A damaged bundle is simply replaced.
            if open_store(folder).manifest.tuning:
                warn(f"the new bundle in {folder} has no tuning table; the old one had.")
        return Contents(parts)
    rebuilt = {(part.kernel, part.target) for part in parts}
    wholly = {kernel for kernel, _ in rebuilt} if scope == "kernels" else set()
    old = contents_of(open_store(folder), lambda kernel: kernel not in wholly)
    kept = [part for part in old.parts if (part.kernel, part.target) not in {*rebuilt, *gone}]
    _check_one_version(folder, kept, parts)
    for kernel, target in sorted(gone):
        warn(f"{kernel} for {target} is dropped from {folder}, since its spec no longer has it.")
    return Contents([*kept, *parts], old.tuning and _fresh_entries(old.tuning, [*kept, *parts]))


def _check_one_version(folder: Path, kept: Sequence[Part], parts: Sequence[Part]) -> None:
    """`merge` cannot compile the other targets again, nor can a build those added as it ran."""
    for old, new in ((o, n) for o in kept for n in parts if o.kernel == n.kernel):
        before, now = old.provenance.sources, new.provenance.sources
        changed = [name for name in sorted(before.keys() & now.keys()) if before[name] != now[name]]
        if old.interface.spec != new.interface.spec:
            changed.append(old.interface.spec)
        if changed:
            raise BuildError(
                f"{folder}: its {old.kernel} for {old.target} was built from another {changed[0]} "
                f"than the new one for {new.target}. Build all of its targets together."
            )


def _fresh_entries(table: bytes, parts: Sequence[Part]) -> bytes | None:
    """The runtime trusts a shipped table to have no stale entry."""
    winners = read_table(parse_json(table)).entries
    fresh, stale = fresh_and_stale(winners, named_entries(parts))
    if stale:
        warn("tuning entries for variants that changed were dropped. Tune them again.")
    if tuple(fresh) == winners:
        return table
    return encode_table(fresh) if fresh else None
