"""The `merge` command."""

import argparse
from pathlib import Path

from runtime._console import add_json, print_json

from .._bundle.publish import publish
from .._bundle.shards import merge_shards
from .._bundle.update import updated
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", type=Path, help="every shard's folder, in any order")
    options.add_out(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    parts, scope = merge_shards(args.shards)
    digest = publish(args.out, lambda: updated(args.out, parts, scope)).digest
    variants = sum(len(part.entries) for part in parts)
    if args.json:
        print_json({"digest": digest, "shards": len(args.shards), "variants": variants})
    else:
        print(f"merged {variants} variants from {len(args.shards)} shards")
        print(f"{args.out}: {digest}")
    return 0
