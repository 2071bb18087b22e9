"""The kernels that poll a Lamport mailbox: the copy, the relay and the all-reduces."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, const_expr, cute

from builder.device import lamport, pdl, peers, reductions, words
from builder.device.epochs import Call, Link, guess_number, reached_by
from common import (
    FRAGMENT,
    GENERATIONS,
    THREADS,
    launch_for_each_fragment,
    own_place,
    read,
    rounded,
    sum_of,
    write,
)

STREAMS = 4


def sender_of(mailbox: cute.Tensor, column: Int32, world: Int32) -> Int32 | int:
    """In a mailbox of one source, each rank writes its share of the columns."""
    return column // (mailbox.shape[3] // world) if mailbox.shape[1] == 1 else 0


class Copy:
    """Copies a mailbox of one source out, or adds up one of several."""

    def __init__(self, sentinel: str, transport: str) -> None:
        self.transport = transport
        self.sentinel = {"half": lamport.HALF, "word": lamport.WORD}[sentinel]

    @cute.jit
    def __call__(
        self, out: cute.Tensor, mailbox: cute.Tensor, link: Link, ranks: Int32, stream: CUstream
    ) -> None:
        tokens, columns = out.shape
        kernel = self.kernel(out, mailbox, reached_by(self.transport, link), ranks)
        launch_for_each_fragment(kernel, tokens, columns, stream)

    @cute.kernel
    def kernel(self, out: cute.Tensor, mailbox: cute.Tensor, link: Link, ranks: Int32) -> None:
        token, column = own_place()
        sender = sender_of(mailbox, column, ranks)
        pdl.wait()
        call = Call(link)
        if column < out.shape[1]:
            fragments, came = lamport.receive(mailbox, call, token, column, self.sentinel, sender)
            if const_expr(len(fragments) == 1):
                words.store_pinned(words.address_of(out, token, column), fragments[0])
            else:
                write(lamport.total(fragments), out, token, column)
            pdl.release()
            lamport.restore(mailbox, call, token, column, self.sentinel)
            if call.sound and not came:  # Other ranks' columns must not look like a result.
                for start in cutlass.range(0, out.shape[1], FRAGMENT, unroll=1):
                    write(cute.full(FRAGMENT, float("nan"), Float32), out, token, start)
        call.close(GENERATIONS)


class Relay:
    """The middle of a two-shot all-reduce: adds up this rank's columns, and sends them to all."""

    def __init__(self, transport: str) -> None:
        self.transport = transport

    @cute.jit
    def __call__(
        self,
        like: cute.Tensor,
        residual: cute.Tensor | None,
        mailbox: cute.Tensor,
        sums: cute.Tensor,
        table: cute.Tensor,
        link: Link,
        stream: CUstream,
    ) -> None:
        kernel = self.kernel(residual, mailbox, sums, table, link)
        launch_for_each_fragment(kernel, like.shape[0], mailbox.shape[3], stream)

    @cute.kernel
    def kernel(
        self,
        residual: cute.Tensor | None,
        mailbox: cute.Tensor,
        sums: cute.Tensor,
        table: cute.Tensor,
        link: Link,
    ) -> None:
        token, column = own_place()
        in_row = link.rank * mailbox.shape[3] + column
        everyone = peers.Everyone(table, self.transport)
        send, finish = everyone.store, everyone.finish
        pdl.wait()
        call = Call(link)
        if column < mailbox.shape[3]:
            addend = None if const_expr(residual is None) else read(residual, token, in_row)
            fragments, arrived = lamport.receive(mailbox, call, token, column, lamport.HALF)
            total = lamport.total(fragments)
            result = words.from_floats(
                total if const_expr(addend is None) else total + addend, BFloat16
            )
            offset = lamport.offset_in(sums, call, 0, token, in_row)
            if arrived:
                send(offset, lamport.without_negative_zeros(result))
            pdl.release()
            lamport.restore(mailbox, call, token, column, lamport.HALF)
            finish()


class Residual(NamedTuple):
    residual: cute.Tensor | None  # None where the relay has added it
    residual_out: cute.Tensor

    def read(self, token: Int32, column: Int32) -> list[cute.TensorSSA]:
        return [] if self.residual is None else [read(self.residual, token, column)]

    def mix(
        self, total: cute.TensorSSA, held: list[cute.TensorSSA], token: Int32, column: Int32
    ) -> cute.TensorSSA:
        values = rounded(total + held[0] if held else total)
        write(values, self.residual_out, token, column)
        return values


