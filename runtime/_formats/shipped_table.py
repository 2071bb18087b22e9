"""The tuning table inside a bundle: one file if it is small, and a tree of pages if not."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from . import schema
from .rejections import distinct, implied_by, not_implied, rejections_in
from .store import ComposedStore, Store, content_hash, file_name
from .timing_pages import (
    SectionPage,
    open_timings,
    pages_below,
    read_section,
    write_sizes,
    write_timings,
)
from .timings import Timings, arrange, by_kernel_and_gpu, entries_of
from .tuning_table import (
    Rejection,
    Section,
    Table,
    Winner,
    encode_entry,
    encode_table,
    read_table,
)

_MOST_IN_ONE_FILE = 256


class NewTable(NamedTuple):
    digest: str | None  # what the manifest names; None for an empty table
    files: dict[str, bytes]  # by path. Pages that an existing bundle has are not among them.


class _Writer:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def put(self, page: Any) -> str:
        content = page if isinstance(page, bytes) else schema.to_json(page)
        self.files[file_name("tuning", digest := content_hash(content))] = content
        return digest

    def finish(self, table: Table, newline: bytes = b"") -> NewTable:
        return NewTable(
            self.put(encode_table(*table, newline=newline)) if any(table) else None, self.files
        )


class ShippedTable:
    def __init__(self, store: Store) -> None:
        self.store = store
        digest = store.manifest.tuning
        self.root = store.parse("tuning", digest, read_table) if digest else Table()
        self.listed = by_kernel_and_gpu(self.root.entries)
        self._sections = {(kernel, gpu): page for kernel, gpu, page in self.root.sections}
        self.tuned = [*self.listed, *self._sections]  # (kernel, GPU model)

    @functools.cached_property
    def rejections(self) -> list[Rejection]:
        return rejections_in(self.root)

    def section(self, kernel: str, gpu: str) -> SectionPage:
        return read_section(self.store, self._sections[kernel, gpu])

    def timings(self, kernel: str, gpu: str) -> Timings | None:
        if (kernel, gpu) in self._sections:
            return open_timings(self.store, self.section(kernel, gpu))
        return arrange(self.listed[kernel, gpu]) if (kernel, gpu) in self.listed else None

    def count(self, kernel: str, gpu: str) -> int:
        if (kernel, gpu) in self.listed:
            return len(self.listed[kernel, gpu])
        return sum(series.root.entries for series in self.section(kernel, gpu).series)

    def entries(self) -> list[Winner]:
        found = list(self.root.entries)
        for key in self._sections:
            found += entries_of(*key, open_timings(self.store, self.section(*key)))
        return found

    def pages(self) -> list[str]:
        """The hash of each of its files."""
        found = [self.store.manifest.tuning] if self.store.manifest.tuning else []
        for key, digest in self._sections.items():
            found += [digest, *pages_below(self.store, self.section(*key))]
        return found

    def check(self) -> None:
        """Reads every page."""
        self.entries()
        for key in self._sections:
            for sizes in open_timings(self.store, self.section(*key)).grid.values():
                list(sizes)

    def narrowed(
        self, variants: Collection[tuple[str, str]], left_out: Collection[str]
    ) -> NewTable:
        """For a subset that has these variants, each by all its names, and lacks these kernels.

        A section keeps its measured sizes, so none of its entries need be read.
        """
        writer, sections = _Writer(), []
        entries = tuple(e for e in self.root.entries if (e.kernel, e.variant) in variants)
        for kernel, gpu in (key for key in self._sections if key[0] not in left_out):
            page = self.section(kernel, gpu)
            if series := tuple(s for s in page.series if (kernel, s.variant) in variants):
                sections.append(Section(kernel, gpu, writer.put(page._replace(series=series))))
        implied = [r for r in implied_by(self.root.entries) if (r.kernel, r.variant) in variants]
        listed = [r for r in self.root.rejected if r.kernel not in left_out]
        rejected = distinct([*listed, *not_implied(implied, entries)])
        table = Table(entries, tuple(rejected), tuple(sections))
        if table == self.root:
            return NewTable(self.store.manifest.tuning, {})
        return writer.finish(table)


def _paged(entries: Iterable[Winner], writer: _Writer) -> dict[tuple[str, str], SectionPage]:
    groups = by_kernel_and_gpu(entries)
    return {key: write_timings(arrange(groups[key]), writer.put) for key in sorted(groups)}


def write_table(entries: Sequence[Winner], rejected: Sequence[Rejection]) -> NewTable:
    """`rejected` need not repeat what the entries imply."""
    writer = _Writer()
    if len(entries) <= _MOST_IN_ONE_FILE:
        return writer.finish(Table(tuple(entries), tuple(rejected)), b"\n")
    sections = (Section(*key, writer.put(page)) for key, page in _paged(entries, writer).items())
    return writer.finish(Table((), (*distinct([*rejected, *implied_by(entries)]),), (*sections,)))


def _join_sections(pages: Sequence[SectionPage], store: Store, writer: _Writer) -> SectionPage:
    grid = pages[0].grid
    if any(page.grid != grid for page in pages):  # They come from different tunings.
        measured: dict[str, set[int]] = {}
        for page in pages:
            for feature, sizes in open_timings(store, page).grid.items():
                measured.setdefault(feature, set()).update(sizes)
        grid = {f: write_sizes(sorted(measured[f]), writer.put) for f in sorted(measured)}
    return SectionPage(grid, tuple(sorted({series for page in pages for series in page.series})))


def _join_paged(shares: Sequence[ShippedTable]) -> NewTable:
    writer = _Writer()
    roots = [root for share in shares for root in share.store.roots]
    store = ComposedStore(roots, shares[0].store.manifest_bytes, writer.files)
    found: dict[tuple[str, str], dict[str, None]] = {}
    for share in shares:
        for key, page in _paged(share.root.entries, writer).items():
            found.setdefault(key, {})[writer.put(page)] = None
        for kernel, gpu, digest in share.root.sections:
            found.setdefault((kernel, gpu), {})[digest] = None
    sections = []
    for key in sorted(found):
        digest, *others = found[key]
        if others:
            pages = [read_section(store, each) for each in found[key]]
            digest = writer.put(_join_sections(pages, store, writer))
        sections.append(Section(*key, digest))
    rejected = distinct(rejection for share in shares for rejection in share.rejections)
    return writer.finish(Table((), tuple(rejected), tuple(sections)))


def join_tables(stores: Sequence[Store], wholes: Iterable[tuple[bytes, Table]]) -> NewTable:
    """Undoes `narrowed`. `wholes` may be the table before it was split, and give only the order."""
    shares, writer = list(map(ShippedTable, stores)), _Writer()
    if any(share.root.sections for share in shares):
        return _join_paged(shares)
    winners = {encode_entry(entry): entry for share in shares for entry in share.root.entries}
    listed = distinct(rejection for share in shares for rejection in share.root.rejected)
    rejected = not_implied(listed, winners.values())
    for content, whole in wholes:
        lines = [line for line in map(encode_entry, whole.entries) if line in winners]
        if set(lines) == winners.keys():
            table = Table(tuple(map(winners.__getitem__, lines)), tuple(rejected))
            if len(lines) == len(whole.entries) and whole[1:] == table[1:] and any(table):
                return NewTable(writer.put(content), writer.files)
            return writer.finish(table)
    return writer.finish(Table(tuple(winners.values()), tuple(rejected)))
