"""Reads and makes CuPy's arrays. native/cupy.c reads the same attributes."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from .._errors import Refusal
from .._formats.dtypes import DType, find_dtype
from .tensor import Tensor, strided_in_bytes

dtype_numbers: dict[object, int] = {}  # of those that have been read, for the native launcher


def current_stream(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)


def read(array: Any, *_: object) -> Tensor:
    if (dtype := find_dtype(array.dtype)) is None or dtype.bits != 8 * array.itemsize:
        raise Refusal(f"expected a supported dtype, got {array.dtype}")
    dtype_numbers[array.dtype] = dtype.number
    memory = array.data
    device = memory.device_id if memory.device_id >= 0 else None
    return strided_in_bytes(memory.ptr, dtype, array.shape, array.strides, device, False)


def allocate(
    dtype: DType, shape: Sequence[int], strides: Sequence[int], ordinal: int, stream: int
) -> Any:
    cupy = sys.modules["cupy"]
    try:
        element = cupy.dtype(dtype.array_name)
    except TypeError:
        element = None
    if element is None or 8 * element.itemsize != dtype.bits:
        raise Refusal(f"CuPy has no {dtype.name}")
    steps = [stride * element.itemsize for stride in strides]
    size = 0 if 0 in shape else max([element.itemsize, *map(int.__mul__, shape, steps)])
    with cupy.cuda.Device(ordinal), contextlib.ExitStack() as stack:
        if stream != current_stream(ordinal):
            stack.enter_context(cupy.cuda.ExternalStream(stream))
        return cupy.ndarray(tuple(shape), element, cupy.cuda.alloc(size), tuple(steps))
