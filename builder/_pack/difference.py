"""What changed between two bundles, as plain data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from runtime._formats.family import Family, StoredVariant
from runtime._formats.hashing import hash_of_files
from runtime._formats.libraries import NOT_RECORDED, libraries_of
from runtime._formats.schema import to_data
from runtime._formats.store import Store

from .files import all_files

Changes = dict[str, list[Any]]  # what: [before, after]


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    return {k: [old.get(k), new.get(k)] for k in {**old, **new} if old.get(k) != new.get(k)}


def _signature(variant: StoredVariant) -> dict[str, Any]:
    signature = variant.plan.signature
    facts = {"when": signature.when}
    for prefix, records in (("", signature.rules), ("dims.", signature.dims)):
        for record in map(to_data, records):
            name = record.pop("name")
            facts |= {f"{prefix}{name}.{key}": value for key, value in record.items()}
    return facts


def _measures(variant: StoredVariant) -> dict[str, Any]:
    functions = variant.plan.functions
    return {
        "registers": max((f.registers for f in functions), default=0),
        "local_bytes": max((f.local_bytes for f in functions), default=0),
        "shared_bytes": max(
            (f.static_shared_bytes + (f.dynamic_shared_bytes or 0) for f in functions), default=0
        ),
        "cubin_bytes": len(variant.read_cubin()),
    }


def _identity(variant: StoredVariant) -> dict[str, Any]:
    return {
        "variant": str(variant),
        "kernel": variant.family.name,
        "target": str(variant.target),
        "params": variant.entry.params,
    }


def _variant_changes(old: StoredVariant, new: StoredVariant) -> Changes:
    if (hash_of_files(old.entry), old.entry.assumes) == (
        hash_of_files(new.entry),
        new.entry.assumes,
    ):
        return {}
    before, after = (
        {
            **{f"signature.{key}": value for key, value in _signature(v).items()},
            **{f"device.{key}": value for key, value in v.entry.assumes.items()},
            **_measures(v),
            "cubin": v.entry.cubin,
            "plan": v.entry.plan,
        }
        for v in (old, new)
    )
    return _changes(before, after)


def _kernel_facts(family: Family) -> dict[str, Any]:
    arguments = [
        f"{a.kind} {a.name}{'' if a.items is None else f'[{a.items}]'}{'?' if a.optional else ''}"
        for a in family.interface.arguments
    ]
    facts: dict[str, Any] = {"arguments": ", ".join(arguments)}
    if leading := family.interface.leading:
        facts["leading"] = ", ".join(name for group in leading for name in group)
    for axis in family.interface.axes:
        facts[f"axes.{axis.name}"] = axis.role
        facts[f"defaults.{axis.name}"] = next(iter(axis.default), None)
    found: dict[str, set[str]] = {}
    for index in family.indexes.values():
        compiler, builder = index.provenance.compiler, index.provenance.builder
        for key, value in {
            "compiler": f"{compiler.version} cu{index.provenance.cuda} {compiler.sha256[:12]}",
            "builder": f"{builder.version} {builder.sha256[:12]}",
            **{f"sources.{name}": digest for name, digest in index.provenance.sources.items()},
        }.items():
            found.setdefault(key, set()).add(value)
    return facts | {key: ", ".join(sorted(values)) for key, values in found.items()}


def _library_changes(old: Iterable[Family], new: Iterable[Family]) -> Changes:
    """By name. Each side lists the library's records, or is None if it may be used unrecorded."""
    sides = [libraries_of(old), libraries_of(new)]
    changes = {}
    for name in sorted({library.name for libraries, _ in sides for library in libraries}):
        before, after = (
            [to_data(each) for each in libraries if each.name == name] or (None if gaps else [])
            for libraries, gaps in sides
        )
        if before != after:
            changes[name] = [before, after]
    return changes


def spelt_libraries(records: list[dict[str, Any]] | None) -> str:
    if records is None:
        return NOT_RECORDED
    spelt = (
        f"{x['version']} (licence: {x['licence']}; notices: {(x['notice'] or 'none')[:12]})"
        for x in records
    )
    return ", ".join(spelt) or "none"


def _kernel_changes(old: Family, new: Family) -> Changes:
    libraries = _library_changes([old], [new]).items()
    changes = _changes(_kernel_facts(old), _kernel_facts(new))
    return changes | {f"libraries.{name}": [*map(spelt_libraries, s)] for name, s in libraries}


def _variants(families: Mapping[str, Family]) -> dict[tuple[str, str, str], StoredVariant]:
    return {
        (name, str(variant.target), json.dumps(variant.entry.params, sort_keys=True)): variant
        for name, family in families.items()
        for variant in family.variants()
    }


def compare(first: Store, second: Store) -> dict[str, Any]:
    stores = (first, second)
    sizes = [sum(len(source()) for source in all_files(store).values()) for store in stores]
    before, after = ({name: Family(s, name) for name in s.manifest.kernels} for s in stores)
    old, new = _variants(before), _variants(after)
    common = [key for key in new if key in old]
    changed = [
        {**_identity(new[key]), "changes": changes}
        for key in common
        if (changes := _variant_changes(old[key], new[key]))
    ]
    return {
        "identical": first.digest == second.digest,
        "digest": [first.digest, second.digest],
        "bytes": sizes,
        "tuning": [first.manifest.tuning, second.manifest.tuning],
        "libraries": _library_changes(before.values(), after.values()),
        "kernels": {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": {
                name: changes
                for name in after
                if name in before and (changes := _kernel_changes(before[name], after[name]))
            },
        },
        "variants": {
            "added": [_identity(v) | _measures(v) for key, v in new.items() if key not in old],
            "removed": [_identity(v) | _measures(v) for key, v in old.items() if key not in new],
            "changed": changed,
            "unchanged": len(common) - len(changed),
        },
    }
