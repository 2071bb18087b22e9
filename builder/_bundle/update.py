"""Combines newly built kernels with the bundle that is already in a folder."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from runtime import BundleError
from runtime._packages import narrow_table
from runtime._store import MANIFEST, open_store

from .._build.progress import say
from .contents import Contents, Part, contents_of, variant_keys

# What a build replaces: the whole bundle, its own kernels, or only its own targets of those.
SCOPES = ("bundle", "kernels", "targets")


def updated(folder: Path, parts: Sequence[Part], scope: str) -> Contents:
    if not (folder / MANIFEST).exists():
        return Contents(parts)
    if scope == "bundle":
        with contextlib.suppress(BundleError):  # A damaged bundle is simply replaced.
            if open_store(folder).manifest.tuning:
                say(f"warning: the new bundle in {folder} has no tuning table; the old one had.")
        return Contents(parts)
    rebuilt = {(part.kernel, part.target) for part in parts}
    wholly = {kernel for kernel, _ in rebuilt} if scope == "kernels" else set()
    old = contents_of(open_store(folder), lambda kernel: kernel not in wholly)
    kept = [part for part in old.parts if (part.kernel, part.target) not in rebuilt]
    return Contents([*kept, *parts], old.tuning and _fresh_entries(old.tuning, [*kept, *parts]))


def _fresh_entries(table: bytes, parts: Sequence[Part]) -> bytes | None:
    """The runtime trusts a shipped table to have no stale entry."""
    present = variant_keys(parts)
    fresh = narrow_table(table, lambda winner: (winner.kernel, winner.variant) in present)
    if fresh != table:
        say("warning: tuning entries for variants that changed were dropped. Tune them again.")
    return fresh
