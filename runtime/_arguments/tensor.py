"""Raw device memory as an argument, and the form that every other tensor is read into."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._errors import CallError, Refusal, did_you_mean
from .._formats.dtypes import DTYPES, DType, find_dtype
from .._formats.index import tensor_kind
from .._formats.schema import INT64_MAX, INT64_MIN, UINT64_MAX
from .._formats.signature import MAX_RANK, compact_strides

_NATIVE_VALUE = struct.Struct(f"=qqqQ{2 * MAX_RANK}q")  # `Value` in native/launcher.h


def _integers(what: str, values: Iterable[Any], low: int, high: int) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = None
    if numbers is None or not all(low <= number <= high for number in numbers):
        raise CallError(f"Tensor {what}: expected integers from {low} to {high}, got {values!r}.")
    return numbers


class Tensor:
    """Device memory by address. Strides count elements, and default to row-major.

    With no `device`, the memory is on the device of the call's other arguments, or else on
    the current one. A Tensor does not own its memory, and cannot be changed.
    """

    __slots__ = ("_packed", "_read_only", "address", "device", "dtype", "shape", "strides")
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int | None
    _read_only: bool
    _packed: bytes

    def __init__(
        self,
        address: Any,
        dtype: object,
        shape: Iterable[int],
        strides: Iterable[int] | None = None,
        device: Any = None,
    ) -> None:
        found = find_dtype(dtype)
        if found is None:
            raise CallError(
                f"Tensor dtype: expected one of {', '.join(DTYPES)}; got {dtype!r}."
                + did_you_mean(dtype, DTYPES)
            )
        extents = _integers("shape", shape, 0, INT64_MAX)
        if strides is None:
            strides = compact_strides(extents)
        steps = _integers("strides", strides, INT64_MIN, INT64_MAX)
        if len(extents) > MAX_RANK or len(steps) != len(extents):
            raise CallError(
                f"Tensor: expected at most {MAX_RANK} axes and one stride for each, "
                f"got shape {extents} and strides {steps}."
            )
        (start,) = _integers("address", [unwrap_handle(address)], 0, UINT64_MAX)
        place = device_ordinal(device)
        ordinal = None if place is None else _integers("device", [place], 0, 65535)[0]
        _fill(self, start, found, extents, steps, ordinal, False)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Tensor cannot be changed; make a new one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.address, self.dtype, self.shape, self.strides, self.device)

    def __repr__(self) -> str:
        return (
            f"Tensor({self.address:#x}, {self.dtype!r}, {self.shape}, {self.strides}, "
            f"device={self.device})"
        )


def unwrap_handle(value: Any) -> Any:
    """cuda-python wraps addresses and streams in classes of its own."""
    return int(value) if type(value).__module__.startswith("cuda.bindings.") else value


def device_ordinal(device: Any) -> Any:
    """A torch device as its ordinal, or None for the current one. Other values stay as they are."""
    return device.index if getattr(device, "type", None) == "cuda" else device


def borrowed_tensor(
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: int | None,
    read_only: bool,
) -> Tensor:
    """A Tensor from a framework's own description, whose numbers need no checking."""
    tensor = object.__new__(Tensor)
    _fill(tensor, address, dtype, shape, strides, device, read_only)
    return tensor


def strided_in_bytes(
    address: int,
    dtype: DType,
    shape: Iterable[int],
    steps: Sequence[int] | None,
    device: int | None,
    read_only: bool,
) -> Tensor:
    """A Tensor from a description in NumPy's manner."""
    size = dtype.bits // 8
    if steps and any(step % size for step in steps):
        raise Refusal(f"expected strides of whole {size}-byte elements, got {steps} bytes")
    checked = Tensor(address, dtype, shape, [step // size for step in steps] if steps else None)
    return borrowed_tensor(
        checked.address, dtype, checked.shape, checked.strides, device, read_only
    )


def _fill(
    tensor: Tensor,
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: int | None,
    read_only: bool,
) -> None:
    padding = (0,) * (MAX_RANK - len(shape))
    head = (tensor_kind(dtype, len(shape)), read_only, -1 if device is None else device, address)
    packed = _NATIVE_VALUE.pack(*head, *shape, *padding, *strides, *padding)
    values = (packed, read_only, address, device, dtype.name, shape, strides)
    for name, value in zip(Tensor.__slots__, values, strict=True):
        object.__setattr__(tensor, name, value)


Value = Tensor | int | float | None  # one argument, or one item of a list argument
Values = Mapping[str, Value]  # a whole call, by leaf
