"""The first kernel of the latent MoE tail, which both sends and polls.

A token has two clusters. One all-reduces the routed part and normalises it, and the other
reduce-scatters the shared part.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from builder.device import lamport, pdl, peers, reductions, words
from builder.device.epochs import Call, Link

from common import FRAGMENT, own_place, read, rounded, sum_of, to_one, write

THREADS = 64  # Small enough that all blocks that poll are resident at once.
SENDS, POLLS = 1, 2


class Part(NamedTuple):
    x: cute.Tensor
    out: cute.Tensor
    mailbox: cute.Tensor
    table: cute.Tensor


class Collect:
    def __init__(self, transport: str) -> None:
        self.transport = transport

    @cute.jit
    def __call__(
        self,
        routed: Part,
        shared: Part,
        weight: cute.Tensor,
        eps: Float32,
        link: Link,
        steps: Int32,
        stream: CUstream,
    ) -> None:
        tokens, latent = routed.x.shape
        blocks = latent // (FRAGMENT * THREADS)
        self.kernel(routed, shared, weight, eps, link, steps).launch(
            grid=(blocks, tokens, 2),
            block=(THREADS, 1, 1),
            cluster=(blocks, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        routed: Part,
        shared: Part,
        weight: cute.Tensor,
        eps: Float32,
        link: Link,
        steps: Int32,
    ) -> None:
        if cute.arch.block_idx()[2] == 0:
            reduce_and_norm(routed, weight, eps, link, steps, self.transport)
        else:
            reduce_scatter(shared, routed.x.shape[1], link, steps)


@cute.jit
def send_fragment(
    send: Callable[..., None], part: Part, call: Call, column: Int32, target: Int32
) -> None:
    token = cute.arch.block_idx()[1]
    fragment = words.load_pinned(words.address_of(part.x, token, column))
    offset = lamport.offset_in(part.mailbox, call, call.rank, token, target)
    if call.sound:
        send(offset, lamport.without_negative_zeros(fragment))


@cute.jit
def reduce_and_norm(
    part: Part,
    weight: cute.Tensor,
    eps: Float32,
    link: Link,
    steps: Int32,
    transport: cutlass.Constexpr,
) -> None:
    (token, column), latent = own_place(THREADS), part.x.shape[1]
    send = peers.Everyone(part.table, transport).store
    pdl.wait()
    call = Call(link, opens=True)
    if steps & SENDS != 0:
        send_fragment(send, part, call, column, column)
    if steps & POLLS != 0:
        gain = read(weight, column)
        reduce = reductions.ClusterReducer(
            reductions.SUM, latent // (FRAGMENT * THREADS), THREADS
        ).reduce
        fragments, _ = lamport.receive(part.mailbox, call, token, column, lamport.WORD)
        pdl.release()
        values = rounded(lamport.total(fragments))
        (squares,) = reduce((sum_of(rounded(values * values)),))
        write(values * cute.math.rsqrt(squares / latent + eps) * gain, part.out, token, column)
        lamport.restore(part.mailbox, call, token, column, lamport.WORD)


@cute.jit
def reduce_scatter(part: Part, covered: cutlass.Constexpr, link: Link, steps: Int32) -> None:
    """The cluster's threads span `covered` columns, so each sends several fragments."""
    (token, first), share = own_place(THREADS), part.out.shape[1]
    columns = [first + start for start in range(0, part.x.shape[1], covered)]
    senders = [to_one(peers.address_at(part.table, column // share)) for column in columns]
    pdl.wait()
    call = Call(link, opens=True)
    if steps & SENDS != 0:
        for index in cutlass.range_constexpr(len(columns)):
            send_fragment(senders[index], part, call, columns[index], columns[index] % share)
    if steps & POLLS != 0 and first < share:
        fragments, _ = lamport.receive(part.mailbox, call, token, first, lamport.WORD)
        pdl.release()
        write(lamport.total(fragments), part.out, token, first)
        lamport.restore(part.mailbox, call, token, first, lamport.WORD)
