"""Collects the dims of one variant's tensors, and gives each its safe defaults."""

import math
from dataclasses import dataclass
from typing import Any

from runtime._formats.dtypes import DType
from runtime._formats.signature import Dim

from .formulas import Formula
from .model import DimSpec
from .scope import VariantScope
from .values import Late, variables_in

STRIDE_BYTES = 16  # TMA drops the low bits of any other stride without a word


@dataclass
class _Use:
    as_extent: bool = False
    stride_multiple: int | None = None
    formula: Any = None  # for an unnamed dim that must equal an expression


class Dims:
    def __init__(self, scope: VariantScope) -> None:
        self._scope = scope
        self._uses: dict[str, _Use] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._uses

    def use_as_extent(self, name: str, formula: Any = None) -> None:
        self._uses.setdefault(name, _Use(formula=formula)).as_extent = True

    def use_as_stride(self, name: str, dtype: DType, align: int, formula: Any = None) -> None:
        use = self._uses.setdefault(name, _Use(formula=formula))
        # A derived stride has no name to relax it by, so it is no stricter than its address.
        size = STRIDE_BYTES if formula is None else min(align, STRIDE_BYTES)
        elements = math.lcm(size * 8, dtype.bits) // dtype.bits
        use.stride_multiple = math.lcm(use.stride_multiple or 1, elements)

    def finish(self) -> dict[str, Dim]:
        declared = self._scope.spec.dims
        named = {n: self._named(n, declared[n], u) for n, u in self._uses.items() if n in declared}
        for use in self._uses.values():
            if use.formula is not None and use.stride_multiple:
                # Nor is it stricter than a stride that it is derived from.
                strides = [n for n in variables_in(use.formula) if self._is_stride(n)]
                multiples = [named[n].multiple_of for n in strides if n in named]
                use.stride_multiple = math.gcd(use.stride_multiple, *multiples)
        return {n: named.get(n) or _unnamed(n, use, named) for n, use in self._uses.items()}

    def _is_stride(self, name: str) -> bool:
        return name in self._uses and self._uses[name].stride_multiple is not None

    def _named(self, name: str, spec: DimSpec, use: _Use) -> Dim:
        keys, scope = spec.keys, self._scope
        bits = 32 if use.as_extent else 64
        if "bits" in keys:
            bits = keys["bits"].integer_that(scope, "32 or 64", lambda v: v in (32, 64))
        top = (1 << bits - 1) - 1

        def setting(key: str, low: int, default: int) -> int:
            formula: Formula | None = keys.get(key)
            return (
                formula.integer(scope, low, min(top, 1 << 62) if low == 1 else top)
                if formula
                else default
            )

        floor = 0 if use.as_extent else -top
        dim = Dim(
            name,
            bits,
            min=setting("min", floor, int(use.as_extent)),
            max=setting("max", floor, top),
            multiple_of=setting("multiple_of", 1, use.stride_multiple or 1),
        )
        if dim.max // dim.multiple_of * dim.multiple_of < dim.min:
            raise spec.location.error(
                f"no multiple of {dim.multiple_of} lies from {dim.min} to {dim.max}.{scope.context}"
            )
        return dim


def _unnamed(name: str, use: _Use, named: dict[str, Dim]) -> Dim:
    sources = [named[source] for source in variables_in(use.formula) if source in named]
    bits = max((dim.bits for dim in sources), default=32) if use.as_extent else 64
    may_be_zero = not use.as_extent or any(dim.min == 0 for dim in sources)
    multiple = math.lcm(use.stride_multiple or 1, _known_multiple(use.formula, named))
    multiple = multiple if multiple < 1 << 30 else use.stride_multiple or 1
    return Dim(name, bits, int(not may_be_zero), (1 << bits - 1) - 1, multiple)


def _known_multiple(value: Any, named: dict[str, Dim]) -> int:
    """What an expression is always a multiple of, which lets the compiler vectorise."""
    if not isinstance(value, Late):
        return abs(value or 1) if type(value) is int else 1
    if value.operation == "variable":
        return named[value.operands[0]].multiple_of if value.operands[0] in named else 1
    parts = [_known_multiple(operand, named) for operand in value.operands]
    if value.operation == "*":
        return math.prod(parts)
    return math.gcd(*parts) if value.operation in ("+", "-", "min", "max") else 1
