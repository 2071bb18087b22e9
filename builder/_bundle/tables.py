"""The tuning table of a new bundle. It inherits the rejections of the bundle that it replaces."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from runtime import BundleError
from runtime._console import counted, warn
from runtime._formats.rejections import Names, distinct, not_implied, rejections_in
from runtime._formats.schema import Malformed, parse_json
from runtime._formats.shipped_table import ShippedTable, write_table
from runtime._formats.store import MANIFEST, content_hash, open_store, read_file
from runtime._formats.tuning_table import Rejection, Winner, fresh_and_stale, read_table

from .contents import Part, TableFiles, named_entries, parts_of, variant_names


def shipped_rejections(table: ShippedTable) -> list[Rejection]:
    """Under the hashes that rebuilt variants have, which format 1 does not store."""
    names: dict[tuple[str, str], str] = {}
    store = table.store
    for kernel in store.manifest.kernels.keys() & {r.kernel for r in table.rejections}:
        with contextlib.suppress(BundleError):  # With a damaged index, the stored names remain.
            names.update(variant_names(parts_of(store, kernel)))
    return distinct(table.rejections, names)


def _salvaged(folder: Path) -> list[Rejection]:
    """From every whole table in a damaged bundle, since nothing shows which was its own."""
    found = []
    for path in sorted(folder.glob("tuning/*.json")):
        with contextlib.suppress(OSError, BundleError, Malformed):
            if content_hash(content := read_file(path)) == path.stem:
                found += rejections_in(read_table(parse_json(content)))
    return distinct(found)


def table_to_replace(folder: Path) -> tuple[list[Rejection], bool]:
    """Its rejections, and whether it has winners."""
    if not (folder / MANIFEST).exists():
        return [], False
    try:
        table = ShippedTable(open_store(folder))
    except BundleError as error:
        if (folder / "tuning").is_dir():
            warn(f"the old tuning table may be lost, so ship it again: {error}")
        return _salvaged(folder), False
    return shipped_rejections(table), bool(table.tuned)


def table_of(
    entries: Sequence[Winner], rejections: Sequence[Rejection], names: Names
) -> TableFiles:
    """Rejections of absent variants stay, since a later build may bring those back."""
    rejected = not_implied(distinct(rejections, names), entries, names)
    return TableFiles.new(write_table(entries, rejected))


def after_whole_build(folder: Path, parts: Sequence[Part]) -> TableFiles:
    rejections, tuned = table_to_replace(folder)
    if tuned and rejections:
        kept = counted(len(rejections), "rejection")
        warn(f"the new bundle in {folder} keeps {kept} of the old tuning table, and no winner.")
    elif tuned:
        warn(f"the new bundle in {folder} has no tuning table; the old one had.")
    return table_of([], rejections, variant_names(parts) if rejections else {})


def after_partial_build(folder: Path, parts: Sequence[Part]) -> TableFiles:
    """The runtime trusts a shipped table to have no stale entry."""
    old = ShippedTable(open_store(folder))
    if not (entries := old.entries()) and not old.rejections:
        return TableFiles()
    fresh, stale = fresh_and_stale(entries, named_entries(parts))
    if stale:
        warn("tuning entries for variants that changed were dropped. Tune them again.")
    rejections = shipped_rejections(old)
    names = variant_names(parts) if rejections else {}
    if fresh == entries and distinct(rejections, names) == distinct(old.rejections, names):
        return TableFiles.shipped(old)
    return table_of(fresh, rejections, names)
