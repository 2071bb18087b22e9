"""Reads other libraries' arrays and streams, importing none of those libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from .._errors import CallError, Error, Refusal
from .._extension import native
from .._formats.dtypes import find_dtype
from .._records import Record
from . import dlpack, torch_layout, torch_tensors
from .tensor import Tensor, strided_in_bytes, unwrap_handle


class Framework(Record):
    """How to read one type of array."""

    name: str
    # Takes the array, a list for what must outlive the launch, and a stream to make wait, if any.
    read: Callable[[Any, list[object], int | None], Tensor]
    current_stream: Callable[[int], int] | None
    is_torch: bool = False
    # Takes a dtype, a shape, strides, a device's ordinal and a stream.
    allocate: Callable[..., Any] | None = None


def framework_of(array: Any) -> Framework:
    return _framework(type(array))  # type: ignore[arg-type]


def read_array(array: Any, exports: list[object], stream: int | None = None) -> Tensor:
    try:
        return framework_of(array).read(array, exports, stream)
    except Refusal:
        raise
    except Error as error:
        raise Refusal(str(error)) from None
    except Exception as error:  # Each producer raises its own kinds.
        raise Refusal(
            f"expected a dense CUDA tensor, got a {type(array).__name__} that cannot be "
            f"exported ({error})"
        ) from None


def current_stream_of(array: Any, ordinal: int) -> int | None:
    ask = framework_of(array).current_stream
    return ask(ordinal) if ask else None


def hides_its_stream(array: Any) -> bool:
    """Whether only its producer can order a stream after its data, as it exports the array."""
    return not framework_of(array).current_stream and hasattr(array, "__dlpack__")


def announced_stream(array: Any) -> int | None:
    """The stream in `__cuda_array_interface__`, for an array that is read through that."""
    if hasattr(array, "__dlpack__"):
        return None
    stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return stream


@functools.lru_cache(maxsize=256)
def _framework(kind: type) -> Framework:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    table = dlpack.exchange_table(kind)
    if torch and issubclass(kind, torch.Tensor):
        return _torch_framework(torch, kind, table)
    if cupy and issubclass(kind, cupy.ndarray):
        return _cupy_framework(cupy, kind)
    name = kind.__module__.partition(".")[0]
    if table is None or not table.current_stream:
        return Framework(name, _read_any, None)
    stream = functools.partial(dlpack.current_stream, table)
    if not table.borrow:
        return Framework(name, _read_any, stream)
    if native:
        native.register_array_type(kind, ctypes.addressof(table))
    return Framework(name, lambda array, *_: dlpack.borrow(table, array), stream)


def _cupy_framework(cupy: Any, kind: type) -> Framework:
    from . import cupy_arrays as arrays

    if native:
        native.register_cupy_type(kind, cupy.cuda.get_current_stream, arrays.dtype_numbers)
    return Framework("cupy", arrays.read, arrays.current_stream, allocate=arrays.allocate)


def _torch_framework(torch: Any, kind: Any, table: dlpack.ExchangeTable | None) -> Framework:
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    usable = table if table and table.borrow and table.current_stream else None

    def read(tensor: Any, exports: list[object], _: int | None) -> Tensor:
        if wraps or tensor.is_meta:
            shown = "meta tensor" if tensor.is_meta else kind.__name__
            raise Refusal(
                f"expected a tensor with its own device memory, got a {shown}. "
                "Under torch.compile, call the kernel through runtime.torch"
            )
        torch_tensors.check_memory(tensor)
        return dlpack.borrow(usable, tensor) if usable else dlpack.export(tensor.detach(), exports)

    def ask_torch(ordinal: int) -> int:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)

    if usable and native and not wraps:
        torch_layout.register(torch, kind, ctypes.addressof(usable))
    stream = functools.partial(dlpack.current_stream, usable) if usable else ask_torch
    return Framework("torch", read, stream, is_torch=True, allocate=torch_tensors.allocate)


def _read_any(array: Any, exports: list[object], stream: int | None) -> Tensor:
    if hasattr(array, "__dlpack__"):
        return dlpack.export(array, exports, stream)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return _read_array_interface(interface)
    raise Refusal(
        f"expected a tensor, got {type(array).__name__}. Pass a torch tensor, a CuPy array, a "
        "runtime.Tensor, or an object with __dlpack__ or __cuda_array_interface__"
    )


def _read_array_interface(interface: dict[str, Any]) -> Tensor:
    typestr = interface["typestr"]
    order, kind, size = typestr[0], typestr[1], int(typestr[2:])
    dtype = find_dtype("bool" if kind == "b" else f"{kind}{size * 8}")
    if dtype is None or order == ">" or interface.get("mask") is not None:
        raise Refusal(f"expected an unmasked array of a supported dtype, got type {typestr!r}")
    stream = interface.get("stream")
    if stream is not None and (type(stream) is not int or not 0 <= stream < 1 << 64):
        raise Refusal(f"expected its interface's stream to be None or a handle, got {stream!r}")
    address, read_only = interface["data"]
    layout = interface["shape"], interface.get("strides")
    return strided_in_bytes(address or 0, dtype, *layout, None, bool(read_only))


def stream_handle(stream: Any) -> int:
    """The CUstream behind a torch, CuPy or cuda-python stream, or an integer."""
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif getattr(getattr(stream, "device", None), "type", None) == "cuda":  # a torch.Stream
        handle = getattr(stream, "native_handle", None)
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif "Stream" in type(stream).__name__ and hasattr(stream, "ptr"):
        handle = stream.ptr
    else:
        handle = unwrap_handle(stream) if "stream" in type(stream).__name__.lower() else stream
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise CallError(
            f"stream: expected a torch, CuPy or cuda-python stream or its handle, got {stream!r}."
        )
    return handle
