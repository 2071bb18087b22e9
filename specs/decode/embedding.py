"""The rows of a table that tokens pick."""

from cuda.bindings.driver import CUstream
from cutlass import cute

from access import VECTOR, load_if, within
from builder.device import pdl, words

THREADS = 256


@cute.kernel
def embedding_kernel(tokens: cute.Tensor, table: cute.Tensor, out: cute.Tensor) -> None:
    (row, block, _), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    column = (block * THREADS + thread) * VECTOR
    pdl.release()
    pdl.wait()
    if column < out.shape[1]:
        (token,) = words.load_pinned(words.address_of(tokens, row), 1)
        vector = load_if(within(token, table.shape[0]), words.address_of(table, token, column))
        words.store_pinned(words.address_of(out, row, column), vector)


@cute.jit
def embedding(tokens: cute.Tensor, table: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
    embedding_kernel(tokens, table, out).launch(
        grid=(out.shape[0], cute.ceil_div(out.shape[1], THREADS * VECTOR), 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )
