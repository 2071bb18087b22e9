"""Copies that threads make themselves, in vectors of up to 16 bytes."""

from typing import Any

from cutlass import Boolean, cute
from cutlass.cute.nvgpu import cpasync

from ._tracing import VECTOR_BYTES, Number

__all__ = ["convert", "inside", "tiled_1d", "tiled_2d", "to_registers"]


def _atom(dtype: Any, vector: int | None, asynchronous: bool) -> tuple[cute.CopyAtom, int]:
    vector = vector or VECTOR_BYTES * 8 // dtype.width
    size, sizes = vector * dtype.width // 8, (4, 8, 16) if asynchronous else (1, 2, 4, 8, 16)
    if size not in sizes:
        raise ValueError(f"a vector must have one of {sizes} bytes; {vector} {dtype} have {size}")
    op = cute.nvgpu.CopyUniversalOp()
    if asynchronous:  # Only whole vectors can bypass L1.
        modes = cute.nvgpu.LoadCacheMode
        op = cpasync.CopyG2SOp(modes.GLOBAL if size == VECTOR_BYTES else modes.ALWAYS)
    return cute.make_copy_atom(op, dtype, num_bits_per_copy=8 * size), vector


def tiled_1d(
    dtype: Any, threads: int, vector: int | None = None, asynchronous: bool = False
) -> cute.TiledCopy:
    """Neighbouring threads move neighbouring vectors. `asynchronous` is `cp.async`."""
    atom, vector = _atom(dtype, vector, asynchronous)
    return cute.make_tiled_copy_tv(atom, cute.make_layout(threads), cute.make_layout(vector))


def tiled_2d(
    dtype: Any, threads: int, per_row: int, vector: int | None = None, asynchronous: bool = False
) -> cute.TiledCopy:
    """The same for a row-major tile, with `per_row` threads along each row."""
    if threads % per_row:
        raise ValueError(f"threads must be a multiple of per_row, but got {threads} and {per_row}")
    atom, vector = _atom(dtype, vector, asynchronous)
    layout = cute.make_ordered_layout((threads // per_row, per_row), order=(1, 0))
    return cute.make_tiled_copy_tv(atom, layout, cute.make_layout((1, vector)))


def inside(thread_copy: cute.ThrCopy, tile: tuple[int, ...], left: tuple[Number, ...]) -> Any:
    """The `pred` of `cute.copy` for a tile of which only `left` elements on each axis exist.

    A vector is in or out as a whole. `cp.async` writes zeros for one that is out.
    """
    places = thread_copy.partition_S(cute.make_identity_tensor(tile))
    firsts = places[(0, None), *[None] * len(tile)]
    mask = cute.make_rmem_tensor(firsts.shape, Boolean)
    for index in range(cute.size(mask)):
        mask[index] = cute.elem_less(firsts[index], left)
    return mask


def to_registers(source: cute.Tensor) -> cute.Tensor:
    """A thread's partition of shared or global memory, by the widest loads that it allows."""
    fragment = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, fragment)
    return fragment


def convert(copy: cute.TiledCopy, fragment: cute.Tensor, target: cute.Tensor, **how: Any) -> None:
    """Stores registers in the target's dtype. `how` goes to `cute.copy`."""
    converted = cute.make_rmem_tensor_like(fragment, target.element_type)
    converted.store(fragment.load().to(target.element_type))
    cute.copy(copy, converted, target, **how)
