"""What several commands share."""

import argparse
import contextlib
import fnmatch
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from .._bundle import Bundle
from .._errors import CallError, Error, did_you_mean, listed
from .._kernel import Kernel
from .._packages import open_package
from .._schema import to_data
from .._store import MANIFEST, Store, open_store

BUNDLE_HELP = "a bundle's folder, or an installed bundle's name"


class UsageError(Error):
    """The command line is wrong."""


def say(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(report: Any) -> None:
    print(json.dumps(to_data(report), indent=1))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def find_store(name: str) -> Store:
    """A folder comes before an installed bundle of the same name, if it holds a manifest."""
    if os.sep in name or name in ("", ".", "..", MANIFEST) or os.path.lexists(f"{name}/{MANIFEST}"):
        return open_store(name)
    try:
        return open_package(name)
    except Error as error:
        raise type(error)(f"There is no {name}/{MANIFEST} here. {error}") from None


def open_bundle(name: str) -> Bundle:
    return Bundle(find_store(name), None, None, None, None)


def positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 12 and 0 < int(text) < 1 << 31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got '{text}'")
    return int(text)


def _axis_value(text: str) -> tuple[str, list[Any]]:
    """An axis, and the readings of its value in the order to try them."""
    axis, equals, word = (part.strip() for part in text.partition("="))
    if not (axis and equals and word):
        raise argparse.ArgumentTypeError(f"expected AXIS=VALUE, such as dtype=bf16; got '{text}'")
    for spelling in (word, word.lower(), f"[{word.strip('()')}]"):
        with contextlib.suppress(ValueError, RecursionError):
            return axis, [json.loads(spelling), word]
    return axis, [word]


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="extend",
        default=[],
        type=lambda text: text.split(","),
        metavar="NAME",
        help="only these kernels; may be repeated, and may hold * and ?",
    )


def add_subset(parser: argparse.ArgumentParser) -> None:
    add_only(parser)
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        type=_axis_value,
        metavar="AXIS=VALUE",
        help="only the variants with this value, in the kernels that have the axis",
    )


def axis_names(kernel: Kernel) -> list[str]:
    return [axis.name for axis in kernel._family.interface.axes]


def _select(kernel: Kernel, axis: str, readings: Iterable[Any]) -> Kernel:
    for value in readings:
        try:
            return kernel.select(**{axis: value})
        except CallError as error:
            problem = str(error)
    raise UsageError(problem)


def chosen_kernels(bundle: Bundle, args: argparse.Namespace) -> list[Kernel]:
    for pattern in args.only:
        if not fnmatch.filter(bundle, pattern):
            raise UsageError(
                f"--only {pattern}: no kernel has that name; the bundle has {listed(bundle)}."
                + did_you_mean(pattern, bundle)
            )
    patterns = args.only or ["*"]
    kernels = [bundle[name] for name in bundle if any(fnmatch.fnmatch(name, p) for p in patterns)]
    axes = dict.fromkeys(name for kernel in kernels for name in axis_names(kernel))
    for axis, readings in args.select:
        if axis not in axes:
            raise UsageError(
                f"--select {axis}: expected one of the axes {listed(axes)}."
                + did_you_mean(axis, axes)
            )
        kernels = [_select(k, axis, readings) if axis in axis_names(k) else k for k in kernels]
    return kernels
