"""Catches a fixed stride that TMA cannot address. The compiler rounds it down without a word."""

import struct
from collections.abc import Mapping, Sequence

from runtime._formats.dtypes import DTYPES
from runtime._formats.interpreter import Launch
from runtime._formats.plan import AnyMap
from runtime._formats.signature import Signature, compact_strides

from .._errors import VariantError

_INLINE = struct.Struct("<Q4x4I4x5I")  # address; strides / 16; extents - 1
_UNIT = 16
_NEAR = 1 << 32  # Sampled tensors lie much further apart, so such an address is a view of this one.


def _outer_modes(
    address: int, launches: Sequence[Launch], encoded: Sequence[AnyMap]
) -> set[tuple[int, int]]:
    """(extent, stride in bytes) for the outer axes of each descriptor near `address`."""
    near = (each for each in encoded if abs(each.address - address) < _NEAR)
    modes = {mode for each in near for mode in zip(each.dims[1:], each.strides, strict=True)}
    for param in (param for launch in launches for param in launch.params):
        for offset in range(0, len(param) - 127, 64):
            start, *fields = _INLINE.unpack_from(param, offset)
            if abs(start - address) < _NEAR:
                modes |= {
                    (n + 1, step * _UNIT) for n, step in zip(fields[5:], fields[:4], strict=True)
                }
    return modes


def check_fixed_strides(
    signature: Signature,
    variables: Mapping[str, int],
    launches: Sequence[Launch],
    encoded: Sequence[AnyMap],
) -> None:
    for rule in signature.tensors:
        shape = tuple(variables[term] if isinstance(term, str) else term for term in rule.shape)
        modes = _outer_modes(variables[f"{rule.name}.address"], launches, encoded)
        for axis, stride in enumerate(rule.strides or compact_strides(shape)):
            if isinstance(stride, int) and stride > 1 and shape[axis] > 1:
                size = stride * DTYPES[rule.dtype].bits // 8
                if size % _UNIT and (shape[axis], size - size % _UNIT) in modes:
                    raise VariantError(
                        f"{rule.name} goes to TMA with a stride of {size} bytes on axis {axis}, "
                        "and TMA needs a multiple of 16. Give it a free stride (`_`), so that "
                        "callers pad its rows."
                    )
