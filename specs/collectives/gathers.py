"""The gathers of queries and of KV rows, which copy bytes."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute

from builder.device import pdl, peers, words
from builder.device.epochs import Call, Link, reached_by
from common import THREADS
from exchange import Buffers, await_signals, signal

WORDS = 4  # for each thread
NOT_A_NUMBER = -1  # in every float type


def own_word() -> tuple[Int32, Int32]:
    token, block, _ = cute.arch.block_idx()
    return token, (block * THREADS + cute.arch.thread_idx()[0]) * WORDS


def launch(kernel: Any, tokens: Int32, buffers: Buffers, sources: int, stream: CUstream) -> None:
    blocks = cute.ceil_div(buffers.payload.shape[3], THREADS * WORDS)
    kernel.launch(
        grid=(tokens, blocks, sources), block=(THREADS, 1, 1), stream=stream, use_pdl=True
    )


class Send:
    def __init__(self, transport: str) -> None:
        self.transport = transport

    @cute.jit
    def __call__(self, x: cute.Tensor, buffers: Buffers, link: Link, stream: CUstream) -> None:
        launch(self.kernel(x, buffers, link), x.shape[0], buffers, 1, stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, buffers: Buffers, link: Link) -> None:
        (token, word), everyone = own_word(), peers.Everyone(buffers.table, self.transport)
        pdl.wait()
        pdl.release()
        call, store = Call(link, opens=True), everyone.store
        offset = buffers.offset(buffers.payload, call, token, word)
        if word < buffers.payload.shape[3]:
            fragment = words.load_pinned(words.address_of(x, token) + 4 * word)
            if call.sound:
                store(offset, fragment)
        signal(buffers, call, everyone)


@cute.kernel
def collect_kernel(out: cute.Tensor, buffers: Buffers, link: Link) -> None:
    """`out` is (source, token), and gives where each row starts."""
    (token, word), source = own_word(), cute.arch.block_idx()[2]
    pdl.wait()
    call = Call(link)
    arrived = await_signals(buffers.signals, call)
    slot = words.address_of(buffers.payload, call.number & 1, source, token, word)
    if word < buffers.payload.shape[3]:
        fragment = (Int32(NOT_A_NUMBER),) * WORDS
        if arrived:
            fragment = words.load_volatile(slot)
        words.store_pinned(words.address_of(out, source, token) + 4 * word, fragment)
    call.close()


def collect(
    out: cute.Tensor, rows: cute.Layout, buffers: Buffers, link: Link, stream: CUstream
) -> None:
    kernel = collect_kernel(cute.make_tensor(out.iterator, rows), buffers, link)
    launch(kernel, rows.shape[1], buffers, rows.shape[0], stream)


@cute.jit
def collect_queries(
    out: cute.Tensor, buffers: Buffers, link: Link, transport: Constexpr, stream: CUstream
) -> None:
    world = buffers.signals.shape[1]
    tokens, heads, width = out.shape
    rows = cute.make_layout((world, tokens), stride=(heads // world * width, out.stride[0]))
    collect(out, rows, buffers, reached_by(transport, link), stream)


@cute.jit
def collect_rows(
    out: cute.Tensor, buffers: Buffers, link: Link, transport: Constexpr, stream: CUstream
) -> None:
    world, pitch = buffers.signals.shape[1], out.stride[0]
    tokens = out.shape[0] // world
    rows = cute.make_layout((world, tokens), stride=(tokens * pitch, pitch))
    collect(out, rows, buffers, reached_by(transport, link), stream)
