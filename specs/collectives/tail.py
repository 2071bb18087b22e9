"""The first kernel of the latent MoE tail, which both sends and polls.

Up to four tokens share two clusters. One all-reduces the routed part and normalises it, and the
other reduce-scatters the shared part. Where no cluster fits, one large block stands in for each.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from builder.device import lamport, pdl, peers, reductions, words
from builder.device.epochs import Call, Link, reached_by
from common import FRAGMENT, own_place, read, rounded, sum_of, to_one, write

THREADS = 64  # of a block in a cluster
# A block that polls must never keep one that sends from starting, so the whole grid is resident.
CLUSTERS, TOKENS_EACH = 32, 4
SENDS, POLLS = 1, 2
SUMS = reductions.Reduction((0.0,) * TOKENS_EACH, lambda a, b: tuple(map(operator.add, a, b)))


class Part(NamedTuple):
    x: cute.Tensor
    out: cute.Tensor
    mailbox: cute.Tensor
    table: cute.Tensor


class Collect:
    def __init__(self, transport: str, clustered: bool) -> None:
        self.transport, self.clustered = transport, clustered

    def threads(self, routed: Part) -> int:
        return THREADS if self.clustered else int(routed.x.shape[1] // FRAGMENT)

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
        threads, link = self.threads(routed), reached_by(self.transport, link)
        blocks = latent // (FRAGMENT * threads)
        # A GPU with no room for a cluster may not hold the whole grid, so there all send first.
        parts = [steps] if const_expr(self.clustered) else [steps & SENDS, steps & POLLS]
        for index in cutlass.range_constexpr(len(parts)):
            self.kernel(routed, shared, weight, eps, link, parts[index]).launch(
                grid=(blocks, cutlass.min(tokens, CLUSTERS), 2),
                block=(threads, 1, 1),
                cluster=(blocks, 1, 1) if const_expr(self.clustered) else None,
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
        threads = self.threads(routed)
        if cute.arch.block_idx()[2] == 0:
            reduce_and_norm(routed, weight, eps, link, steps, self.transport, threads)
        else:
            reduce_scatter(shared, routed.x.shape[1], link, steps, threads)


@cute.jit
def send_fragments(
    send: Callable[..., None], part: Part, call: Call, column: Int32, target: Int32
) -> None:
    for token in cutlass.range(cute.arch.block_idx()[1], part.x.shape[0], CLUSTERS, unroll=1):
        fragment = words.load_pinned(words.address_of(part.x, token, column))
        offset = lamport.offset_in(part.mailbox, call, call.rank, token, target)
        if call.sound:
            send(offset, lamport.without_negative_zeros(fragment))


def receive_sum(part: Part, call: Call, token: Int32, column: Int32) -> cute.TensorSSA:
    fragments, _ = lamport.receive(part.mailbox, call, token, column, lamport.WORD)
    lamport.restore(part.mailbox, call, token, column, lamport.WORD)
    return rounded(lamport.total(fragments))


@cute.jit
def reduce_and_norm(
    part: Part,
    weight: cute.Tensor,
    eps: Float32,
    link: Link,
    steps: Int32,
    transport: cutlass.Constexpr,
    threads: cutlass.Constexpr,
) -> None:
    everyone, (_, column) = peers.Everyone(part.table, transport), own_place(threads)
    send, finish = everyone.store, everyone.finish
    pdl.wait()
    call = Call(link, opens=True)
    if steps & SENDS != 0:
        send_fragments(send, part, call, column, column)
        finish()
    if steps & POLLS != 0:
        normalise(part, weight, eps, call, threads)


def sum_over(blocks: int, threads: int) -> Callable[..., tuple[Float32, ...]]:
    if blocks == 1:
        return partial(reductions.over_block, SUMS, threads=threads)
    return reductions.ClusterReducer(SUMS, blocks, threads).reduce


@cute.jit
def normalise(
    part: Part, weight: cute.Tensor, eps: Float32, call: Call, threads: cutlass.Constexpr
) -> None:
    (first, column), (tokens, latent) = own_place(threads), part.x.shape
    gain, held = read(weight, column), cute.make_rmem_tensor((FRAGMENT, TOKENS_EACH), Float32)
    add_up = sum_over(latent // (FRAGMENT * threads), threads)
    held.fill(0)
    for turn in cutlass.range_constexpr(TOKENS_EACH):
        if first + turn * CLUSTERS < tokens:
            held[None, turn] = receive_sum(part, call, first + turn * CLUSTERS, column)
    pdl.release()
    sums = [held[None, turn].load() for turn in range(TOKENS_EACH)]
    squares = add_up(tuple([sum_of(rounded(values * values)) for values in sums]))
    for turn in cutlass.range_constexpr(TOKENS_EACH):
        if first + turn * CLUSTERS < tokens:
            inverse_rms = cute.math.rsqrt(squares[turn] * (1 / latent) + eps)
            write(sums[turn] * inverse_rms * gain, part.out, first + turn * CLUSTERS, column)


@cute.jit
def reduce_scatter(
    part: Part, covered: cutlass.Constexpr, link: Link, steps: Int32, threads: cutlass.Constexpr
) -> None:
    """The cluster's threads span `covered` columns, so each sends several fragments."""
    (first, own), (tokens, share) = own_place(threads), part.out.shape
    columns = [own + start for start in range(0, part.x.shape[1], covered)]
    senders = [to_one(peers.address_at(part.table, column // share)) for column in columns]
    pdl.wait()
    call = Call(link, opens=True)
    if steps & SENDS != 0:
        for index in cutlass.range_constexpr(len(columns)):
            send_fragments(senders[index], part, call, columns[index], columns[index] % share)
    if steps & POLLS != 0 and own < share:
        for token in cutlass.range(first, tokens, CLUSTERS, unroll=1):
            write(receive_sum(part, call, token, own), part.out, token, own)
        pdl.release()
