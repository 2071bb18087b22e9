"""The `diff` command."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime._console import add_json, counted, print_json
from runtime._errors import UsageError
from runtime._formats.store import open_store

from .._pack.breaks.finding import Finding, find_breaks
from .._pack.difference import Changes, compare, spelt_libraries


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="a bundle's folder")
    parser.add_argument("new", type=Path, help="another")
    parser.add_argument(
        "--fail-on-break",
        action="store_true",
        help="exit with 1 unless the new bundle takes every call that the old one took",
    )
    parser.add_argument(
        "--allow-unproven",
        action="store_true",
        help="with --fail-on-break, fail only where a refused call was found",
    )
    add_json(parser)


def _short(value: object) -> str:
    text = "none" if value in (None, "") else str(value)
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", text)


def _changed(what: str, changes: Changes) -> Iterator[str]:
    yield f"~ {what}"
    for key, (old, new) in changes.items():
        yield f"    {key}: {_short(old)} -> {_short(new)}"


def _subject(finding: Finding) -> str:
    first, *others = finding["variants"] or [finding["kernel"] or "the bundles"]
    return f"{first} and {counted(len(others), 'other variant')}" if others else str(first)


def _break(found: Finding) -> Iterator[str]:
    facts = ", ".join(f"{key}={v}" for key, v in found["device"].items() if key != "target")
    yield f"! break: {_subject(found)}"
    yield f"    on: {', '.join(found['gpus'])}" + (f" with {facts}" if facts else "")
    yield f"    call: {json.dumps(found['call'])}"
    if found["by_position"]:
        yield "    with: its arguments passed by position"
    if found["shared"]:
        yield "    with: {tensor} starting {offset} bytes into {inside}".format(**found["shared"])
    yield f"    now: {textwrap.indent(found['reason'], '    ').lstrip()}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    kernels, variants = report["kernels"], report["variants"]
    for name, sides in report["libraries"].items():
        yield "~ library {}: {} -> {}".format(name, *map(spelt_libraries, sides))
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
    for found in report["breaks"]:
        yield from _break(found)
    for found in report["unproven"]:
        yield f"? unproven: {_subject(found)}\n    {found['reason']}"
    yield f"breaks: {len(report['breaks'])} found, {len(report['unproven'])} unproven"
    counts = ", ".join(f"{len(variants[key])} {key}" for key in ("added", "removed", "changed"))
    old, new = report["bytes"]
    yield f"variants: {counts}, {variants['unchanged']} unchanged"
    yield f"bytes: {old} -> {new} ({new - old:+})"
    yield "digest: {} -> {}".format(*report["digest"])


def run(args: argparse.Namespace) -> int:
    if args.allow_unproven and not args.fail_on_break:
        raise UsageError("--allow-unproven: it only relaxes --fail-on-break. Pass that too.")
    old, new = open_store(args.old), open_store(args.new)
    report = compare(old, new) | find_breaks(old, new)
    if args.json:
        print_json(report)
    elif report["identical"]:
        print(f"The bundles are identical: {report['digest'][0]}")
    else:
        print("\n".join(_lines(report)))
    failed = report["breaks"] or (report["unproven"] and not args.allow_unproven)
    return 1 if args.fail_on_break and failed else 0
