"""The tuning table of a new bundle. It inherits the rejections of the bundle that it replaces."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from runtime import BundleError
from runtime._console import counted, warn
from runtime._formats.hashing import code_hash, lasting_hash
from runtime._formats.rejections import Names, distinct, not_implied, rejections_in
from runtime._formats.schema import Malformed, parse_json, to_json
from runtime._formats.shipped_table import ShippedTable, write_table
from runtime._formats.store import MANIFEST, Store, content_hash, open_store, read_file
from runtime._formats.tuning_table import Rejection, Table, Winner, fresh_and_stale, read_table

from .contents import Part, TableFiles, named_entries, parts_of, variant_names
from .prune import history_of


def shipped_rejections(table: ShippedTable) -> list[Rejection]:
    """Under the hashes that rebuilt variants have, which format 1 does not store."""
    names: dict[tuple[str, str], str] = {}
    store = table.store
    for kernel in store.manifest.kernels.keys() & {r.kernel for r in table.rejections}:
        with contextlib.suppress(BundleError):  # With a damaged index, the stored names remain.
            names.update(variant_names(parts_of(store, kernel)))
    return distinct(table.rejections, names)


def renamed(table: Table, names: Names) -> Table:
    """Format 1 names a variant by its files, which a rebuild changes even where the code stays."""

    def winner(entry: Winner) -> Winner:
        times: dict[str, float] = {}
        for old, time in entry.microseconds.items():
            new = names.get((entry.kernel, old), old)
            times[new] = max(time, times.get(new, time))  # Of two names, the worse counts.
        variant = names.get((entry.kernel, entry.variant), entry.variant)
        return entry._replace(variant=variant, microseconds=times)

    return Table(tuple(map(winner, table.entries)), tuple(distinct(table.rejected, names)))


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


def _by_code(parts: Iterable[Part]) -> dict[tuple[str, bytes], str]:
    """Variants' hashes, by their kernel and by what an edit to the spec's rules leaves alike."""
    return {
        (
            part.kernel,
            to_json(
                [
                    str(part.target),
                    code_hash(part.read("cubins", entry.cubin)),
                    sorted(entry.params.items()),
                ]
            ),
        ): lasting_hash(entry, functools.partial(part.files_of, entry))
        for part in parts
        for entry in part.entries
    }


def _carried_over(
    folder: Path, rejections: Sequence[Rejection], parts: Sequence[Part]
) -> list[Rejection]:
    """For new variants whose code was rejected under another hash.

    The latest bundle that had the code decides, so a rejection that was lifted stays so.
    """
    kernels = {rejection.kernel for rejection in rejections}
    waiting = _by_code(part for part in parts if part.kernel in kernels)
    heirs: dict[tuple[str, str], list[str]] = {}
    for manifest in (folder / MANIFEST, *history_of(folder)) if waiting else ():
        for kernel in {kernel for kernel, _ in waiting}:
            with contextlib.suppress(BundleError):
                store = Store([folder], manifest.read_bytes())
                old = _by_code(parts_of(store, kernel) if kernel in store.manifest.kernels else ())
                for code in old.keys() & waiting.keys():
                    heirs.setdefault((kernel, old[code]), []).append(waiting.pop(code))
    known = {rejection[:3] for rejection in rejections}
    carried = distinct(
        rejection._replace(variant=heir)
        for rejection in rejections
        for heir in heirs.get((rejection.kernel, rejection.variant), ())
        if (rejection.kernel, rejection.gpu, heir) not in known
    )
    for kernel, gpu, variant, _ in carried:
        warn(
            f"{variant[:12]} of {kernel} stays rejected on {gpu}, since it has the cubin and the "
            f"axis values of a rejected one. `cubinet tuning --lift {variant[:12]}` undoes this."
        )
    return carried


def after_whole_build(folder: Path, parts: Sequence[Part]) -> TableFiles:
    rejections, tuned = table_to_replace(folder)
    if tuned and rejections:
        kept = counted(len(rejections), "rejection")
        warn(f"the new bundle in {folder} keeps {kept} of the old tuning table, and no winner.")
    elif tuned:
        warn(f"the new bundle in {folder} has no tuning table; the old one had.")
    rejections += _carried_over(folder, rejections, parts)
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
    rejections += _carried_over(folder, rejections, parts)
    names = variant_names(parts) if rejections else {}
    if fresh == entries and distinct(rejections, names) == distinct(old.rejections, names):
        return TableFiles.shipped(old)
    return table_of(fresh, rejections, names)