class HyperConnection(NamedTuple):
    streams: cute.Tensor
    post: cute.Tensor
    comb: cute.Tensor
    pre: cute.Tensor
    streams_out: cute.Tensor

    def read(self, token: Int32, column: Int32) -> list[cute.TensorSSA]:
        """The streams, the rows of `comb`, `post` and `pre`."""
        held = [read(self.streams, token, stream, column) for stream in range(STREAMS)]
        held += [read(self.comb, token, stream) for stream in range(STREAMS)]
        return [*held, read(self.post, token), read(self.pre, token)]

    def mix(
        self, total: cute.TensorSSA, held: list[cute.TensorSSA], token: Int32, column: Int32
    ) -> cute.TensorSSA:
        streams, comb, (post, pre) = held[:STREAMS], held[STREAMS:-2], held[-2:]
        total, weighted = rounded(total), []
        for target in range(STREAMS):
            mixed = total * post[target]
            for stream, row in zip(streams, comb, strict=True):
                mixed = mixed + stream * row[target]
            mixed = rounded(mixed)
            write(mixed, self.streams_out, token, target, column)
            weighted.append(mixed * pre[target])
        return rounded(sum(weighted[1:], weighted[0]))


@cute.kernel
def norm_kernel(
    fusion: Residual | HyperConnection,
    weight: cute.Tensor,
    out: cute.Tensor,
    eps: Float32,
    weight_offset: Float32,
    mailbox: cute.Tensor,
    link: Link,
    ranks: Int32,
) -> None:
    reducer = reductions.ClusterReducer(reductions.SUM, cute.arch.grid_dim()[0], THREADS)
    token, column = own_place()
    sender, per_element = sender_of(mailbox, column, ranks), 1 / Float32(out.shape[1])
    guess = guess_number(link)
    words.prefetch(words.address_of(weight, column))
    pdl.wait()
    call = Call(link, guess=guess)
    held, gain = fusion.read(token, column), read(weight, column)
    fragments, _ = lamport.receive(mailbox, call, token, column, lamport.HALF, sender)
    pdl.release()
    values = fusion.mix(lamport.total(fragments), held, token, column)
    (squares,) = reducer.reduce((sum_of(values * values),))
    inverse_rms = cute.math.rsqrt(squares * per_element + eps)
    write(values * inverse_rms * (gain + weight_offset), out, token, column)
    lamport.restore(mailbox, call, token, column, lamport.HALF)
    call.close(GENERATIONS)


@cute.kernel
def one_block_norm_kernel(
    fusion: Residual | HyperConnection,
    weight: cute.Tensor,
    out: cute.Tensor,
    eps: Float32,
    weight_offset: Float32,
    mailbox: cute.Tensor,
    link: Link,
    ranks: Int32,
) -> None:
    """The values are already rounded to bf16, so they can wait in `out` for their scale."""
    (token, first), width, squares = own_place(), out.shape[1], Float32(0)
    read_fusion, mix = fusion.read, fusion.mix
    pdl.wait()
    for column in cutlass.range(first, width, FRAGMENT * THREADS, unroll=1):
        call = Call(link)  # Anew, so that a deadline which has passed is not waited for again.
        held, sender = read_fusion(token, column), sender_of(mailbox, column, ranks)
        fragments, _ = lamport.receive(mailbox, call, token, column, lamport.HALF, sender)
        values = mix(lamport.total(fragments), held, token, column)
        squares += sum_of(values * values)
        write(values, out, token, column)
        lamport.restore(mailbox, call, token, column, lamport.HALF)
    pdl.release()
    (squares,) = reductions.over_block(reductions.SUM, (squares,), THREADS)
    inverse_rms = cute.math.rsqrt(squares * (1 / Float32(width)) + eps)
    for column in cutlass.range(first, width, FRAGMENT * THREADS, unroll=1):
        gain = read(weight, column) + weight_offset
        write(read(out, token, column) * inverse_rms * gain, out, token, column)
    Call(link).close(GENERATIONS)


@cute.jit
def reduce_and_norm(
    fusion: Residual | HyperConnection,
    weight: cute.Tensor,
    out: cute.Tensor,
    eps: Float32,
    weight_offset: Float32,
    mailbox: cute.Tensor,
    link: Link,
    ranks: Int32,
    transport: cutlass.Constexpr,
    clustered: cutlass.Constexpr,
    stream: CUstream,
) -> None:
    """One cluster for each token, or else one block."""
    kernel = norm_kernel if const_expr(clustered) else one_block_norm_kernel
    blocks = out.shape[1] // (FRAGMENT * THREADS) if const_expr(clustered) else 1
    link = reached_by(transport, link)
    kernel(fusion, weight, out, eps, weight_offset, mailbox, link, ranks).launch(
        grid=(blocks, out.shape[0], 1),
        block=(THREADS, 1, 1),
        cluster=(blocks, 1, 1) if const_expr(clustered) else None,
        stream=stream,
        use_pdl=True,
    )
