"""A bundle in memory, as the builder composes, filters and merges it."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime._formats.family import Family
from runtime._formats.index import Entry, Interface, Provenance
from runtime._formats.plan import Plan, read_plan
from runtime._formats.rejections import Names, lasting_names
from runtime._formats.schema import parse_json, to_json
from runtime._formats.shipped_table import NewTable, ShippedTable
from runtime._formats.store import (
    FORMAT,
    MANIFEST,
    SHARD_KEY,
    Manifest,
    Store,
    blaming,
    content_hash,
    encode_manifest,
    file_name,
    open_store,
)
from runtime._formats.targets import Target

from .._errors import BuildError
from .index_writer import encode_index

Source = Callable[[], bytes]  # gives a file's bytes, checked, when they are needed


@dataclass(frozen=True)
class Part:
    """One kernel for one target."""

    kernel: str
    target: Target
    interface: Interface
    provenance: Provenance
    entries: tuple[Entry, ...]  # each with its whole box
    read: Callable[[str, str], bytes] = field(compare=False)  # (folder, hash)
    format: int = FORMAT  # of the bundle that it comes from

    @functools.cached_property
    def index(self) -> tuple[str, dict[str, bytes]]:
        """The hash of the index, and its files by hash."""
        return encode_index(self.interface, self.provenance, self.entries)

    def plan(self, entry: Entry) -> Plan:
        with blaming(file_name("plans", entry.plan)):
            return read_plan(parse_json(self.read("plans", entry.plan)))

    def files_of(self, entry: Entry) -> tuple[Plan, bytes]:
        return self.plan(entry), self.read("cubins", entry.cubin)

    def files(self) -> dict[str, Source]:
        files: dict[str, Source] = {
            file_name("index", digest): functools.partial(bytes, content)
            for digest, content in self.index[1].items()
        }
        for digest in self.provenance.notices:
            files[file_name("notices", digest)] = functools.partial(self.read, "notices", digest)
        for entry in self.entries:
            for folder, digest in entry.files:
                files[file_name(folder, digest)] = functools.partial(self.read, folder, digest)
        return files


def named_entries(parts: Sequence[Part]) -> list[tuple[str, Entry]]:
    return [(part.kernel, entry) for part in parts for entry in part.entries]


def variant_names(parts: Sequence[Part]) -> Names:
    """Every name that a tuning table may have for each variant."""
    return lasting_names(
        (part.kernel, entry, functools.partial(part.files_of, entry))
        for part in parts
        for entry in part.entries
    )


@dataclass(frozen=True)
class TableFiles:
    """A bundle's tuning table."""

    digest: str | None = None
    files: Mapping[str, Source] = field(default_factory=dict)

    @classmethod
    def new(cls, table: NewTable) -> "TableFiles":
        return cls(table.digest, {n: functools.partial(bytes, b) for n, b in table.files.items()})

    @classmethod
    def shipped(cls, table: ShippedTable) -> "TableFiles":
        read = functools.partial(table.store.read, "tuning")
        files = {file_name("tuning", h): functools.partial(read, h) for h in table.pages()}
        return cls(table.store.manifest.tuning, files)


@dataclass(frozen=True)
class Contents:
    parts: Sequence[Part]
    tuning: TableFiles = field(default_factory=TableFiles)
    shard: dict[str, Any] | None = None  # if it is only a share of a build: which

    @functools.cached_property
    def manifest(self) -> bytes:
        kernels: dict[str, dict[str, str]] = {}
        first: dict[str, Part] = {}
        for part in self.parts:
            if not first.setdefault(part.kernel, part).interface.agrees_with(part.interface):
                raise BuildError(
                    f"{part.kernel}: its arguments or axes for {first[part.kernel].target} differ "
                    f"from those for {part.target}. Build all of its targets from one spec."
                )
            kernels.setdefault(part.kernel, {})[str(part.target)] = part.index[0]
        provenance = _provenance(self.parts) | ({SHARD_KEY: self.shard} if self.shard else {})
        newest = max((part.format for part in self.parts), default=FORMAT)
        return encode_manifest(Manifest(newest, kernels, self.tuning.digest, provenance))

    @property
    def digest(self) -> str:
        return "sha256:" + content_hash(self.manifest)

    def files(self) -> dict[str, Source]:
        """Every file by its path in the bundle, with the manifest last."""
        files = {name: source for part in self.parts for name, source in part.files().items()}
        files.update(self.tuning.files)
        return {**dict(sorted(files.items())), MANIFEST: lambda: self.manifest}


def _provenance(parts: Sequence[Part]) -> dict[str, Any]:
    """A summary for people. Each index has its own kernel's in full."""
    toolchains = {
        to_json(part.provenance._replace(sources={}, libraries=None, observed=None))
        for part in parts
    }
    sources = {f"{digest} {name}" for p in parts for name, digest in p.provenance.sources.items()}
    libraries = {str(library) for part in parts for library in part.provenance.libraries or ()}
    return {
        **({"libraries": sorted(libraries, key=to_json)} if libraries else {}),
        "toolchains": [
            {key: value for key, value in json.loads(text).items() if key != "sources"}
            for text in sorted(toolchains)
        ],
        "sources": sorted(sources, key=lambda line: line.split(" ", 1)[::-1]),
    }


def parts_of(store: Store, kernel: str) -> list[Part]:
    family = Family(store, kernel)
    return [
        Part(
            kernel,
            target,
            index.interface,
            index.provenance,
            tuple(v.entry._replace(box=index.common | v.entry.box) for v in family.walk(target)),
            store.read,
            store.manifest.format,
        )
        for target, index in family.indexes.items()
    ]


def contents_of(store: Store, wanted: Callable[[str], bool] = lambda kernel: True) -> Contents:
    if SHARD_KEY in store.manifest.provenance:
        raise BuildError(
            f"{store.roots[0]}: expected a whole bundle, found one shard of a build. Join the "
            "shards with `cubinet merge`."
        )
    kernels = filter(wanted, store.manifest.kernels)
    parts = [part for kernel in kernels for part in parts_of(store, kernel)]
    return Contents(parts, TableFiles.shipped(ShippedTable(store)))


def read_contents(folder: Path) -> Contents:
    return contents_of(open_store(folder))
