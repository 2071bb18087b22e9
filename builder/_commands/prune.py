"""The `prune` command."""

import argparse
from pathlib import Path

from runtime._console import add_json, positive, print_json

from .._bundle.prune import prune


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--keep",
        type=lambda text: 0 if text == "0" else positive(text),
        default=1,
        metavar="N",
        help="how many earlier bundles to spare (1), beside any that a process has open",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    pruned = prune(args.bundle, args.keep, args.dry_run)
    if args.json:
        print_json(pruned._asdict())
    else:
        verb = "would delete" if args.dry_run else "deleted"
        print(
            f"{args.bundle}: {verb} {pruned.files} files ({pruned.bytes} bytes), and kept "
            f"{pruned.kept_manifests} earlier bundle(s)"
        )
    return 0
