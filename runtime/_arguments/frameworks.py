"""Reads other libraries' arrays and streams, importing none of those libraries."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import CallError, Error, NeedsCopy, Refusal
from .._extension import native
from .._formats.dtypes import find_dtype
from .._formats.signature import compact_strides
from . import dlpack, torch_layout
from .tensor import Tensor, borrowed_tensor, unwrap_handle


class Framework(NamedTuple):
    """How to read one type of array."""

    name: str
    read: Callable[[Any, list[object]], Tensor]  # (array, what to keep alive for the call)
    current_stream: Callable[[int], int] | None


def read_array(array: Any, exports: list[object]) -> tuple[Tensor, Framework]:
    framework = _framework(type(array))  # type: ignore[arg-type]
    try:
        return framework.read(array, exports), framework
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
    ask = _framework(type(array)).current_stream  # type: ignore[arg-type]
    return ask(ordinal) if ask else None


@functools.lru_cache(maxsize=256)
def _framework(kind: type) -> Framework:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    table = dlpack.exchange_table(kind)
    if torch and issubclass(kind, torch.Tensor):
        return _torch_framework(torch, kind, table)
    if cupy and issubclass(kind, cupy.ndarray):
        return Framework("cupy", _read_any, lambda d: int(cupy.cuda.get_current_stream(d).ptr))
    name = kind.__module__.partition(".")[0]
    if table is None:
        return Framework(name, _read_any, None)
    stream = functools.partial(dlpack.current_stream, table) if table.current_stream else None
    if not table.borrow:
        return Framework(name, _read_any, stream)
    if native and stream:
        native.register_array_type(kind, ctypes.addressof(table), *torch_layout.NOT_TORCH)
    return Framework(name, lambda array, _: dlpack.borrow(table, array), stream)


def _torch_framework(torch: Any, kind: Any, table: dlpack.ExchangeTable | None) -> Framework:
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    usable = table if table and table.borrow and table.current_stream else None

    def read(tensor: Any, exports: list[object]) -> Tensor:
        if wraps or tensor.is_meta:
            shown = "meta tensor" if tensor.is_meta else kind.__name__
            raise Refusal(
                f"expected a tensor with its own device memory, got a {shown}. "
                "Under torch.compile, call the kernel through runtime.torch"
            )
        if tensor.is_neg():
            raise NeedsCopy("expected plain values, got a lazily negated view", "its resolve_neg()")
        found = dlpack.borrow(usable, tensor) if usable else dlpack.export(tensor.detach(), exports)
        if (
            0 not in found.shape
            and found.address == tensor.storage_offset() * tensor.element_size()
        ):
            raise Refusal("expected device memory, got a tensor whose storage has been freed")
        return found

    if usable is None:
        return Framework("torch", read, lambda d: int(torch.cuda.current_stream(d).cuda_stream))
    if native and not wraps:
        layout = torch_layout.find_layout(torch)
        native.register_array_type(kind, ctypes.addressof(usable), *layout)
    return Framework("torch", read, functools.partial(dlpack.current_stream, usable))


def _read_any(array: Any, exports: list[object]) -> Tensor:
    if hasattr(array, "__dlpack__"):
        return dlpack.export(array, exports)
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
    shape, steps = tuple(interface["shape"]), interface.get("strides")
    if steps and any(step % size for step in steps):
        raise Refusal(f"expected strides of whole {size}-byte elements, got {steps} bytes")
    strides = [step // size for step in steps] if steps else compact_strides(shape)
    address, read_only = interface["data"]
    checked = Tensor(address or 0, dtype, shape, strides)
    return borrowed_tensor(
        checked.address, dtype, checked.shape, checked.strides, None, bool(read_only)
    )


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
