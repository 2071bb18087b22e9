"""What the argument checks guarantee about each variable, and whether it is a size."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from runtime._formats.dtypes import DTYPES
from runtime._formats.signature import MAX_NARROW_SPAN, MAX_SPAN, Dim, ScalarRule, Signature

from ..graph import Node


class Variable(NamedTuple):
    name: str  # as the caller knows it
    bits: int  # that its register may have set
    low: int
    high: int
    is_size: bool = False
    dtype: str = "i64"


def describe_variables(
    signature: Signature, nodes: Mapping[str, Node], derived: Collection[str]
) -> dict[Node, Variable]:
    """`derived` names the scalars that the spec computes from sizes alone."""
    dims = {dim.name: dim for dim in signature.dims}
    known = {name: _dim(dim, dims, signature) for name, dim in dims.items()}
    for rule in signature.tensors + signature.pointers:
        known[f"{rule.name}.address"] = Variable(rule.name, 64, 0, (1 << 64) - 1, dtype="ptr")
    for scalar in signature.scalars:
        known[f"{scalar.name}.value"] = _scalar(scalar, scalar.name in dims)
    for name, dtype in signature.computed:
        scalar = ScalarRule(name, dtype, None, None, None, 1)
        known[f"{name}.computed"] = _scalar(scalar, name in derived)
    return {nodes[name]: variable for name, variable in known.items()}


def _dim(dim: Dim, dims: Mapping[str, Dim], signature: Signature) -> Variable:
    """Its tensor's span bounds a stride, unless its axis has one element and it is made up."""
    bounds = []
    for rule in signature.tensors:
        for axis in (axis for axis, term in enumerate(rule.strides or ()) if term == dim.name):
            inner = math.prod(
                x if isinstance(x, int) else dims[x].max for x in rule.shape[axis + 1 :]
            )
            bounds.append(MAX_SPAN if rule.large else MAX_NARROW_SPAN)
            bounds.append(max(inner, dim.min) + dim.multiple_of)
    is_extent = any(dim.name in rule.shape for rule in signature.tensors)
    high = dim.max if is_extent else min(dim.max, max(bounds))
    return Variable(dim.name, 64, dim.min, high // dim.multiple_of * dim.multiple_of, is_size=True)


def _scalar(rule: ScalarRule, is_size: bool) -> Variable:
    dtype = DTYPES[rule.dtype]
    low, high = (0, (1 << dtype.bits) - 1) if dtype.is_float else dtype.integer_range
    if not dtype.is_float:
        low = low if rule.min is None else int(rule.min)
        high = high if rule.max is None else int(rule.max)
    bits = 1 if rule.dtype == "bool" else dtype.bits
    return Variable(rule.name, bits, low, high, is_size, rule.dtype)
