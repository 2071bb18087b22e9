"""Holds a call's arguments to a signature. native/checks.c is its twin, without the words."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .._arguments.tensor import Tensor, Value
from .._errors import Refusal, copy_advice
from .._formats.dtypes import DTYPES
from .._formats.operations import bits_to_float, float_to_bits, unsigned
from .._formats.signature import (
    MAX_NARROW_SPAN,
    MAX_SPAN,
    Dim,
    PointerRule,
    ScalarRule,
    Signature,
    TensorRule,
    compact_strides,
    may_overlap,
)

Bindings = dict[str, tuple[int, str]]  # a dim's value, and where the call gave it


def check_arguments(signature: Signature, values: Mapping[str, Value]) -> list[int] | None:
    """The signature's variables up to its facts, or None for a call with nothing to write."""
    taken = {rule.name for rule in signature.rules}
    for name, value in values.items():
        if value is not None and name not in taken:
            raise Refusal(f"{name}: expected None, got {_shown(value)}", f"{name}.given", True)

    bound: Bindings = {}
    tensors = check_shapes(signature.tensors, values, bound)
    scalars = [word for rule in signature.scalars for word in scalar_words(rule, values[rule.name])]
    written = [tensor for rule, tensor in tensors if rule.written]
    empty = bool(written) and all(0 in tensor.shape for tensor in written)
    pointers = [_pointer(rule, values[rule.name], empty) for rule in signature.pointers]
    dims = {dim.name: dim for dim in signature.dims}
    if empty:
        for name, (extent, where) in bound.items():
            if extent:
                _check_range(dims[name], extent, where, signature)
        return None

    addresses = [_check_memory(rule, tensor, bound, dims) for rule, tensor in tensors]
    for rule, tensor in tensors:
        _bind_ignored_strides(rule, tensor, bound, dims)
    for dim in signature.dims:
        _check_range(dim, *bound[dim.name], signature)
    return addresses + pointers + scalars + [unsigned(bound[name][0], 64) for name in dims]


def check_shapes(
    rules: Sequence[TensorRule], values: Mapping[str, Value], bound: Bindings
) -> list[tuple[TensorRule, Tensor]]:
    return [(rule, _check_shape(rule, values[rule.name], bound)) for rule in rules]


