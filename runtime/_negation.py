"""Finds torch's lazy-negation flag in memory.

DLPack ignores the flag, so every launch must check it, and `Tensor.is_neg()` costs as much as
reading the whole tensor. No offset is assumed: the flag is found by comparing tensors with their
negated views. Where that fails, the launcher calls `is_neg()`.
"""

import ctypes
import functools
from typing import Any, NamedTuple

_WORDS_TO_SEARCH = 24  # within a TensorImpl, which has 26


class Flag(NamedTuple):
    impl_offset: int  # of the TensorImpl pointer in the Python object
    word_offset: int  # of the flag's word in the TensorImpl
    mask: int


NEVER_SET = Flag(0, 0, 0)
ASK_THE_TENSOR = Flag(-1, 0, 0)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


@functools.cache
def find_flag(torch: Any) -> Flag:
    try:
        bases = [torch.empty((n, 2), dtype=torch.float32, device="cpu") for n in range(1, 5)]
        plain = [base.view(base.shape) for base in bases]
        negated = [base._neg_view() for base in bases]
        plain += [view._neg_view() for view in negated]
        impls = {id(view): view._cdata for view in plain + negated}
    except Exception:  # These are torch's private names, and any mode may be active.
        return ASK_THE_TENSOR
    if any(type(view) is not torch.Tensor for view in plain + negated):
        return ASK_THE_TENSOR
    for impl_offset in range(0, torch._C.TensorBase.__basicsize__ - 7, 8):
        if all(_word(address + impl_offset) == impl for address, impl in impls.items()):
            break
    else:
        return ASK_THE_TENSOR
    for offset in range(0, 8 * _WORDS_TO_SEARCH, 8):
        clear, flagged = ({_word(v._cdata + offset) for v in views} for views in (plain, negated))
        if len(clear) == len(flagged) == 1:
            before, after = clear.pop(), flagged.pop()
            if after > before and (after ^ before).bit_count() == 1:
                return Flag(impl_offset, offset, after ^ before)
    return ASK_THE_TENSOR
