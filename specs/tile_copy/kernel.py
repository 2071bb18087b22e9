"""Copies a matrix tile by tile through shared memory, with TMA.

A cluster of two blocks moves each tile. Each loads one half and multicasts it to both, and then
stores the half that the other loaded. Where no cluster fits, one block moves the whole tile.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import const_expr, cute
from cutlass.cute.nvgpu import cpasync

BOTH_BLOCKS = 0b11
WARP = 32


class TileCopy:
    def __init__(self, tile_rows: int, tile_columns: int, cluster: int = 2) -> None:
        self.tile_rows, self.cluster = tile_rows, cluster
        self.half = (tile_rows // cluster, tile_columns)
        self.paired = cluster == 2

    def half_layout(self) -> cute.Layout:
        return cute.make_layout(self.half, stride=(self.half[1], 1))

    def load_op(self) -> Any:
        if self.paired:
            return cpasync.CopyBulkTensorTileG2SMulticastOp()
        return cpasync.CopyBulkTensorTileG2SOp()

    @cute.jit
    def __call__(self, src: cute.Tensor, dst: cute.Tensor, stream: CUstream) -> None:
        layout = self.half_layout()
        load, source = cpasync.make_tiled_tma_atom(self.load_op(), src, layout, self.half)
        store, target = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileS2GOp(), dst, layout, self.half
        )
        rows, columns = src.shape
        self.kernel(load, source, store, target, src.element_type).launch(
            grid=(
                cute.ceil_div(rows, self.tile_rows) * self.cluster,
                cute.ceil_div(columns, self.half[1]),
                1,
            ),
            block=(WARP, 1, 1),
            cluster=(2, 1, 1) if const_expr(self.paired) else None,
            stream=stream,
            use_pdl=True,
        )

    def partition(
        self, atom: cute.CopyAtom, matrix: cute.Tensor, shared: cute.Tensor, half: cutlass.Int32
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """One half of this cluster's tile, in shared and in global memory, as TMA takes them."""
        row, column, _ = cute.arch.block_idx()
        tile = cute.local_tile(matrix, self.half, (row - row % self.cluster + half, column))
        in_shared, in_global = cpasync.tma_partition(
            atom,
            0,
            cute.make_layout(1),
            cute.group_modes(shared[None, None, half], 0, 2),
            cute.group_modes(tile, 0, 2),
        )
        return in_shared, in_global

    @cute.kernel
    def kernel(
        self,
        load: cute.CopyAtom,
        source: cute.Tensor,
        store: cute.CopyAtom,
        target: cute.Tensor,
        dtype: cutlass.Constexpr,
    ) -> None:
        rank = cute.arch.block_idx_in_cluster()
        rows, columns = self.half
        layout = cute.make_layout(
            (rows, columns, self.cluster), stride=(columns, 1, rows * columns)
        )
        allocator = cutlass.memory.SmemAllocator()
        shared = allocator.allocate_tensor(dtype, layout, byte_alignment=128)
        arrived = allocator.allocate_array(cutlass.Int64, 1)

        with cute.arch.elect_one():
            cute.arch.mbarrier_init(arrived, 1)
            cute.arch.mbarrier_init_fence()
        # The peer's barrier must be ready before a multicast reaches it.
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(arrived, cute.size_in_bytes(dtype, layout))
        cute.arch.griddepcontrol_wait()

        in_shared, in_global = self.partition(load, source, shared, rank)
        sharing = {"mcast_mask": cutlass.Int16(BOTH_BLOCKS)} if const_expr(self.paired) else {}
        cute.copy(load, in_global, in_shared, tma_bar_ptr=arrived, **sharing)
        cute.arch.mbarrier_wait(arrived, 0)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.cluster_arrive()

        in_shared, in_global = self.partition(store, target, shared, self.cluster - 1 - rank)
        with cute.arch.elect_one():
            cute.copy(store, in_shared, in_global)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0)
        # Neither block may leave while its multicast is still on the way to the other.
        cute.arch.cluster_wait()
