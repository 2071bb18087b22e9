"""The gathers of queries and of KV rows, which copy bytes."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Int32, cute

import exchange
from builder.device import pdl, peers, words
from builder.device.epochs import Call, Link, guess_number, reached_by
from builder.device.flow import choose
from exchange import LANES, WORDS, Buffers, Place

NOT_A_NUMBER = -1  # in every float type


def own_place(buffers: Buffers) -> Place:
    (token, parcel), width = exchange.own_parcel(), buffers.payload.shape[3]
    word = (parcel * LANES + cute.arch.lane_idx()) * WORDS
    return Place(token, parcel, cutlass.min(word, width - WORDS), word < width)


class Send:
    def __init__(self, transport: str) -> None:
        self.transport = transport

    @cute.jit
    def __call__(self, x: cute.Tensor, buffers: Buffers, link: Link, stream: CUstream) -> None:
        exchange.launch(self.kernel(x, buffers, link), x.shape[0], buffers, stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, buffers: Buffers, link: Link) -> None:
        place, everyone = own_place(buffers), peers.Everyone(buffers.table, self.transport)
        store, own = (
            everyone.store,
            words.prefetch(words.address_of(x, place.token) + 4 * place.word),
        )
        pdl.wait()
        pdl.release()
        call, fragment = Call(link, opens=True), words.load_pinned(own)
        exchange.send(store, buffers, call, place, fragment, Int32(0), Boolean(True))
        call.announce()
        everyone.finish()


@cute.kernel
def collect_kernel(out: cute.Tensor, buffers: Buffers, link: Link) -> None:
    """`out` is (source, token), and gives where each row starts."""
    place, guess = own_place(buffers), guess_number(link)
    pdl.wait()
    call = Call(link, guess=guess)
    fragments, _, arrived = exchange.receive(buffers, call, place)
    if place.inside:
        for source in cutlass.range_constexpr(len(fragments)):
            fragment = [choose(arrived, word, NOT_A_NUMBER) for word in fragments[source]]
            row = words.address_of(out, source, place.token)
            words.store_pinned(row + 4 * place.word, fragment)
    exchange.restore(buffers, call, place)
    call.close()


def collect(
    out: cute.Tensor, rows: cute.Layout, buffers: Buffers, link: Link, stream: CUstream
) -> None:
    kernel = collect_kernel(cute.make_tensor(out.iterator, rows), buffers, link)
    exchange.launch(kernel, rows.shape[1], buffers, stream)


@cute.jit
def collect_queries(
    out: cute.Tensor, buffers: Buffers, link: Link, transport: Constexpr, stream: CUstream
) -> None:
    world = buffers.payload.shape[1]
    tokens, heads, width = out.shape
    rows = cute.make_layout((world, tokens), stride=(heads // world * width, out.stride[0]))
    collect(out, rows, buffers, reached_by(transport, link), stream)


@cute.jit
def collect_rows(
    out: cute.Tensor, buffers: Buffers, link: Link, transport: Constexpr, stream: CUstream
) -> None:
    world, pitch = buffers.payload.shape[1], out.stride[0]
    tokens = out.shape[0] // world
    rows = cute.make_layout((world, tokens), stride=(tokens * pitch, pitch))
    collect(out, rows, buffers, reached_by(transport, link), stream)
