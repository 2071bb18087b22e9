"""The `diff` command."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime._console import add_json, print_json
from runtime._formats.store import open_store

from .._pack.difference import Changes, compare


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="a bundle's folder")
    parser.add_argument("new", type=Path, help="another")
    add_json(parser)


def _short(value: object) -> str:
    text = "none" if value in (None, "") else str(value)
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", text)


def _changed(what: str, changes: Changes) -> Iterator[str]:
    yield f"~ {what}"
    for key, (old, new) in changes.items():
        yield f"    {key}: {_short(old)} -> {_short(new)}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    kernels, variants = report["kernels"], report["variants"]
    for sign, key in (("-", "removed"), ("+", "added")):
        yield from (f"{sign} kernel {name}" for name in kernels[key])
    for name, changes in kernels["changed"].items():
        yield from _changed(f"kernel {name}", changes)
    for sign, key in (("-", "removed"), ("+", "added")):
        for v in variants[key]:
            yield f"{sign} {v['variant']}: {v['registers']} registers, {v['cubin_bytes']} bytes"
    for variant in variants["changed"]:
        yield from _changed(variant["variant"], variant["changes"])
    if len(set(report["tuning"])) > 1:
        yield "~ tuning table: {} -> {}".format(*map(_short, report["tuning"]))
    counts = ", ".join(f"{len(variants[key])} {key}" for key in ("added", "removed", "changed"))
    old, new = report["bytes"]
    yield f"variants: {counts}, {variants['unchanged']} unchanged"
    yield f"bytes: {old} -> {new} ({new - old:+})"
    yield "digest: {} -> {}".format(*report["digest"])


def run(args: argparse.Namespace) -> int:
    report = compare(open_store(args.old), open_store(args.new))
    if args.json:
        print_json(report)
    elif report["identical"]:
        print(f"The bundles are identical: {report['digest'][0]}")
    else:
        print("\n".join(_lines(report)))
    return 0
