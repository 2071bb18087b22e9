"""The fragments of an MMA to and from swizzled shared memory, by `ldmatrix` and `stmatrix`.

`role` is "a", "b" or "c", the accumulator. Types that are not 16 bits wide get plain copies.
"""

from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import warp

from . import copies, swizzle

__all__ = ["load", "store"]

_TILERS = {"a": cute.make_tiled_copy_A, "b": cute.make_tiled_copy_B, "c": cute.make_tiled_copy_C}


def _tiled_copy(op: Any, mma: cute.TiledMma, role: str, shared: cute.Tensor) -> cute.TiledCopy:
    if role not in _TILERS:
        raise ValueError(f"role must be 'a', 'b' or 'c', not {role!r}")
    dtype = shared.element_type
    transposed = cute.size(cute.max_common_layout(shared.layout, cute.make_layout(8))) == 8
    if dtype.width != 16:
        return _TILERS[role](
            cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=dtype.width),
            mma,
        )
    # A thread holds two elements of each 8 x 8 matrix.
    held = cute.size(getattr(mma, f"tv_layout_{role.upper()}_tiled"), [1])
    matrices = next(count for count in (4, 2, 1) if held % (2 * count) == 0)
    return _TILERS[role](cute.make_copy_atom(op(transposed, matrices), dtype), mma)


def load(
    mma: cute.TiledMma, role: str, thread: Int32, shared: cute.Tensor, fragment: cute.Tensor
) -> None:
    """Fills a fragment of the tile's dtype. The tile may be row-major or column-major."""
    copy = _tiled_copy(warp.LdMatrix8x8x16bOp, mma, role, shared)
    source = swizzle.partition_source(copy.get_slice(thread), shared)
    cute.copy(copy, source, copy.retile(fragment))


def store(
    mma: cute.TiledMma, role: str, thread: Int32, fragment: cute.Tensor, shared: cute.Tensor
) -> None:
    """Rounds to the tile's dtype. For 16 bits it needs sm_90."""
    copy = _tiled_copy(warp.StMatrix8x8x16bOp, mma, role, shared)
    target = swizzle.partition_target(copy.get_slice(thread), shared)
    copies.convert(copy, copy.retile(fragment), target)