def _shown(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return "nothing" if value is None else repr(value)


def _mismatch(where: str, expected: object, actual: object, remedy: str = "") -> Refusal:
    text = f"{where}: expected {expected}, got {actual}"
    return Refusal(f"{text}. {remedy}" if remedy else text, where, actual)


def _missing(name: str, expected: str) -> Refusal:
    return Refusal(f"{name}: expected {expected}, got nothing", f"{name}.given", False)


def _bind(term: int | str, actual: int, where: str, bound: Bindings, remedy: str = "") -> None:
    if isinstance(term, int):
        if actual != term:
            raise _mismatch(where, term, actual, remedy)
        return
    value, source = bound.setdefault(term, (actual, where))
    if value != actual:
        raise Refusal(f"{where}: expected {term} = {value} (from {source}), got {actual}")


def _check_shape(rule: TensorRule, tensor: Value, bound: Bindings) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise _missing(rule.name, f"a {rule.dtype} tensor")
    if tensor.dtype != rule.dtype:
        raise _mismatch(f"{rule.name}.dtype", rule.dtype, tensor.dtype)
    if len(tensor.shape) != len(rule.shape):
        expected = f"rank {len(rule.shape)} (shape [{', '.join(map(str, rule.shape))}])"
        actual = f"rank {len(tensor.shape)} (shape {list(tensor.shape)})"
        raise _mismatch(
            rule.name, expected, actual, "Use a view." if rule.written else "Reshape it."
        )
    for axis, (term, extent) in enumerate(zip(rule.shape, tensor.shape, strict=True)):
        _bind(term, extent, f"{rule.name}.shape[{axis}]", bound)
    return tensor


def _check_address(name: str, address: int, align: int, written: bool) -> int:
    if address == 0:
        raise Refusal(f"{name}: expected device memory, got a null address")
    if address % align:
        expected = f"an address aligned to {align} bytes"
        raise _mismatch(name, expected, hex(address), copy_advice("a fresh copy", written))
    return address


def _check_memory(rule: TensorRule, tensor: Tensor, bound: Bindings, dims: dict[str, Dim]) -> int:
    if 0 in tensor.shape:
        return tensor.address & -rule.align
    _check_address(rule.name, tensor.address, rule.align, rule.written)
    if rule.written and tensor._read_only:
        raise Refusal(f"{rule.name}: expected writable memory, got a read-only array")

    terms = compact_strides(tensor.shape) if rule.strides is None else rule.strides
    span = narrow_span = 1
    steps, advice = [], copy_advice("a contiguous copy", rule.written)
    for axis, (term, extent) in enumerate(zip(terms, tensor.shape, strict=True)):
        if extent == 1:
            continue
        stride = tensor.strides[axis]
        _bind(term, stride, f"{rule.name}.strides[{axis}]", bound, advice)
        steps.append((abs(stride), extent))
        span += abs(stride) * (extent - 1)
        # The compiler multiplies by any other stride in 32 bits.
        if not (rule.large and isinstance(term, str) and dims[term].bits == 64):
            narrow_span += abs(stride) * (extent - 1)
    if span > (most := min(MAX_SPAN, ((1 << 66) - 1) // DTYPES[rule.dtype].bits)):
        expected = f"a span of at most {most} elements, so that its offsets in bytes fit 63 bits"
        raise _mismatch(rule.name, expected, span, "Check its strides, which count elements.")
    if narrow_span > MAX_NARROW_SPAN:
        where = " along its 32-bit strides" if rule.large else ""
        remedy = "Split the call" + ("." if rule.large else ", or build with `large: true`.")
        raise _mismatch(
            rule.name, f"a span of at most {MAX_NARROW_SPAN} elements{where}", span, remedy
        )
    if rule.written and may_overlap(steps):
        raise Refusal(
            f"{rule.name}: expected an output that does not overlap itself, "
            f"got shape {list(tensor.shape)} with strides {list(tensor.strides)}"
        )
    return tensor.address


def _bind_ignored_strides(
    rule: TensorRule, tensor: Tensor, bound: Bindings, dims: dict[str, Dim]
) -> None:
    """The kernel still gets a stride for a size-1 axis, so it is given one that is valid."""
    for axis, term in enumerate(rule.strides or ()):
        if isinstance(term, str) and term not in bound:
            dim = dims[term]
            for least in (math.prod(tensor.shape[axis + 1 :]), 1):
                stride = -(-max(least, dim.min, 1) // dim.multiple_of) * dim.multiple_of
                if stride <= dim.max:
                    break
            bound[term] = (stride, f"{rule.name}.strides[{axis}]")


def _range_problem(value: float, low: float | None, high: float | None, multiple: int) -> str:
    if low is not None and not value >= low:
        return f"at least {low}"
    if high is not None and not value <= high:
        return f"at most {high}"
    return f"a multiple of {multiple}" if multiple > 1 and value % multiple else ""


def _check_range(dim: Dim, value: int, where: str, signature: Signature) -> None:
    if expected := _range_problem(value, dim.min, dim.max, dim.multiple_of):
        if dim.name == where:
            raise _mismatch(where, expected, value)
        text = f"{where}: expected {dim.name} to be {expected}, got {value}"
        if value == 0:
            text += ". A zero dim needs `min: 0`, unless every output is empty"
        elif signature.when:
            text += f" (this variant has `when: {signature.when}`)"
        raise Refusal(text, f"dims.{dim.name}", value)


def _pointer(rule: PointerRule, value: Value, empty: bool) -> int:
    if value is None:
        raise _missing(rule.name, f"a pointer to {rule.dtype}")
    if isinstance(value, Tensor):
        if value.dtype != rule.dtype:
            raise _mismatch(f"{rule.name}.dtype", rule.dtype, value.dtype)
        value = value.address
    if not isinstance(value, int) or not 0 <= value < 1 << 64:
        raise Refusal(f"{rule.name}: expected a tensor or a 64-bit address, got {value!r}")
    if empty or (rule.nullable and not value):
        return value
    return _check_address(rule.name, value, rule.align, written=True)


def scalar_words(rule: ScalarRule, given: Value) -> tuple[int, int]:
    """Its bits, and whether the call gave it."""
    value = rule.default if given is None else given
    if value is None or isinstance(value, Tensor):
        raise _missing(rule.name, f"a {rule.dtype} number")
    dtype = DTYPES[rule.dtype]
    if dtype.is_float:
        bits = _float_bits(rule, value)
        value = float(value)
        expected = _range_problem(value, rule.min, rule.max, 1)
    elif isinstance(value, int):
        bits = unsigned(value, dtype.bits)
        expected = _range_problem(value, *dtype.integer_range, 1)
        expected = expected and f"{expected} ({rule.dtype})"
        expected = expected or _range_problem(value, rule.min, rule.max, rule.multiple_of)
    else:
        raise Refusal(f"{rule.name}: expected an integer ({rule.dtype}), got {value!r}")
    if expected and given is not None:
        raise _mismatch(rule.name, expected, value)
    return bits, int(given is not None)


def _float_bits(rule: ScalarRule, value: int | float) -> int:
    try:
        bits = float_to_bits(rule.dtype, float(value))
        if math.isinf(bits_to_float(rule.dtype, bits)) == math.isinf(value):
            return bits
    except OverflowError:
        pass
    raise Refusal(f"{rule.name}: expected a number in the range of {rule.dtype}, got {value!r}")
