"""What a warpgroup of the grouped GEMM does with a finished total."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from builder.device import fragments, tma
from products import MMA_ROWS, WARP, WARPGROUP, make_accumulator, make_mma

PIECE = (MMA_ROWS, 64)  # what is stored at a time
PIECE_BUFFERS = 2


@cute.jit
def store(
    total: cute.Tensor,
    buffers: cute.Tensor,
    out: cpasync.TmaInfo,
    place: Callable[..., tuple[Any, ...]],
    warp: Int32,
) -> None:
    """Piece by piece through shared memory, so that one is written while the last one leaves."""
    mma = make_mma(buffers.element_type, PIECE[1])
    piece = make_accumulator(mma, *PIECE)
    across = cute.size(total, [0]) // cute.size(piece)
    thread, barrier = cute.arch.thread_idx()[0] % WARPGROUP, warp // (WARPGROUP // WARP)
    for index in cutlass.range_constexpr(cute.size(total) // cute.size(piece)):
        for element in cutlass.range_constexpr(cute.size(piece)):
            piece[element] = total[index * cute.size(piece) + element]
        buffer = buffers[None, None, index % PIECE_BUFFERS]
        cute.arch.cp_async_bulk_wait_group(PIECE_BUFFERS - 1, read=True)
        cute.arch.barrier(barrier_id=barrier, number_of_threads=WARPGROUP)
        fragments.store(mma, "c", thread, piece, buffer)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=barrier, number_of_threads=WARPGROUP)
        if warp % (WARPGROUP // WARP) == 0:
            corner = place(index // across * PIECE[0], index % across * PIECE[1])
            tma.store(out, corner, buffer)
