"""What several commands share."""

import argparse
import contextlib
import fnmatch
import json
import os
from collections.abc import Iterable
from typing import Any

from .._arguments.size_ranges import read_values
from .._bundle import Bundle
from .._console import add_only
from .._errors import CallError, Error, UsageError, did_you_mean, listed
from .._formats.store import MANIFEST, Store, open_store
from .._formats.wheels import open_package
from .._kernel import Kernel, dispatcher_of

BUNDLE_HELP = "a bundle's folder, or an installed bundle's name"


def find_store(name: str) -> Store:
    """A folder comes before an installed bundle of the same name, if it holds a manifest."""
    if os.sep in name or name in ("", ".", "..", MANIFEST) or os.path.lexists(f"{name}/{MANIFEST}"):
        return open_store(name)
    try:
        return open_package(name)
    except Error as error:
        raise type(error)(f"There is no {name}/{MANIFEST} here. {error}") from None


def open_bundle(name: str) -> Bundle:
    """No command launches through the native launcher, so none needs it to be built."""
    return Bundle(find_store(name), evaluator="python")


def named_values(text: str) -> tuple[str, list[int]]:
    """What follows `--size`."""
    name, equals, values = text.partition("=")
    expected = f"expected NAME=N,N,..., such as m=1,8,512 or m=1..4096; got {text!r:.80}"
    if not (name.strip() and equals):
        raise argparse.ArgumentTypeError(expected)
    try:
        return name.strip(), read_values(values)
    except CallError as error:
        raise argparse.ArgumentTypeError(f"{expected}: {error}") from None


def _axis_value(text: str) -> tuple[str, list[Any]]:
    """An axis, and the readings of its value in the order to try them."""
    axis, equals, word = (part.strip() for part in text.partition("="))
    if not (axis and equals and word):
        raise argparse.ArgumentTypeError(f"expected AXIS=VALUE, such as dtype=bf16; got '{text}'")
    for spelling in (word, word.lower(), f"[{word.strip('()')}]"):
        with contextlib.suppress(ValueError, RecursionError):
            return axis, [json.loads(spelling), word]
    return axis, [word]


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
    return [axis.name for axis in dispatcher_of(kernel).family.interface.axes]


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
