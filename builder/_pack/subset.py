"""A smaller bundle: some targets, some kernels, or what some calls need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from runtime._dispatch.coverage import needed_by_calls
from runtime._errors import UsageError, listed
from runtime._formats.shipped_table import NewTable, ShippedTable
from runtime._formats.store import ComposedStore, Store, file_name
from runtime._formats.targets import Target, targets_meant

from .._bundle.contents import Contents, Part, TableFiles, contents_of, variant_names
from .._spec.selection import matching_names


def _composed(store: Store, parts: Sequence[Part], table: NewTable) -> Store:
    own = {file_name("index", h): page for part in parts for h, page in part.index[1].items()}
    manifest = Contents(parts, TableFiles.new(table)).manifest
    return ComposedStore(store.roots, manifest, own | table.files)


def _with_its_share_of_the_table(store: Store, parts: Sequence[Part]) -> Store:
    if not store.manifest.tuning:
        return _composed(store, parts, NewTable(None, {}))
    left_out = store.manifest.kernels.keys() - {part.kernel for part in parts}
    return _composed(store, parts, ShippedTable(store).narrowed(variant_names(parts), left_out))


def _on_targets(parts: Sequence[Part], targets: Sequence[Target]) -> list[Part]:
    available = sorted({part.target for part in parts})
    for target in targets:
        if not targets_meant([target], available):
            raise UsageError(
                f"--target {target}: no chosen kernel was built for it; expected one of "
                f"{listed(available)}."
            )
    built: dict[str, list[Target]] = {}
    for part in parts:
        built.setdefault(part.kernel, []).append(part.target)
    return [part for part in parts if part.target in targets_meant(targets, built[part.kernel])]


def subset(
    store: Store,
    only: Sequence[str],
    targets: Sequence[Target],
    calls: Sequence[Path],
    warn: Callable[[str], None],
) -> Store:
    """Only entries go. Interfaces stay, so what needed `select` in the whole still does."""
    names = matching_names(only, list(store.manifest.kernels))
    contents = contents_of(store, names.__contains__)  # This also refuses one shard of a build.
    if not (only or targets or calls):
        return store
    parts = _on_targets(contents.parts, targets)
    if calls:
        chosen = _with_its_share_of_the_table(store, parts)
        needed = needed_by_calls(calls, store, chosen, names, warn)
        parts = [
            replace(part, entries=entries)
            for part in parts
            if (orders := needed.get((part.kernel, part.target)))
            and (entries := tuple(entry for entry in part.entries if entry.order in orders))
        ]
    return _with_its_share_of_the_table(store, parts)
