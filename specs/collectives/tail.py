"""The first kernel of the latent MoE tail, which both sends and polls.

Up to four tokens share two clusters. One all-reduces the routed part and normalises it, and the
other reduce-scatters the shared part. Where no cluster fits, one large block stands in for each.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from builder.device import flow, lamport, pdl, peers, reductions, words
from builder.device.epochs import Call, Link, guess_number, reached_by
from common import FRAGMENT, own_place, read, rounded, sum_of, to_one, write

THREADS = 64  # of a block in a cluster
# A block that polls must never keep one that sends from starting, so the whole grid is resident.
CLUSTERS, TOKENS_EACH = 32, 4
SENDS, POLLS = 1, 2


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


class Errand(NamedTuple):
    """One fragment of each token, which a thread sends."""

    send: Callable[..., None]
    column: Int32
    target: Int32  # its column in the mailbox


def load(part: Part, errands: Sequence[Errand], token: Int32) -> list[words.Words]:
    return [words.load_pinned(words.address_of(part.x, token, each.column)) for each in errands]


def open_call(
    part: Part, errands: Sequence[Errand], link: Link, steps: Int32, finish: Callable[[], None]
) -> Call:
    """Waits for the kernel before, and sends this block's tokens if that is among the steps."""
    first, tokens, guess = cute.arch.block_idx()[1], part.x.shape[0], guess_number(link)
    for errand in errands:
        words.prefetch(words.address_of(part.x, first, errand.column))
    pdl.wait()
    # Outside any branch, so that the fragments are asked for together with the call's number.
    call, held = Call(link, opens=True, guess=guess), load(part, errands, first)

    def send(token: Int32, fragments: Sequence[words.Words]) -> None:
        for errand, fragment in zip(errands, fragments, strict=True):
            offset = lamport.offset_in(part.mailbox, call, call.rank, token, errand.target)
            errand.send(offset, lamport.without_negative_zeros(fragment))

    def send_later(turn: Int32) -> None:
        send(token := first + turn * CLUSTERS, load(part, errands, token))

    def send_all() -> None:
        send(first, held)
        flow.repeat(1, cute.ceil_div(tokens - first, CLUSTERS), send_later)
        finish()

    flow.when(call.sound & (steps & SENDS != 0), send_all)
    flow.when(steps == SENDS, pdl.release)
    return call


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
    words.prefetch(words.address_of(weight, column))
    call = open_call(part, [Errand(everyone.store, column, column)], link, steps, everyone.finish)
    if steps & POLLS != 0:
        if part.x.shape[0] <= CLUSTERS:
            normalise(part, weight, eps, call, threads, 1)
        else:
            normalise(part, weight, eps, call, threads, TOKENS_EACH)


def sum_over(blocks: int, threads: int, count: int) -> Callable[..., tuple[Float32, ...]]:
    sums = reductions.Reduction((0.0,) * count, lambda a, b: tuple(map(operator.add, a, b)))
    if blocks == 1:
        return partial(reductions.over_block, sums, threads=threads)
    return reductions.ClusterReducer(sums, blocks, threads).reduce


@cute.jit
def normalise(
    part: Part,
    weight: cute.Tensor,
    eps: Float32,
    call: Call,
    threads: cutlass.Constexpr,
    turns: cutlass.Constexpr,
) -> None:
    (first, column), (tokens, latent) = own_place(threads), part.x.shape
    gain, held = read(weight, column), cute.make_rmem_tensor((FRAGMENT, turns), Float32)
    add_up = sum_over(latent // (FRAGMENT * threads), threads, turns)
    held.fill(0)
    for turn in cutlass.range_constexpr(turns):
        if turn == 0 or first + turn * CLUSTERS < tokens:
            held[None, turn] = receive_sum(part, call, first + turn * CLUSTERS, column)
    pdl.release()
    sums = [held[None, turn].load() for turn in range(turns)]
    squares = add_up(tuple([sum_of(rounded(values * values)) for values in sums]))
    for turn in cutlass.range_constexpr(turns):
        if turn == 0 or first + turn * CLUSTERS < tokens:
            inverse_rms = cute.math.rsqrt(squares[turn] * (1 / latent) + eps)
            write(sums[turn] * inverse_rms * gain, part.out, first + turn * CLUSTERS, column)


@cute.jit
def reduce_scatter(
    part: Part, covered: cutlass.Constexpr, link: Link, steps: Int32, threads: cutlass.Constexpr
) -> None:
    """The cluster's threads span `covered` columns, so each sends several fragments."""
    (first, own), (tokens, share) = own_place(threads), part.out.shape
    errands = [
        Errand(to_one(peers.address_at(part.table, column // share)), column, column % share)
        for column in [own + start for start in range(0, part.x.shape[1], covered)]
    ]
    call = open_call(part, errands, link, steps, lambda: None)
    if steps & POLLS != 0 and own < share:
        for token in cutlass.range(first, tokens, CLUSTERS, unroll=1):
            write(receive_sum(part, call, token, own), part.out, token, own)
        pdl.release()
