"""What only sm_100 has: TMA's gather of four rows, and loads from tensor memory. Built, not run."""

from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync, tcgen05

from ._tracing import Number

__all__ = ["gather_map", "gather_rows", "load_tensor_memory"]


def _beside(indices: cute.Tensor, columns: Any) -> cute.Tensor:
    """Each row's index, repeated along the row."""
    layout = cute.make_layout((indices.shape[0], columns), stride=(1, 0))
    return cute.make_tensor(indices.iterator, layout)


def gather_map(matrix: cute.Tensor, indices: cute.Tensor, layout: Any) -> cpasync.TmaInfo:
    """Made in the host function, for a row-major matrix and i32 indices."""
    atom, coordinates = cpasync.make_tiled_tma_atom(
        cpasync.CopyBulkTensor2DGather4G2SOp(),
        matrix,
        layout,
        tuple(cute.size(layout, [axis]) for axis in range(2)),
        gmem_coord_tensor=_beside(indices, matrix.shape[1]),
    )
    return cpasync.TmaInfo(atom, coordinates)


def gather_rows(
    tensor_map: cpasync.TmaInfo,
    indices: cute.Tensor,
    tile: tuple[Number, Number],
    shared: cute.Tensor,
    barrier: cute.Pointer,
) -> None:
    """Fills `shared` with that tile of `matrix[indices]`. The indices must cover the whole tile."""
    shape = tuple(cute.size(shared, [axis]) for axis in range(2))
    whole = tensor_map.tma_tensor, _beside(indices, tensor_map.tma_tensor.shape[1])
    target, *sources = cpasync.tma_partition(
        tensor_map.atom,
        0,
        cute.make_layout(1),
        cute.group_modes(shared, 0, 2),
        [cute.zipped_divide(tensor, shape) for tensor in whole],
    )
    cute.copy(
        tensor_map.atom, [source[None, tile] for source in sources], target, tma_bar_ptr=barrier
    )


def load_tensor_memory(tile: cute.Tensor, thread: Int32) -> cute.Tensor:
    """Row `thread` of a 32-bit tile of 128 lanes, in registers and ready to use."""
    columns = cute.size(tile, [1])
    repeat = tcgen05.Repetition(min(columns & -columns, 32))
    atom = cute.make_copy_atom(tcgen05.Ld32x32bOp(repeat), tile.element_type)
    copy = tcgen05.make_tmem_copy(atom, tile)
    own = copy.get_slice(thread)
    places = own.partition_D(cute.make_identity_tensor(tile.shape))
    fragment = cute.make_rmem_tensor(places.shape, tile.element_type)
    cute.copy(copy, own.partition_S(tile), fragment)
    cute.arch.fence_view_async_tmem_load()
    return cute.make_tensor(fragment.iterator, cute.make_layout(columns))
