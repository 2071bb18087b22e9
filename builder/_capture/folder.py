"""Turns the records in a folder into specs, beside those that it already has."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from runtime._console import warn
from runtime._jit.startup import RECORDS

from .._errors import SpecError
from .._files import write_atomically
from .._spec.discovery import load_specs
from .._spec.expansion import expand
from .spec_text import spec_text

REFUSALS = "not-captured.txt"


class _Version(NamedTuple):
    """One spec for a key. Sorting puts the same one first, in whatever order they were made."""

    env: str
    text: str
    trace: str
    where: str  # its call site


def _version(text: str, where: str) -> _Version:
    spec = yaml.load(text, yaml.CSafeLoader)
    return _Version(json.dumps(spec.get("env")), text, spec["captured"]["trace"], where)


def _named(text: str, name: str) -> str:
    return re.sub(r"(?m)^name: .*$", f"name: {name}", text, count=1)


def _write_versions(folder: Path, name: str, new: list[_Version]) -> Iterator[tuple[str, str]]:
    """A spec for each trace that some environment gives. Yields its name, and any refusal."""
    label, _, key = name.rpartition("_")
    old = list(folder.glob(f"{label}*_{key}.yaml"))
    versions = list(new)
    for path in old:
        with contextlib.suppress(yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
            version = _version(_named(path.read_text(), name), "")
            if all(version.env != each.env for each in new):
                versions.append(version)
    by_trace = {version.trace: version for version in sorted(versions, reverse=True)}
    for number, version in enumerate(sorted(by_trace.values()), 1):
        own = f"{label}_{number}_{key}" if number > 1 else name
        write_atomically(path := folder / f"{own}.yaml", _named(version.text, own).encode())
        old = [other for other in old if other != path]
        try:
            expand(load_specs([path])[0])
            yield own, ""
        except SpecError as error:
            path.unlink()
            yield (
                own,
                f"{new[0].where}: {' '.join(str(error).replace(str(path), 'its spec').split())}",
            )
    for path in old:
        path.unlink()


def write_specs(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the specs that were written, and a line for each compile that has none."""
    paths = sorted((folder / RECORDS).glob("*.json"))
    found: dict[str, list[_Version]] = {}
    refusals = set()
    for path in paths:
        try:
            record = json.loads(path.read_bytes())
            where = f"{record['site']}: {record['label']}"
            if "reason" in record:
                refusals.add(f"{where}: {' '.join(record['reason'].split())}")
            else:
                found.setdefault(record["name"], []).append(_version(spec_text(record), where))
        except (ValueError, KeyError, TypeError) as error:
            raise SpecError(
                f"{path}: expected the record of a compile, found a damaged one ({error!r}). "
                "Delete it, and capture again."
            ) from None
    written = [
        x for name in sorted(found) for x in _write_versions(folder, name, sorted(found[name]))
    ]
    names = [name for name, refusal in written if not refusal]
    refusals.update(refusal for _, refusal in written if refusal)
    if refusals:
        listing = folder / REFUSALS
        known = listing.read_text().splitlines() if listing.exists() else []
        write_atomically(listing, "".join(f"{x}\n" for x in sorted({*known, *refusals})).encode())
    for path in paths:
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # A process that still runs may have written more.
        (folder / RECORDS).rmdir()
    return names, sorted(refusals)


def write_pending_specs(paths: Iterable[Path]) -> None:
    """`cubinet.capture` and `--misses` leave only records, since they need no builder."""
    for records in [found for path in paths for found in path.glob(f"**/{RECORDS}")]:
        for line in write_specs(records.parent)[1]:
            warn(f"not captured: {line}")
