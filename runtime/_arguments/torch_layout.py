"""Finds what lets the native launcher read a torch tensor in a fraction of DLPack's time.

Neither torch's stable C functions nor DLPack reach a tensor's lazy negation, its autograd state or
its version, and calling those functions for the rest takes a quarter of the launcher's time. So the
places are found by experiment, with no offset assumed. Where that fails, the launcher uses DLPack
and calls torch_tensors.py.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._extension import native
from .._formats.dtypes import BY_NUMBER
from .._records import Record
from . import torch_tensors

GETTERS = ("data_ptr", "device_index")  # as `Getters` in native/launcher.h
_SAMPLES = 4
_SCALAR_TYPES = {"uint8": 0, "int16": 2, "float32": 6, "bfloat16": 15}  # fixed by torch's ABI


class Layout(Record):
    """Offsets count bytes. With no `tensor_offset`, only the two Python functions are used."""

    vet: Callable[[Any], None] = torch_tensors.vet
    mark_written: Callable[[Any], None] = torch_tensors.mark_written
    tensor_offset: int = 0  # of the TensorImpl's address, in the Python object
    keys_offset: int = 0  # of the dispatch keys, in the TensorImpl
    negation_key: int = 0
    autograd_offset: int = 0  # of an address that is null unless autograd knows the tensor
    counter_offset: int = 0  # of the version counter's address, null in an inference tensor
    version_offset: int = 0  # of the version, in that counter
    dtype_offset: int = 0  # These five are in the TensorImpl.
    rank_offset: int = 0
    shape_offset: int = 0  # It and the strides lie there only for a tensor of few axes.
    strides_offset: int = 0
    start_offset: int = 0  # of the first element's index in its storage
    storage_offset: int = 0  # of the StorageImpl's address
    storage_bytes_offset: int = 0  # of the size, in that
    grad_mode_is_enabled: int = 0
    forward_ad: object = None  # the module, whose `_current_level` is -1 while there is no tangent
    getters: tuple[int, ...] = (0,) * len(GETTERS)


UNKNOWN = Layout()

Column = tuple[int, ...]  # the word at one offset, in each of several objects


def _columns(addresses: Sequence[int], size: int, word: Any = "Q") -> dict[int, Column]:
    rows = [
        memoryview(ctypes.string_at(address, size // 8 * 8)).cast(word) for address in addresses
    ]
    return {n * rows[0].itemsize: column for n, column in enumerate(zip(*rows, strict=True))}


def _heap_columns(addresses: Sequence[int], word: str = "Q") -> dict[int, Column]:
    """The allocator says how far each object may be read."""
    sizes = (ctypes.pythonapi.malloc_usable_size(ctypes.c_void_p(start)) for start in addresses)
    return _columns(addresses, min(sizes), word)


def _place_of(values: Iterable[int], columns: dict[int, Column]) -> int:
    """The only one that holds these."""
    wanted = tuple(values)
    (offset,) = (offset for offset, words in columns.items() if words == wanted)
    return offset


def _view_offsets(torch: Any) -> tuple[int, int, int, int, int, int, int]:
    """From `dtype_offset` on. No two of the samples' numbers are alike."""
    views = [
        torch.empty(500 + n, dtype=getattr(torch, name), device="cpu").as_strided(
            (5 + n, *[2] * n), (20 + n, *[9] * n), 40 + n
        )
        for n, name in enumerate(_SCALAR_TYPES)
    ]
    storages = [view.untyped_storage() for view in views]
    addresses, stored = ([each._cdata for each in group] for group in (views, storages))
    words = _heap_columns(addresses)
    rank, shape, strides, start = (_place_of(range(n, n + _SAMPLES), words) for n in (1, 5, 20, 40))
    return (
        _place_of(_SCALAR_TYPES.values(), _heap_columns(addresses, "H")),
        rank,
        shape,
        strides,
        start,
        _place_of(stored, words),
        _place_of((storage.nbytes() for storage in storages), _heap_columns(stored)),
    )


def _pointer_offset(having: dict[int, Column], lacking: dict[int, Column]) -> int:
    """The first place where each of some tensors has an address of its own, and others none."""
    return next(
        offset
        for offset, words in having.items()
        if len(set(words) - {0}) == _SAMPLES and set(lacking[offset]) == {0}
    )


def _negation(plain: dict[int, Column], negated: dict[int, Column]) -> tuple[int, int]:
    for offset, words in plain.items():
        if len(set(words)) == len(set(negated[offset])) == 1:
            before, after = words[0], negated[offset][0]
            if after > before and (after ^ before).bit_count() == 1:
                return offset, after ^ before
    raise LookupError


def _experiment(torch: Any) -> Layout:
    def tensors(**options: bool) -> list[Any]:
        made = [torch.empty(n + 1, 2, device="cpu", **options) for n in range(_SAMPLES)]
        if any(type(tensor) is not torch.Tensor for tensor in made):
            raise TypeError
        return made

    def impls(group: list[Any]) -> dict[int, Column]:
        return _heap_columns([tensor._cdata for tensor in group])

    with torch.inference_mode():
        frozen = tensors()
    with torch.inference_mode(False):
        plain, tracked = tensors(), tensors(requires_grad=True)
        negated = [tensor._neg_view() for tensor in tensors()]
        restored = [tensor._neg_view() for tensor in negated]
        for position, tensor in enumerate(plain):
            for _ in range(position + 3):
                torch_tensors.mark_written(tensor)
    objects = _columns(list(map(id, plain)), torch._C.TensorBase.__basicsize__)
    counter_offset = _pointer_offset(impls(plain), impls(frozen))
    counters = _heap_columns(impls(plain)[counter_offset], "I")
    library = ctypes.CDLL(torch._C.__file__)

    def function(name: str) -> int:
        return ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value or 0

    return Layout(
        torch_tensors.vet,
        torch_tensors.mark_written,
        _place_of((tensor._cdata for tensor in plain), objects),
        *_negation(impls(restored), impls(negated)),
        _pointer_offset(impls(tracked), impls(plain)),
        counter_offset,
        _place_of((tensor._version for tensor in plain), counters),
        *_view_offsets(torch),
        function("grad_mode_is_enabled"),
        torch.autograd.forward_ad,
        tuple(function(f"get_{name}") for name in GETTERS),
    )


@functools.cache
def find_layout(torch: Any) -> Layout:
    try:
        return _experiment(torch)
    except Exception:  # Some of its names are private to torch, and any mode may be active.
        return UNKNOWN


def dtypes_by_number(torch: Any) -> tuple[Any, ...]:
    return None, *(getattr(torch, dtype.array_name, None) for dtype in BY_NUMBER.values())


def register(torch: Any, kind: type, table: int) -> None:
    """Tells the native launcher how to read tensors of this type, and how to make new ones."""
    is_plain = kind in (torch.Tensor, torch.nn.Parameter)
    empty, dtypes = torch_tensors.empty_on_current_stream(), dtypes_by_number(torch)
    native.register_torch_type(kind, table, is_plain, empty, dtypes, *find_layout(torch))
