"""Moves simple bounds from `when` into the signature, where the index can sort variants by them."""

from collections.abc import Iterator
from typing import Any

from runtime._formats.dtypes import DTYPES
from runtime._formats.index import ABSENT, NUMBER, Box, tensor_kind
from runtime._formats.schema import INT64_MAX, INT64_MIN
from runtime._formats.signature import Signature

from .values import Late

_ABOVE_ALL = 1 << 64  # A u64 may pass INT64_MAX.


def _bounds(condition: Any) -> Iterator[tuple[str, int, int]]:
    if not isinstance(condition, Late):
        return
    if condition.operation == "if" and condition.operands[2] is False:  # `a and b`
        for part in condition.operands[:2]:
            yield from _bounds(part)
    elif condition.operation in ("<", "<=", "=="):
        strict, equal = condition.operation == "<", condition.operation == "=="
        match condition.operands:
            case Late("variable", kind, (name,)), int(limit) if kind is int:
                yield name, limit if equal else INT64_MIN, limit - strict
            case int(limit), Late("variable", kind, (name,)) if kind is int:
                yield name, limit + strict, limit if equal else _ABOVE_ALL


def narrow(signature: Signature, condition: Any) -> Signature:
    dims, scalars = list(signature.dims), list(signature.scalars)
    for name, low, high in _bounds(condition):
        for index, dim in enumerate(dims):
            least, most = max(dim.min, low), min(dim.max, high)
            if dim.name == name and least <= most // dim.multiple_of * dim.multiple_of:
                dims[index] = dim._replace(min=least, max=most)
        for index, rule in enumerate(scalars):
            if f"{rule.name}.value" == name:
                bottom, top = DTYPES[rule.dtype].integer_range
                floor = max(low, bottom if rule.min is None else rule.min)
                ceiling = min(high, top if rule.max is None else rule.max)
                if floor <= ceiling:
                    scalars[index] = rule._replace(min=floor, max=ceiling)
    return signature._replace(dims=tuple(dims), scalars=tuple(scalars))


def box_of(signature: Signature, leaves: list[str]) -> Box:
    """Ranges that every call this signature takes must lie in, wherever a feature is not 0."""
    box: Box = {f"{leaf}.kind": (ABSENT, ABSENT) for leaf in leaves}
    dims = {dim.name: dim for dim in signature.dims}
    for tensor in signature.tensors:
        kind = tensor_kind(DTYPES[tensor.dtype], len(tensor.shape))
        box[f"{tensor.name}.kind"] = (kind, kind)
        for axis, term in enumerate(tensor.shape):
            bounds = (term, term) if isinstance(term, int) else (dims[term].min, dims[term].max)
            box[f"{tensor.name}.shape[{axis}]"] = bounds
    for pointer in signature.pointers:
        box[f"{pointer.name}.kind"] = (NUMBER, INT64_MAX)
    for scalar in signature.scalars:
        box[f"{scalar.name}.kind"] = (NUMBER if scalar.default is None else ABSENT, NUMBER)
        if not DTYPES[scalar.dtype].is_float:
            low = INT64_MIN if scalar.min is None else min(int(scalar.min), INT64_MAX)
            high = INT64_MAX if scalar.max is None else min(int(scalar.max), INT64_MAX)
            box[f"{scalar.name}.value"] = (low, high)
    return box
