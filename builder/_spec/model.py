"""A spec, parsed. Its formulas are evaluated for each variant in turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime._formats.index import TENSOR_KINDS
from runtime._formats.targets import Target

from .captured import Captured
from .formulas import Formula
from .values import Reference
from .yaml_nodes import Location, Node

GROUP_KINDS = ("list", "tuple", "struct")


@dataclass(frozen=True)
class AxisSpec:
    name: str
    values: tuple[Any, ...]
    tunes: bool
    location: Location
    stray_none: str | None = None  # a word such as `none`, if it is the axis's only text


@dataclass(frozen=True)
class DimSpec:
    location: Location
    keys: dict[str, Formula]
    leading: bool = False  # whether it stands for any number of a caller's leading axes


@dataclass(frozen=True)
class ArgSpec:
    name: str
    kind: str
    param: str
    location: Location
    keys: dict[str, Formula]  # the kind's own key holds the dtype, or the constant
    members: tuple["ArgSpec", ...] = ()
    maker: Reference | None = None  # a struct's class
    in_place: tuple[Node, ...] = ()  # the names of tensors that it may be the very same view as
    overlaps_any: bool = False

    @property
    def from_caller(self) -> bool:
        passed = self.kind in (*TENSOR_KINDS, "scalar", "pointer")
        return passed and "value" not in self.keys


def walk_args(
    args: tuple[ArgSpec, ...], conditions: tuple[Formula, ...] = ()
) -> Iterator[tuple[ArgSpec, tuple[Formula, ...]]]:
    """Each argument, members included, with every `if` that it stands under."""
    for arg in args:
        own = (*conditions, arg.keys["if"]) if "if" in arg.keys else conditions
        yield arg, own
        yield from walk_args(arg.members, own)


@dataclass(frozen=True)
class Spec:
    name: str
    location: Location
    folder: Path  # with no link or `..` in it, so that its files have one name
    sha256: str  # of its file
    lines: dict[str, int]
    entry: Reference
    targets: tuple[Target, ...]
    axes: tuple[AxisSpec, ...]
    defaults: dict[str, Any]
    lets: dict[str, Formula]
    where: tuple[Formula, ...]
    default_build: tuple[Formula, ...]
    init: dict[str, Formula] | None
    dims: dict[str, DimSpec]
    args: tuple[ArgSpec, ...]
    when: tuple[Formula, ...]
    options: tuple[Formula, ...]
    env: dict[str, Formula]
    device: dict[str, Formula]
    inputs: tuple[str, ...] | None
    import_roots: tuple[str, ...]
    pdl_without_wait: Formula | None
    warnings: tuple[str, ...]
    captured: Captured | None = None
