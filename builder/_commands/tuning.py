"""The `tuning` command."""

import argparse
from pathlib import Path
from typing import Any

from runtime._console import add_json, print_json, warn
from runtime._errors import listed
from runtime._formats.store import open_store
from runtime._formats.tuning_table import encode_table, fresh_and_stale, load_table

from .._bundle.contents import Contents, named_entries, read_contents
from .._bundle.publish import publish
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
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default, the bundle itself")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    entries, folder = load_table(args.table).entries, open_store(args.bundle).roots[0]
    report: dict[str, Any] = {}

    def compose() -> Contents:
        parts = list(read_contents(folder).parts)
        fresh, stale = fresh_and_stale(entries, named_entries(parts))
        if not fresh:
            raise BuildError(
                f"{args.table}: none of its {len(entries)} entries names a variant of "
                f"{args.bundle}. Run `cubinet tune` on this build."
            )
        if stale:
            kernels = dict.fromkeys(entry.kernel for entry in stale)
            warn(f"left out {len(stale)} stale entries, of {listed(kernels)}")
        thinned = drop_losers(parts, fresh) if args.drop_losers else Thinned(parts, [], [])
        report.update(
            entries=len(fresh), stale=len(stale), dropped=thinned.dropped, spared=thinned.spared
        )
        return Contents(thinned.parts, encode_table(fresh))

    # What can be refused is refused before a new folder is made.
    ready = compose() if args.out and args.out.resolve() != folder.resolve() else None
    digest = publish(args.out or folder, lambda: ready or compose()).digest
    if args.json:
        print_json({"digest": digest, **report})
        return 0
    for label in report["dropped"]:
        print(f"dropped {label}")
    for label in report["spared"]:
        print(f"kept {label}: it never wins, but no winner is proven to take all its calls")
    print(f"{args.out or args.bundle}: {report['entries']} tuning entries, {digest}")
    return 0
