"""Turns the records in a folder into specs, beside those that it already has."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from runtime._console import warn
from runtime._jit.startup import RECORDS

from .._errors import SpecError
from .._files import write_atomically
from .._spec.discovery import load_specs
from .._spec.expansion import expand
from .spec_text import spec_text

REFUSALS = "not-captured.txt"


def write_specs(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the specs that were written, and a line for each compile that has none."""
    paths = sorted((folder / RECORDS).glob("*.json"))
    texts: dict[str, list[tuple[str, str]]] = {}
    refusals = set()
    for path in paths:
        try:
            record = json.loads(path.read_bytes())
            where = f"{record['site']}: {record['label']}"
            if "reason" in record:
                refusals.add(f"{where}: {' '.join(record['reason'].split())}")
            else:
                texts.setdefault(record["name"], []).append((spec_text(record), where))
        except (ValueError, KeyError, TypeError) as error:
            raise SpecError(
                f"{path}: expected the record of a compile, found a damaged one ({error!r}). "
                "Delete it, and capture again."
            ) from None
    names = []
    for name, versions in sorted(texts.items()):
        text, where = min(versions)  # The same one, in whatever order the processes ran.
        write_atomically(path := folder / f"{name}.yaml", text.encode())
        try:
            expand(load_specs([path])[0])
            names.append(name)
        except SpecError as error:
            path.unlink()
            refusals.add(f"{where}: {' '.join(str(error).replace(str(path), 'its spec').split())}")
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
