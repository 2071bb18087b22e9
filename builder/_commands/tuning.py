"""The `tuning` command."""

import argparse
from pathlib import Path
from typing import Any

from runtime._console import add_json, counted, print_json, warn
from runtime._errors import listed
from runtime._formats.rejections import (
    distinct,
    lift,
    rejections_in,
    variants_to_lift,
    with_right_winners,
)
from runtime._formats.shipped_table import ShippedTable
from runtime._formats.store import open_store
from runtime._formats.tuning_table import Table, fresh_and_stale, load_table

from .._bundle.contents import Contents, contents_of, named_entries, variant_names
from .._bundle.publish import publish
from .._bundle.tables import renamed, shipped_rejections, table_of, table_to_replace
from .._bundle.thinning import Thinned, drop_losers
from .._errors import BuildError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path)
    parser.add_argument("table", type=Path, help="what `cubinet tune` wrote")
    parser.add_argument(
        "--drop-losers",
        action="store_true",
        help="drop each variant that never wins, if a winner provably takes all its calls",
    )
    parser.add_argument(
        "--lift",
        action="append",
        default=[],
        metavar="HASH",
        help="ship no rejection of this variant, from the table or the bundle; may be repeated",
    )
    parser.add_argument(
        "--tuned-on",
        type=Path,
        metavar="OLD",
        help="the format-1 bundle that the table was made for, if BUNDLE is a rebuild of it",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default, the bundle itself")
    add_json(parser)


def _tuned(args: argparse.Namespace, table: Table, report: dict[str, Any]) -> Contents:
    store = open_store(args.bundle)
    parts = list(contents_of(store).parts)
    names = variant_names(parts)
    inherited = shipped_rejections(ShippedTable(store))
    if args.out:
        inherited += table_to_replace(args.out)[0]
    lifted = variants_to_lift(args.lift, [*rejections_in(table), *inherited], names)
    table = lift(table, lifted)
    own = rejections_in(table)
    rejections = distinct([*own, *lift(Table((), tuple(inherited)), lifted).rejected], names)
    fresh, stale = fresh_and_stale(table.entries, named_entries(parts))
    if not (fresh or lifted or any((r.kernel, r.variant) in names for r in own)):
        raise BuildError(
            f"{args.table}: none of its {len(table.entries)} entries names a variant of "
            f"{args.bundle}. Run `cubinet tune` on this build; or, for a table from 0.1.0, name "
            "its bundle with --tuned-on."
        )
    if stale:
        kernels = dict.fromkeys(entry.kernel for entry in stale)
        warn(f"left out {len(stale)} stale entries, of {listed(kernels)}")
    fresh, _ = fresh_and_stale(with_right_winners(fresh, rejections, names), named_entries(parts))
    thinned = Thinned(parts, [], [])
    if args.drop_losers:
        thinned = drop_losers(parts, fresh, rejections, names)
    report.update(entries=len(fresh), stale=len(stale), rejected=len(rejections))
    report.update(dropped=thinned.dropped, spared=thinned.spared)
    return Contents(thinned.parts, table_of(fresh, rejections, names))


def run(args: argparse.Namespace) -> int:
    table, folder = load_table(args.table), open_store(args.bundle).roots[0]
    if args.tuned_on:
        table = renamed(table, variant_names(contents_of(open_store(args.tuned_on)).parts))
    report: dict[str, Any] = {}
    # What can be refused is refused before a new folder is made.
    ready = _tuned(args, table, report) if args.out and not args.out.exists() else None
    digest = publish(args.out or folder, lambda: ready or _tuned(args, table, report)).digest
    if args.json:
        print_json({"digest": digest, **report})
        return 0
    for label in report["dropped"]:
        print(f"dropped {label}")
    for label in report["spared"]:
        print(f"kept {label}: it never wins, but no winner is proven to take all its calls")
    rejected = f"{counted(report['rejected'], 'rejection')}, " if report["rejected"] else ""
    print(f"{args.out or args.bundle}: {report['entries']} tuning entries, {rejected}{digest}")
    return 0
