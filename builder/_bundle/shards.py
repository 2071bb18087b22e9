"""What a shard says about itself, and how a full set of shards becomes one bundle."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime import BundleError
from runtime._errors import UsageError, listed
from runtime._formats import schema
from runtime._formats.libraries import in_order
from runtime._formats.store import MANIFEST, SHARD_KEY, Store, blaming, open_store
from runtime._formats.targets import Target

from .._errors import BuildError
from .contents import Part, parts_of
from .update import SCOPES, differing_libraries

_REMEDY = "Build every shard from one checkout, with the same packages and flags."


class Shard(NamedTuple):
    number: int  # the first is 1
    shards: int
    variants: int  # in all the shards together
    specs: str  # a hash of what those variants are
    toolchain: str
    scope: str
    libraries: dict[str, str]  # the installed files that its kernels imported


_read_shard = schema.record(
    Shard,
    number=schema.integer(1),
    shards=schema.integer(1),
    variants=schema.integer(1),
    specs=schema.sha256,
    toolchain=schema.text,
    scope=schema.one_of(SCOPES),
    libraries=schema.mapping_of(schema.sha256),
)


def check_shard_destination(folder: Path) -> None:
    try:
        whole = SHARD_KEY not in open_store(folder).manifest.provenance
    except BundleError:
        return
    if whole:
        raise UsageError(
            f"--out {folder}: it holds a whole bundle, which a shard would replace with a part "
            "of one. Choose another folder."
        )


def _describe(store: Store) -> Shard:
    if SHARD_KEY not in store.manifest.provenance:
        raise BuildError(
            f"{store.roots[0]}: expected a shard, found a whole bundle. `build --shard I/N` "
            "makes shards."
        )
    with blaming(store.roots[0] / MANIFEST):
        return _read_shard(store.manifest.provenance[SHARD_KEY])


def _check_set(folders: Sequence[Path], shards: Sequence[Shard]) -> None:
    first = shards[0]
    seen: dict[int, Path] = {}
    libraries: dict[str, tuple[str, Path]] = {}
    for folder, shard in zip(folders, shards, strict=True):
        for differs, what in (
            (shard.shards != first.shards, f"it is one of {shard.shards}, not of {first.shards}"),
            (shard.toolchain != first.toolchain, f"{shard.toolchain} is not {first.toolchain}"),
            (
                (shard.specs, shard.scope) != (first.specs, first.scope),
                "their specs, --only or --target differ",
            ),
        ):
            if differs:
                raise BuildError(f"{folder} does not belong with {folders[0]}: {what}. {_REMEDY}")
        for name, digest in shard.libraries.items():
            known, other = libraries.setdefault(name, (digest, folder))
            if known != digest:
                raise BuildError(
                    f"{folder} does not belong with {other}: {name} differs. {_REMEDY}"
                )
        if shard.number in seen:
            raise BuildError(
                f"Shard {shard.number}/{shard.shards} is given twice, as {seen[shard.number]} "
                f"and {folder}. Give each shard once."
            )
        seen[shard.number] = folder
    if len(seen) != first.shards:
        numbers = range(1, min(first.shards, len(seen) + 1000) + 1)
        missing = [f"{number}/{first.shards}" for number in numbers if number not in seen]
        raise BuildError(
            f"Expected {first.shards} shards, got {len(seen)}; missing: {listed(missing)}."
        )


def _read(owners: dict[str, Part], folder: str, digest: str) -> bytes:
    return owners[digest].read(folder, digest)


def _joined(pieces: Sequence[Part]) -> Part:
    sources = {name: digest for p in pieces for name, digest in p.provenance.sources.items()}
    observed = {n: h for p in pieces for n, h in (p.provenance.observed or {}).items()}
    entries = sorted((e for piece in pieces for e in piece.entries), key=lambda e: e.order)
    owners = {digest: p for p in pieces for e in p.entries for _, digest in e.files}
    owners |= {notice: piece for piece in pieces for notice in piece.provenance.notices}
    libraries = in_order(each for piece in pieces for each in piece.provenance.libraries or ())
    provenance = pieces[0].provenance._replace(
        sources=dict(sorted(sources.items())),
        libraries=libraries or None,
        observed=dict(sorted(observed.items())) or None,
    )
    read = functools.partial(_read, owners)
    return replace(pieces[0], provenance=provenance, entries=tuple(entries), read=read)


def _check_libraries(found: Sequence[tuple[Path, Part]]) -> None:
    """A library's version or licence can differ while the files that a kernel used do not."""
    distinct = {part.provenance.libraries: (folder, part) for folder, part in found}
    for (other, known), (folder, part) in itertools.combinations(distinct.values(), 2):
        if folder != other and (pairs := differing_libraries(known, part, lambda each: each)):
            theirs, ours = pairs[0]
            what = f"it has {ours}, not {theirs}"
            if str(ours) == str(theirs):
                what = f"the licence notices of {ours.name} differ"
            raise BuildError(f"{folder} does not belong with {other}: {what}. {_REMEDY}")


def merge_shards(folders: Sequence[Path]) -> tuple[list[Part], str]:
    """The parts of the whole build, and its scope."""
    stores = [open_store(folder) for folder in folders]
    shards = [_describe(store) for store in stores]
    _check_set(folders, shards)
    pieces: dict[tuple[str, Target], list[Part]] = {}
    sources: dict[tuple[str, str], tuple[str, Path]] = {}
    by_kernel: dict[str, list[tuple[Path, Part]]] = {}
    for folder, store in zip(folders, stores, strict=True):
        for part in (part for kernel in store.manifest.kernels for part in parts_of(store, kernel)):
            pieces.setdefault((part.kernel, part.target), []).append(part)
            by_kernel.setdefault(part.kernel, []).append((folder, part))
            for name, digest in part.provenance.answers.items():
                known, other = sources.setdefault((part.kernel, name), (digest, folder))
                if known != digest:
                    raise BuildError(
                        f"{folder} does not belong with {other}: {name} of {part.kernel} "
                        f"differs. {_REMEDY}"
                    )
    for shares in by_kernel.values():
        _check_libraries(shares)
    parts = [_joined(members) for members in pieces.values()]
    found = [(part.kernel, part.target, entry.order) for part in parts for entry in part.entries]
    if not len(found) == len(set(found)) == shards[0].variants:
        raise BuildError(
            f"Expected {shards[0].variants} variants in these shards, found {len(found)}, of "
            f"which {len(set(found))} are distinct. {_REMEDY}"
        )
    return parts, shards[0].scope
