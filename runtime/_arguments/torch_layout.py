"""Finds what lets the native launcher read a torch tensor in a fraction of DLPack's time.

torch's stable C functions read most of a tensor, but neither they nor DLPack reach its lazy
negation, its autograd state or its version. So those places are found by experiment, with no offset
assumed. Where that fails, the launcher uses DLPack and calls torch_tensors.py.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from . import torch_tensors

# In the order of `Getters` in native/arrays.c.
GETTERS = (
    *("dtype", "dim", "data_ptr", "sizes", "strides"),
    *("storage_offset", "storage_size", "device_index"),
)
_SAMPLES = 4


class Layout(NamedTuple):
    """Offsets count bytes. With no `tensor_offset`, only the two Python functions are used."""

    vet: Callable[[Any], None] | None = None
    mark_written: Callable[[Any], None] | None = None
    tensor_offset: int = 0  # of the TensorImpl's address, in the Python object
    keys_offset: int = 0  # of the dispatch keys, in the TensorImpl
    negation_key: int = 0
    autograd_offset: int = 0  # of an address that is null unless autograd knows the tensor
    counter_offset: int = 0  # of the version counter's address, null in an inference tensor
    version_offset: int = 0  # of the version, in that counter
    grad_mode_is_enabled: int = 0
    forward_ad: object = None  # the module, whose `_current_level` is -1 while there is no tangent
    getters: tuple[int, ...] = (0,) * len(GETTERS)


NOT_TORCH = Layout()
UNKNOWN = Layout(torch_tensors.vet, torch_tensors.mark_written)

Column = tuple[int, ...]  # the word at one offset, in each of several objects


def _columns(addresses: Sequence[int], size: int, word: str = "Q") -> dict[int, Column]:
    rows = [array.array(word, ctypes.string_at(address, size // 8 * 8)) for address in addresses]
    return {n * rows[0].itemsize: column for n, column in enumerate(zip(*rows, strict=True))}


def _heap_columns(addresses: Sequence[int], word: str = "Q") -> dict[int, Column]:
    """The allocator says how far each object may be read."""
    usable_size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(
        ("malloc_usable_size", ctypes.CDLL(None))
    )
    return _columns(addresses, min(map(usable_size, addresses)), word)


def _only(offsets: Iterable[int]) -> int:
    (offset,) = offsets
    return offset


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
    addresses = tuple(tensor._cdata for tensor in plain)
    counter_offset = _pointer_offset(impls(plain), impls(frozen))
    counters = _heap_columns(impls(plain)[counter_offset], "I")
    versions = tuple(tensor._version for tensor in plain)
    library = ctypes.CDLL(torch._C.__file__)

    def function(name: str) -> int:
        return ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value or 0

    return Layout(
        torch_tensors.vet,
        None,
        _only(offset for offset, words in objects.items() if words == addresses),
        *_negation(impls(restored), impls(negated)),
        _pointer_offset(impls(tracked), impls(plain)),
        counter_offset,
        _only(offset for offset, words in counters.items() if words == versions),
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
