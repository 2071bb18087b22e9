"""All the variants of one kernel in a bundle, read as they are needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import BundleError
from . import schema
from .cubin import check_cubin
from .index import (
    MAX_DEPTH,
    TENSOR_KINDS,
    Branch,
    Entry,
    Index,
    Page,
    parse_feature,
    read_index,
    read_page,
)
from .plan import Plan, read_plan
from .schema import require
from .store import MANIFEST, Store, blaming, file_name
from .targets import Target, find_target


def variant_label(kernel: str, params: dict[str, Any], target: object) -> str:
    settings = ", ".join(f"{axis}={value}" for axis, value in params.items())
    return f"{kernel}[{settings}] for {target}" if settings else f"{kernel} for {target}"


class StoredVariant:
    """One variant's entry in an index, and the files that it names."""

    def __init__(self, family: Family, target: Target, entry: Entry) -> None:
        self.family = family
        self.target = target
        self.entry = entry

    def __str__(self) -> str:
        return variant_label(self.family.name, self.entry.params, self.target)

    @functools.cached_property
    def hash(self) -> str:
        from .hashing import variant_hash

        return variant_hash(self.entry)

    @functools.cached_property
    def lasting_hash(self) -> str:
        from .hashing import lasting_hash

        return lasting_hash(self.entry, self.read_files)

    @functools.cached_property
    def rival_key(self) -> str:
        return self.family.interface.rival_key(self.entry.params)

    @functools.cached_property
    def plan(self) -> Plan:
        store, digest = self.family.store, self.entry.plan
        plan = store.parse("plans", digest, read_plan)
        kinds, signature = self.family.leaf_kinds, plan.signature
        with store.blaming("plans", digest):
            for rules, allowed in (
                (signature.tensors, TENSOR_KINDS),
                (signature.pointers, ("pointer",)),
                (signature.scalars, ("scalar",)),
            ):
                for rule in rules:
                    require(kinds.get(rule.name) in allowed, "the kernel's arguments", rule.name)
        return plan

    def read_cubin(self) -> bytes:
        image = self.family.store.read("cubins", self.entry.cubin)
        with self.family.store.blaming("cubins", self.entry.cubin):
            check_cubin(image, self.target)
        return image

    def read_files(self) -> tuple[Plan, bytes]:
        return self.plan, self.read_cubin()


def _target(data: Any) -> str:
    require(str(find_target(data)) == data != "None", "a target", data)
    return str(data)


_read_targets = schema.mapping_of(schema.sha256, _target)


class Family:
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        with blaming(store.roots[0] / MANIFEST):
            digests = _read_targets(store.manifest.kernels[schema.text(name)])
            require(digests, f"a target for {name}", digests)
        self.digests = {t: digest for key, digest in digests.items() if (t := find_target(key))}
        self.indexes: dict[Target, Index] = {
            target: store.parse("index", self.digests[target], read_index)
            for target in sorted(self.digests)
        }
        interfaces = [index.interface for index in self.indexes.values()]
        # Where one target was built in format 1, what a later one declares holds for both.
        self.interface = next((each for each in interfaces if each.sharing), interfaces[0])
        if not all(map(self.interface.agrees_with, interfaces)):
            raise BundleError(
                f"{name}: its targets were built from specs with different arguments or axes. "
                "Build them all from one spec."
            )
        self.leaf_kinds = {
            leaf: argument.kind for argument in self.interface.arguments for leaf in argument.leaves
        }
        self.features: dict[str, tuple[str, int]] = {}  # those of the pages read so far
        self._axes = {axis.name for axis in self.interface.axes}
        self._contents: dict[tuple[Target, str], tuple[Page, list[StoredVariant]]] = {}

    def page(self, target: Target, digest: str | None = None) -> tuple[Page, list[StoredVariant]]:
        """A page, by default the root, with its entries as variants."""
        key = (target, digest or self.digests[target])
        if key not in self._contents:
            root = self.indexes[target].root
            page = self.store.parse("index", digest, read_page) if digest else root
            with self.store.blaming("index", key[1]):
                self._check_page(page)
            variants = [StoredVariant(self, target, entry) for entry in page.entries]
            # Of racing threads, one wins, so that each variant is one object.
            self._contents.setdefault(key, (page, variants))
        return self._contents[key]

    def _check_page(self, page: Page) -> None:
        for entry in page.entries:
            require(entry.params.keys() == self._axes, "the kernel's axes", entry.params)
        for item in page.branches + page.entries:
            for feature in item.box:
                if feature not in self.features:
                    leaf, part = parse_feature(feature)
                    require(leaf in self.leaf_kinds, "a feature of an argument", feature)
                    self.features[feature] = (leaf, part)

    def walk(
        self, target: Target, descend: Callable[[Branch], bool] = lambda branch: True
    ) -> Iterator[StoredVariant]:
        """The variants on the pages that `descend` chooses."""
        seen: set[str] = set()

        def visit(digest: str | None, depth: int) -> Iterator[StoredVariant]:
            page, variants = self.page(target, digest)
            yield from variants
            for branch in page.branches:
                if descend(branch):
                    if branch.page in seen or depth == MAX_DEPTH:
                        with self.store.blaming("index", self.digests[target]):
                            raise schema.Malformed("a shallow tree of distinct pages", branch.page)
                    seen.add(branch.page)
                    yield from visit(branch.page, depth + 1)

        return visit(None, 0)

    def variants(self) -> list[StoredVariant]:
        found = [variant for target in self.indexes for variant in self.walk(target)]
        return sorted(found, key=lambda variant: (variant.target, variant.entry.order))


def bundle_files(store: Store) -> dict[str, tuple[str, str]]:
    """Every content-addressed file that the manifest leads to: its path, then folder and hash."""
    found: list[tuple[str, str]] = []
    if store.manifest.tuning:
        from .shipped_table import ShippedTable

        found += [("tuning", page) for page in ShippedTable(store).pages()]

    def note(branch: Branch) -> bool:
        found.append(("index", branch.page))
        return True

    for kernel in store.manifest.kernels:
        family = Family(store, kernel)
        for target, digest in family.digests.items():
            found.append(("index", digest))
            found += [("notices", notice) for notice in family.indexes[target].provenance.notices]
            for variant in family.walk(target, note):
                found += variant.entry.files
    return {file_name(*place): place for place in found}
