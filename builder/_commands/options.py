"""Options that several commands share."""

import argparse
from pathlib import Path

from runtime._console import add_only
from runtime._formats.targets import Target, known_target


def target(text: str) -> Target:
    try:
        return known_target(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_subset(parser: argparse.ArgumentParser) -> None:
    add_only(parser)
    parser.add_argument(
        "--target",
        action="extend",
        default=[],
        type=lambda text: [target(word) for word in text.split(",")],
        metavar="TARGET",
        help="only these targets; may be repeated",
    )


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full", action="store_true", help="also the variants that `default_build` leaves out"
    )


def add_specs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", type=Path, help="spec files, or folders of them")
    add_full(parser)
    add_subset(parser)


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("artifacts"), help="the bundle's folder (artifacts)"
    )
