"""The first kernel of a Lamport collective: it sends this rank's contribution."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, const_expr, cute

from builder.device import lamport, pdl, peers, words
from builder.device.epochs import Call, Link
from common import FRAGMENT, THREADS, launch_for_each_fragment, own_place, read, to_one

ROUTES_AT_ONCE = 8
FINALIZING_THREADS = 64


class Routes(NamedTuple):
    """How the rows of the experts make up each token."""

    indices: cute.Tensor
    weights: cute.Tensor
    shared: cute.Tensor | None
    scale: Float32


@cute.jit
def add_rows(
    total: cute.Tensor, row: Int64, kept: Boolean, weight: Float32, first: Int32, column: Int32
) -> None:
    """Those of `ROUTES_AT_ONCE` lanes from `first`. All are asked for before any is used."""
    held, wanted = (
        cute.make_rmem_tensor((4, ROUTES_AT_ONCE), Int32),
        cute.arch.vote_ballot_sync(kept),
    )
    held.fill(0)
    for route in cutlass.range_constexpr(ROUTES_AT_ONCE):
        address = cute.arch.shuffle_sync(row, first + route) + 2 * column
        if wanted >> first & 1 << route != 0:
            fragment = words.load_pinned(address)
            held[0, route], held[1, route], held[2, route], held[3, route] = fragment
    for route in cutlass.range_constexpr(ROUTES_AT_ONCE):
        factor = cute.arch.shuffle_sync(weight, first + route)
        values = words.to_floats([held[word, route] for word in range(4)], BFloat16)
        for element in cutlass.range_constexpr(FRAGMENT):
            total[element] = cute.math.fma(factor, values[element], total[element])


@cute.jit
def finalize(rows: cute.Tensor, routes: Routes, token: Int32, column: Int32) -> tuple[Int32, ...]:
    """Each lane reads one route."""
    lane, index, weight = cute.arch.lane_idx(), Int32(-1), Float32(0)
    if lane < routes.indices.shape[1]:
        index = routes.indices[token, lane]
        weight = routes.scale * Float32(routes.weights[token, lane])
    if index < 0:  # Dropped: even a weight of NaN must not count.
        weight = Float32(0)
    if index >= rows.shape[0]:
        index, weight = Int32(-1), Float32(float("nan"))
    shared = None if const_expr(routes.shared is None) else read(routes.shared, token, column)
    row, total = words.address_of(rows, index), cute.make_rmem_tensor(FRAGMENT, Float32)
    total.fill(0)
    for first in cutlass.range(0, routes.indices.shape[1], ROUTES_AT_ONCE, unroll=1):
        add_rows(total, row, index >= 0, weight, first, column)
    sums = total.load() if const_expr(shared is None) else total.load() + shared
    return words.from_floats(sums, BFloat16)


def count_tokens(x: cute.Tensor, routes: Routes | None) -> Int32:
    return (x if routes is None else routes.indices).shape[0]


def threads_for(routes: Routes | None) -> int:
    return THREADS if routes is None else FINALIZING_THREADS


def prefetch_inputs(x: cute.Tensor, routes: Routes | None, token: Int32, column: Int32) -> None:
    if routes is None:
        words.prefetch(words.address_of(x, token, column))
    else:
        words.prefetch(words.address_of(routes.indices, token))
        words.prefetch(words.address_of(routes.weights, token))


class Publish:
    """`to` is "everyone", into this rank's source; "owners", each its share of the columns; or
    "columns", into this rank's columns of everyone's one source."""

    def __init__(self, to: str, transport: str) -> None:
        self.to, self.transport = to, transport

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        routes: Routes | None,
        mailbox: cute.Tensor,
        table: cute.Tensor,
        link: Link,
        stream: CUstream,
    ) -> None:
        kernel = self.kernel(x, routes, mailbox, table, link)
        tokens, columns = count_tokens(x, routes), x.shape[1]
        launch_for_each_fragment(kernel, tokens, columns, stream, threads_for(routes), roomy=True)

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        routes: Routes | None,
        mailbox: cute.Tensor,
        table: cute.Tensor,
        link: Link,
    ) -> None:
        token, column = own_place(threads_for(routes))
        inside, source, target = column < x.shape[1], link.rank, column
        column = cutlass.min(column, x.shape[1] - FRAGMENT)
        if const_expr(self.to == "owners"):
            owner, target = column // mailbox.shape[3], column % mailbox.shape[3]
            send = to_one(peers.address_at(table, owner))
        else:
            everyone = peers.Everyone(table, self.transport)
            send = everyone.store
        if const_expr(self.to == "columns"):
            source, target = 0, link.rank * x.shape[1] + column
        prefetch_inputs(x, routes, token, column)
        pdl.wait()
        pdl.release()
        call = Call(link, opens=True)
        if const_expr(routes is None):
            fragment = words.load_pinned(words.address_of(x, token, column))
        else:
            fragment = finalize(x, routes, token, column)
        offset = lamport.offset_in(mailbox, call, source, token, target)
        if inside and call.sound:
            send(offset, lamport.without_negative_zeros(fragment))
        call.announce()
        if const_expr(self.to != "owners"):
            everyone.finish()
