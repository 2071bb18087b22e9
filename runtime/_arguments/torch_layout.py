"""Finds what lets the native launcher read a torch tensor in a fraction of DLPack's time.

DLPack ignores torch's lazy-negation flag, and `is_neg()` costs as much again as the export. So two
places are found by experiment, with no offset assumed: the C++ tensor inside the Python object,
and its dispatch keys, which hold that flag. With the first, torch's stable C functions can read
the tensor. Where the experiment fails, the launcher uses DLPack and `is_neg()`.
"""

import ctypes
import functools
from typing import Any, NamedTuple

_WORDS_TO_SEARCH = 24  # within a TensorImpl, which has 26
# In the order of `Getters` in native/arrays.c.
GETTERS = ("dtype", "dim", "data_ptr", "sizes", "strides", "storage_offset", "device_index")


class Layout(NamedTuple):
    tensor_offset: int  # in the Python object; negative if it is not known
    keys_offset: int  # in the TensorImpl
    negation_key: int
    getters: tuple[int, ...] = (0,) * len(GETTERS)


NOT_TORCH = Layout(0, 0, 0)
UNKNOWN = Layout(-1, 0, 0)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


@functools.cache
def find_layout(torch: Any) -> Layout:
    try:
        bases = [torch.empty((n, 2), dtype=torch.float32, device="cpu") for n in range(1, 5)]
        plain = [base.view(base.shape) for base in bases]
        negated = [base._neg_view() for base in bases]
        plain += [view._neg_view() for view in negated]
        impls = {id(view): view._cdata for view in plain + negated}
        object_bytes = torch._C.TensorBase.__basicsize__
        library = ctypes.CDLL(torch._C.__file__)
        getters = [getattr(library, f"aoti_torch_get_{name}") for name in GETTERS]
    except Exception:  # Some of these are torch's private names, and any mode may be active.
        return UNKNOWN
    if any(type(view) is not torch.Tensor for view in plain + negated):
        return UNKNOWN
    for tensor_offset in range(0, object_bytes - 7, 8):
        if all(_word(address + tensor_offset) == impl for address, impl in impls.items()):
            break
    else:
        return UNKNOWN
    addresses = tuple(ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters)
    for offset in range(0, 8 * _WORDS_TO_SEARCH, 8):
        clear, flagged = ({_word(v._cdata + offset) for v in views} for views in (plain, negated))
        if len(clear) == len(flagged) == 1:
            before, after = clear.pop(), flagged.pop()
            if after > before and (after ^ before).bit_count() == 1:
                return Layout(tensor_offset, offset, after ^ before, addresses)
    return UNKNOWN
