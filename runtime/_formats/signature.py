"""What one variant requires of a call's arguments."""

from __future__ import annotations

from typing import Any

from .._records import Record
from . import schema
from .device import FACTS
from .dtypes import DTYPES, SCALAR_DTYPES
from .schema import INT64_MAX, INT64_MIN, require

MAX_RANK = 8
MAX_LEAVES = 128  # arguments of one kernel, counting each item of a list
MAX_DIMS = 512
MAX_NARROW_SPAN = (1 << 31) - 1
MAX_SPAN = 1 << 62

Term = int | str  # a fixed value, or the name of a dim


class Dim(Record):
    name: str
    bits: int
    min: int
    max: int
    multiple_of: int


class TensorRule(Record):
    name: str
    dtype: str
    written: bool
    align: int
    large: bool
    shape: tuple[Term, ...]
    strides: tuple[Term, ...] | None  # None: row-major and compact

    @property
    def nullable(self) -> bool:
        return False


class PointerRule(Record):
    name: str
    dtype: str
    align: int
    nullable: bool = False


class ScalarRule(Record):
    name: str
    dtype: str
    default: int | float | None
    min: int | float | None
    max: int | float | None
    multiple_of: int


class Fact(Record):
    name: str
    size: int  # blocks in a cluster, for "active_clusters"; otherwise 0


class ComputedScalar(Record):
    name: str
    dtype: str


class Signature(Record):
    tensors: tuple[TensorRule, ...]
    pointers: tuple[PointerRule, ...]
    scalars: tuple[ScalarRule, ...]
    dims: tuple[Dim, ...]
    facts: tuple[Fact, ...]
    computed: tuple[ComputedScalar, ...]  # the guard fills these in
    when: str

    @property
    def rules(self) -> tuple[TensorRule | PointerRule | ScalarRule, ...]:
        return self.tensors + self.pointers + self.scalars

    @property
    def variables(self) -> list[str]:
        """Names for the first registers of the guard and the plan, in order."""
        return [
            *(f"{rule.name}.address" for rule in self.tensors + self.pointers),
            *(f"{rule.name}.{part}" for rule in self.scalars for part in ("value", "given")),
            *(dim.name for dim in self.dims),
            *(f"device.{fact.name}({fact.size})" for fact in self.facts),
            *(f"{scalar.name}.computed" for scalar in self.computed),
        ]


def compact_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def may_overlap(steps: list[tuple[int, int]]) -> bool:
    """Whether a tensor with these (stride, extent) pairs could reach one element twice."""
    reach = 1
    for stride, extent in sorted(steps):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _term(data: Any) -> Term:
    return schema.text(data) if type(data) is str else _int64(data)


def _align(data: Any) -> int:
    align = schema.integer(1, 1 << 30)(data)
    require(align.bit_count() == 1, "a power of two", data)
    return align


def _checked(**fields: Any) -> Signature:
    signature = Signature(**fields)
    used: set[Term] = set()
    for rule in signature.tensors:
        rank = len(rule.shape)
        require(rule.strides is None or len(rule.strides) == rank, f"{rank} strides", rule.strides)
        used.update(term for term in rule.shape + (rule.strides or ()) if isinstance(term, str))
    declared = [dim.name for dim in signature.dims]
    require(sorted(declared) == sorted(used), "the dims that the tensors use", declared)
    names = [rule.name for rule in signature.rules]
    require(len(set(names)) == len(names), "one rule for each argument", names)
    for scalar in signature.scalars:
        numbers = [n for n in (scalar.default, scalar.min, scalar.max) if n is not None]
        if DTYPES[scalar.dtype].is_float:
            valid = all(type(n) is float for n in numbers)
        else:
            low, high = DTYPES[scalar.dtype].integer_range
            valid = all(type(n) is int and low <= n <= high for n in numbers)
        require(valid, f"{scalar.dtype} values for {scalar.name}", numbers)
    for fact in signature.facts:
        require((fact.name == "active_clusters") == (fact.size > 0), "a fact's right size", fact)
    return signature


_int64 = schema.integer(INT64_MIN, INT64_MAX)
_terms = schema.list_of(_term, MAX_RANK)
_number = schema.optional(schema.number)
_dtype = schema.one_of(DTYPES)
_multiple = schema.integer(1, 1 << 62)
_tensor = schema.record(
    TensorRule,
    name=schema.text,
    dtype=_dtype,
    written=schema.boolean,
    align=_align,
    large=schema.boolean,
    shape=_terms,
    strides=schema.optional(_terms),
)
_scalar = schema.record(
    ScalarRule,
    name=schema.text,
    dtype=schema.one_of(SCALAR_DTYPES),
    default=_number,
    min=_number,
    max=_number,
    multiple_of=_multiple,
)
_pointer = schema.record(
    PointerRule, name=schema.text, dtype=_dtype, align=_align, nullable=schema.Added(schema.boolean)
)
_dim = schema.record(
    Dim,
    name=schema.text,
    bits=schema.integer(32, 64),
    min=_int64,
    max=_int64,
    multiple_of=_multiple,
)
_fact = schema.record(
    Fact, name=schema.one_of((*FACTS, "active_clusters")), size=schema.integer(0, 16)
)
_computed = schema.record(ComputedScalar, name=schema.text, dtype=schema.one_of(SCALAR_DTYPES))
read_signature = schema.record(
    _checked,
    tensors=schema.list_of(_tensor, MAX_LEAVES),
    pointers=schema.list_of(_pointer, MAX_LEAVES),
    scalars=schema.list_of(_scalar, MAX_LEAVES),
    dims=schema.list_of(_dim, MAX_DIMS),
    facts=schema.list_of(_fact, 32),
    computed=schema.list_of(_computed, MAX_LEAVES),
    when=schema.text,
)
