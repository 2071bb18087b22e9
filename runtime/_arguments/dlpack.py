"""Reads tensors and current streams through DLPack, with ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from .._errors import NeedsCopy, Refusal
from .._formats.dtypes import BY_DLPACK
from .._formats.signature import MAX_RANK, compact_strides
from .tensor import Tensor, borrowed_tensor

LEGACY_STREAM = 1  # The array protocols allow no 0 for it.
CUDA, _CUDA_PINNED, _CUDA_MANAGED = 2, 3, 13
_READ_ONLY, _COPIED, _PADDED = 1, 2, 4
_NO_SYNCHRONISATION, _PER_THREAD_STREAM = -1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("unused", c_void_p * 3),
        ("borrow", PYFUNCTYPE(c_int, ctypes.py_object, POINTER(_DLTensor))),
        ("current_stream", PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


_capsule_is = PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open_capsule(capsule: object, name: bytes) -> int | None:
    return int(_capsule_pointer(capsule, name)) if _capsule_is(capsule, name) else None


def exchange_table(kind: type) -> ExchangeTable | None:
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    address = _open_capsule(capsule, b"dlpack_exchange_api")
    while address:
        table = ExchangeTable.from_address(address)
        if table.version[0] == 1:
            return table
        address = table.older
    return None


def current_stream(table: ExchangeTable, device: int) -> int:
    stream = c_void_p()
    table.current_stream(CUDA, device, ctypes.byref(stream))
    return stream.value or 0


def borrow(table: ExchangeTable, array: object) -> Tensor:
    described = _DLTensor()
    table.borrow(array, ctypes.byref(described))
    return _read(described, 0)


def _capsule(array: Any, stream: int) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # A producer from before DLPack 1.0.
        return array.__dlpack__(stream=stream)


def _unordered_capsule(array: Any) -> object:
    try:
        return _capsule(array, _NO_SYNCHRONISATION)
    except Exception:  # JAX takes -1 for a handle. A wait on this other stream holds up no work.
        return _capsule(array, _PER_THREAD_STREAM)


def export(array: Any, exports: list[object], stream: int | None = None) -> Tensor:
    """Reads `array.__dlpack__()`, whose producer makes `stream` wait for the data.

    The capsule goes into `exports`, and frees itself when it is dropped.
    """
    if hasattr(array, "__dlpack_device__"):
        _check_device(array.__dlpack_device__()[0])
    capsule = (
        _unordered_capsule(array) if stream is None else _capsule(array, stream or LEGACY_STREAM)
    )
    exports.append(capsule)
    if address := _open_capsule(capsule, b"dltensor"):
        return _read(_DLTensor.from_address(address), 0)
    if address := _open_capsule(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(address)
        if managed.version[0] == 1:
            return _read(managed.tensor, managed.flags)
    raise Refusal(f"expected a DLPack 0.x or 1.x capsule from __dlpack__, got {capsule!r}")


def _check_device(device_type: int) -> None:
    if device_type not in (CUDA, _CUDA_MANAGED):
        place = "the CPU" if device_type in (1, _CUDA_PINNED) else f"DLPack device {device_type}"
        raise NeedsCopy(
            f"expected a tensor on a CUDA device, got one on {place}", "a copy on the GPU"
        )


def _read(described: _DLTensor, flags: int) -> Tensor:
    _check_device(described.device_type)
    rank, lanes = described.rank, described.lanes
    dtype = BY_DLPACK.get((described.code, described.bits))
    if dtype is None or lanes not in ((1, 2) if dtype.bits == 4 else (1,)) or flags & _PADDED:
        raise Refusal(
            "expected a supported dtype, got DLPack type "
            f"(code {described.code}, {described.bits} bits, {lanes} lanes)"
        )
    if not 0 <= rank <= MAX_RANK:
        raise Refusal(f"expected at most {MAX_RANK} axes, got {rank}")
    shape = tuple(described.shape[:rank]) if rank else ()
    strides = tuple(described.strides[:rank]) if described.strides else compact_strides(shape)
    if lanes == 2:
        shape, strides = unpack_pairs(shape, strides)
    address = described.data and described.data + described.byte_offset
    # Writing to a copy would lose the result without a word.
    read_only = bool(flags & (_READ_ONLY | _COPIED))
    return borrowed_tensor(address, dtype, shape, strides, described.device_id, read_only)


def unpack_pairs(
    shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Counts a packed 4-bit tensor in elements. Its pairs lie along the unit-stride axis."""
    units = [axis for axis, stride in enumerate(strides) if stride == 1]
    # An axis of one byte may be the packed one, or have its stride by chance. torch packs the last.
    if len(units) != 1 and not (shape[-1:] == strides[-1:] == (1,)):
        raise Refusal(
            "expected a packed 4-bit tensor to have one axis with a stride of 1, got shape "
            f"{list(shape)} with strides {list(strides)}. Describe it, in elements, as a "
            "runtime.Tensor"
        )
    packed = units[-1]
    return (
        tuple(extent * 2 if axis == packed else extent for axis, extent in enumerate(shape)),
        tuple(1 if axis == packed else stride * 2 for axis, stride in enumerate(strides)),
    )
