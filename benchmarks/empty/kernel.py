"""A kernel that only takes its place in a chain of dependent launches."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from builder.device import pdl

Shape = list[Int32]


@cute.kernel
def empty_kernel() -> None:
    pdl.wait()
    pdl.release()


@cute.jit
def empty(
    grid: Shape,
    block: Shape,
    cluster: Any,  # a Shape or None, which the DSL would fail to check
    shared_bytes: Int32,
    stream: CUstream,
) -> None:
    empty_kernel().launch(
        grid=grid, block=block, cluster=cluster, smem=shared_bytes, stream=stream, use_pdl=True
    )
