"""Swizzled tiles in shared memory, in the patterns that TMA and WGMMA know."""

from typing import Any

from cutlass import cute
from cutlass.cute.nvgpu import warpgroup

__all__ = ["allocate", "partition_source", "partition_target", "tile_layout"]

_PATTERN_BYTES = 1024  # after which the widest swizzle repeats


def tile_layout(dtype: Any, shape: tuple[int, ...], contiguous: int = 1) -> cute.ComposedLayout:
    """For (rows, columns) or (rows, columns, stages), with the widest swizzle that fits."""
    size = shape[contiguous] * dtype.width // 8
    if size % 16 or shape[1 - contiguous] % 8:
        raise ValueError(
            f"a swizzled tile needs a multiple of 16 bytes along axis {contiguous} and of 8 along "
            f"the other, but {shape[:2]} of {dtype} has {size} and {shape[1 - contiguous]}"
        )
    pattern = next((f"SW{width}" for width in (128, 64, 32) if size % width == 0), "INTER")
    kind = warpgroup.SmemLayoutAtomKind[f"{'K' if contiguous else 'MN'}_{pattern}"]
    order = (1 - contiguous, contiguous, *range(2, len(shape)))
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape, order)


def allocate(allocator: Any, dtype: Any, layout: cute.ComposedLayout) -> cute.Tensor:
    """A tile whose pointer holds the swizzle, as TMA and WGMMA want it."""
    return allocator.allocate_tensor(dtype, layout.outer, _PATTERN_BYTES, swizzle=layout.inner)


def _position_independent(tile: cute.Tensor) -> cute.Tensor:
    """Moves the swizzle from the address to the layout, where it folds. The idea is quack's."""
    in_bytes, dtype = tile.iterator.type.swizzle_type, tile.element_type
    element_bits = (dtype.width // 8).bit_length() - 1
    swizzle = cute.make_swizzle(
        in_bytes.num_bits, in_bytes.num_base - element_bits, in_bytes.num_shift
    )
    layout = cute.make_composed_layout(swizzle, 0, tile.layout)
    return cute.make_tensor(cute.recast_ptr(tile.iterator, None, dtype), layout)


def partition_source(thread_copy: cute.ThrCopy, tile: cute.Tensor) -> cute.Tensor:
    """What a thread reads of a whole tile or stage from `allocate`."""
    return thread_copy.partition_S(_position_independent(tile))


def partition_target(thread_copy: cute.ThrCopy, tile: cute.Tensor) -> cute.Tensor:
    """What a thread writes of a whole tile or stage from `allocate`."""
    return thread_copy.partition_D(_position_independent(tile))
