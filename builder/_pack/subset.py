"""A smaller bundle: some targets, some kernels, or what some calls need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from runtime._dispatch.coverage import needed_by_calls
from runtime._errors import UsageError, listed
from runtime._formats.store import ComposedStore, Store, content_hash, file_name
from runtime._formats.targets import Target, targets_meant
from runtime._formats.tuning_table import narrow_table

from .._bundle.contents import Contents, Part, contents_of, variant_keys
from .._spec.selection import matching_names


def _composed(store: Store, parts: Sequence[Part]) -> Store:
    present = variant_keys(parts)
    table = None
    if shipped := store.manifest.tuning:
        content = store.read("tuning", shipped)
        with store.blaming("tuning", shipped):
            table = narrow_table(content, lambda w: (w.kernel, w.variant) in present)
    own = {file_name("index", h): page for part in parts for h, page in part.index[1].items()}
    if table:
        own[file_name("tuning", content_hash(table))] = table
    return ComposedStore(store.roots, Contents(parts, table).manifest, own)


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
        needed = needed_by_calls(calls, store, _composed(store, parts), names, warn)
        parts = [
            replace(part, entries=entries)
            for part in parts
            if (orders := needed.get((part.kernel, part.target)))
            and (entries := tuple(entry for entry in part.entries if entry.order in orders))
        ]
    return _composed(store, parts)
