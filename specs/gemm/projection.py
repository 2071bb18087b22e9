"""The second kernel of the latent MoE tail: a skinny GEMM that publishes its columns."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Int32, cute

from builder.device import lamport, peers, words
from builder.device.epochs import Call, Link
from builder.device.flow import when
from partial_sums import Write
from products import MMA_ROWS
from skinny import SkinnyBase


@cute.jit
def publish_pair(
    sink: "ToPeers",
    send: Callable[..., None],
    call: Call,
    pair: cute.TensorSSA,
    row: Int32,
    in_tile: Int32,
) -> None:
    column, (rows, share) = cute.arch.block_idx()[1] * MMA_ROWS + in_tile, sink.shared.shape
    if row < rows and call.sound:
        addend = words.load_pinned(words.address_of(sink.shared, row, column), 1)
        product = words.to_floats(words.from_floats(pair, BFloat16), BFloat16)
        result = words.from_floats(product + words.to_floats(addend, BFloat16), BFloat16)
        offset = lamport.offset_in(sink.mailbox, call, 0, row, call.rank * share + column)
        send(offset, lamport.without_negative_zeros(result))


class ToPeers(NamedTuple):
    shared: cute.Tensor
    mailbox: cute.Tensor
    table: cute.Tensor
    link: Link
    transport: str

    def open(self) -> Write:
        row, column = cute.arch.thread_idx()[0], cute.arch.block_idx()[1] * MMA_ROWS
        addends = cute.domain_offset((row, column), self.shared).iterator
        when(row < self.shared.shape[0], partial(cute.arch.prefetch, addends, cache_level="L1"))
        call = Call(self.link, opens=True)
        call.announce()
        return partial(publish_pair, self, peers.Everyone(self.table, self.transport).store, call)

    def close(self) -> None:
        peers.Everyone(self.table, self.transport).finish()


class Projection(SkinnyBase):
    def __init__(self, rows: int, early_weight: bool, transport: str) -> None:
        super().__init__(rows, early_weight)
        self.transport = transport

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        shared: cute.Tensor,
        mailbox: cute.Tensor,
        table: cute.Tensor,
        link: Link,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        self.launch(
            a, b, ToPeers(shared, mailbox, table, link, self.transport), None, blocks, stream
        )
