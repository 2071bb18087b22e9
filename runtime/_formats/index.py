"""The index of one kernel for one target: its interface, and a tree of pages of variants.

Each page and variant has a box: ranges that a call must lie in to have any chance. A look-up
reads only the pages whose box holds the call, so its cost hardly grows with the variant count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._records import Record
from . import schema
from .device import FACTS
from .dtypes import DType
from .schema import INT64_MAX, INT64_MIN, Malformed, require
from .signature import MAX_LEAVES, MAX_RANK

PAGE_SIZE = 16
MAX_DEPTH = 8
RESERVED_NAMES = ("stream", "device", "options")
TENSOR_KINDS = ("input", "output", "inout")
KIND, VALUE = -2, -1  # a feature is one of these, or the number of an axis
UNKNOWN = "unknown"  # a version or a licence that a library does not state
ABSENT, NUMBER = 1, 2  # values of KIND; a tensor's comes from `tensor_kind`

_PARTS = {"kind": KIND, "value": VALUE} | {f"shape[{axis}]": axis for axis in range(MAX_RANK)}

Box = dict[str, tuple[int, int]]  # feature: (low, high). A feature that is 0 lies in every range.


class Argument(Record):
    name: str
    kind: str
    optional: bool
    items: int | None  # for a list, its greatest length

    @property
    def leaves(self) -> list[str]:
        if self.items is None:
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(self.items)]


class Axis(Record):
    name: str
    role: str  # "inferred" from the arguments, "selected" by the caller, or "tune"
    values: tuple[Any, ...] | None  # None where they are too many to list
    default: tuple[Any, ...]  # empty, or the one value that a call gets without `select`


class Sharing(Record):
    """The exceptions to the rule that a written tensor shares no byte with another."""

    in_place: dict[str, tuple[str, ...]]  # the tensors that each may be the very same view as
    unchecked: tuple[str, ...]  # those with `overlaps: any`


class Interface(Record):
    arguments: tuple[Argument, ...]
    axes: tuple[Axis, ...]
    spec: str  # the spec's file name
    lines: dict[str, int]  # where its keys are, for errors
    decided_by: dict[str, str]  # such as "x.shape[1]": "hidden"
    sharing: Sharing | None = None  # Format 1 does not say, and allows any very same view.
    # Tensors that share leading axes, each with how many axes follow those.
    leading: tuple[dict[str, int], ...] = ()

    @property
    def leaves(self) -> list[str]:
        return [leaf for argument in self.arguments for leaf in argument.leaves]

    def rival_key(self, params: Mapping[str, Any]) -> str:
        """Equal for rivals: variants that differ only in `tune` axes, so compute the same."""
        return repr([params[axis.name] for axis in self.axes if axis.role != "tune"])

    def agrees_with(self, other: Interface) -> bool:
        """Whether variants built under each can serve as one kernel."""
        roles = [[(a.name, a.role, a.default) for a in side.axes] for side in (self, other)]
        declared = [(side.sharing, side.leading) for side in (self, other)]
        alike = None in (self.sharing, other.sharing) or declared[0] == declared[1]
        return self.arguments == other.arguments and roles[0] == roles[1] and alike


class Entry(Record):
    """One variant."""

    params: dict[str, Any]
    order: int  # its place in the spec
    fixed: int  # how many of its extents are fixed
    box: Box
    assumes: dict[str, int]
    plan: str
    cubin: str
    hash: str | None = None  # since format 2
    guards: str | None = None  # of a captured variant: a file beside the plans, for replay

    @property
    def files(self) -> list[tuple[str, str]]:
        """Each as its folder and its hash."""
        guards = [("plans", self.guards)] if self.guards else []
        return [("plans", self.plan), ("cubins", self.cubin), *guards]


class Branch(Record):
    page: str
    box: Box
    axes: dict[str, tuple[Any, ...]]  # the values below it, for axes that have few


class Page(Record):
    branches: tuple[Branch, ...]
    entries: tuple[Entry, ...]


class Tool(Record):
    version: str
    sha256: str


class Library(Record):
    name: str
    version: str
    licence: str
    spdx: bool  # whether `licence` is declared to be an SPDX expression
    notice: str | None  # the hash of the file that has all its licence notices
    role: str  # "library", or "compiler" for the DSL

    def __str__(self) -> str:
        return f"{self.name} {self.version} (licence: {self.licence})"


class Provenance(Record):
    compiler: Tool
    cuda: int  # the compiler's flavour, which is also the oldest CUDA major that loads the cubins
    builder: Tool
    sources: dict[str, str]
    libraries: tuple[Library, ...] | None = None  # Format 1 does not record them.
    observed: dict[str, str] | None = None  # hashes of what else its traces learnt of the project

    @property
    def answers(self) -> dict[str, str]:
        """Two builds from one state of a project agree on each name that they share."""
        return self.sources | (self.observed or {})

    @property
    def notices(self) -> list[str]:
        return [library.notice for library in self.libraries or () if library.notice]


class Index(Record):
    interface: Interface
    provenance: Provenance
    common: Box  # what every variant's box would repeat
    root: Page


def tensor_kind(dtype: DType, rank: int) -> int:
    return dtype.number * 16 + rank


def parse_feature(feature: str) -> tuple[str, int]:
    """Splits `x.shape[1]` into ("x", 1), `x.kind` into ("x", KIND), `k.value` into ("k", VALUE)."""
    leaf, _, part = feature.rpartition(".")
    if not leaf or part not in _PARTS:
        raise Malformed("a feature such as x.shape[0]", feature)
    return leaf, _PARTS[part]


def _range(data: Any) -> tuple[int, int]:
    if type(data) is list and len(data) == 2:
        low, high = data
        if type(low) is type(high) is int and INT64_MIN <= low <= high <= INT64_MAX:
            return low, high
    raise Malformed("a range", data)


def _variant_hash(data: Any) -> str:
    require(schema.is_hexadecimal(data, 32), "32 hexadecimal digits", data)
    return str(data)


def _checked_interface(**fields: Any) -> Interface:
    interface = Interface(**fields)
    names = [argument.name for argument in interface.arguments]
    valid = all(name.isidentifier() and name not in RESERVED_NAMES for name in names)
    require(valid and len(set(names)) == len(names), "distinct argument names", names)
    require(len(interface.leaves) <= MAX_LEAVES, f"at most {MAX_LEAVES} arguments", names)
    folded = [name for group in interface.leading for name in group]
    tensors = {argument.name for argument in interface.arguments if argument.kind in TENSOR_KINDS}
    require(len(tensors & set(folded)) == len(folded), "distinct tensors", folded)
    return interface


_box = schema.mapping_of(_range)
_names = schema.list_of(schema.text, MAX_LEAVES)
_values = schema.list_of(schema.literal, 64)
_tool = schema.record(Tool, version=schema.text, sha256=schema.sha256)
_library = schema.record(
    Library,
    name=schema.text,
    version=schema.text,
    licence=schema.text,
    spdx=schema.boolean,
    notice=schema.optional(schema.sha256),
    role=schema.one_of(("library", "compiler")),
)
_argument = schema.record(
    Argument,
    name=schema.text,
    kind=schema.one_of((*TENSOR_KINDS, "scalar", "pointer")),
    optional=schema.boolean,
    items=schema.optional(schema.integer(0, MAX_LEAVES)),
)
_axis = schema.record(
    Axis,
    name=schema.text,
    role=schema.one_of(("inferred", "selected", "tune")),
    values=schema.optional(_values),
    default=schema.list_of(schema.literal, 1),
)
read_interface = schema.record(
    _checked_interface,
    arguments=schema.list_of(_argument, MAX_LEAVES),
    axes=schema.list_of(_axis, 256),
    spec=schema.text,
    lines=schema.mapping_of(schema.integer()),
    decided_by=schema.mapping_of(schema.text),
    sharing=schema.Added(
        schema.record(Sharing, in_place=schema.mapping_of(_names), unchecked=_names)
    ),
    leading=schema.Added(
        schema.list_of(schema.mapping_of(schema.integer(0, MAX_RANK - 1)), MAX_LEAVES)
    ),
)
read_entry = schema.record(
    Entry,
    params=schema.mapping_of(schema.literal),
    order=schema.integer(),
    fixed=schema.integer(),
    box=_box,
    assumes=schema.mapping_of(schema.integer(), schema.one_of(FACTS)),
    plan=schema.sha256,
    cubin=schema.sha256,
    hash=schema.Added(_variant_hash),
    guards=schema.Added(schema.sha256),
)
_branch = schema.record(Branch, page=schema.sha256, box=_box, axes=schema.mapping_of(_values))
read_page = schema.record(
    Page,
    branches=schema.list_of(_branch, PAGE_SIZE),
    entries=schema.list_of(read_entry, PAGE_SIZE),
)
read_index = schema.record(
    Index,
    interface=read_interface,
    provenance=schema.record(
        Provenance,
        compiler=_tool,
        cuda=schema.integer(12, 99),
        builder=_tool,
        sources=schema.mapping_of(schema.sha256),
        libraries=schema.Added(schema.list_of(_library, 4096)),
        observed=schema.Added(schema.mapping_of(schema.sha256)),
    ),
    common=_box,
    root=read_page,
)
