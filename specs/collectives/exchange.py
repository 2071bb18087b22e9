"""Parcels, in which the exchanges send any bits with no fence: a warp's 512 bytes, and a note.

As in a Lamport mailbox, a word has arrived once it differs from the empty pattern. So that no word
of data equals that, a parcel is XORed with a key, which its note gives. The low bit of the call's
number picks one of two slots. Every kernel has the tokens along its grid's first axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute

from builder.device import lamport, pdl, words
from builder.device.epochs import Call
from builder.device.flow import choose

LANES, WORDS = 32, 4  # of a parcel, and of each lane
EMPTY = lamport.WORD.word
KEY_BITS = 8
WITHHELD = (1 << KEY_BITS) - 1  # in place of a key, which is at most LANES * WORDS


class Buffers(NamedTuple):
    """This rank's copies. They lie alike in every rank's workspace, which `table` locates."""

    payload: cute.Tensor  # (slot, source, token, word), at the address that the table gives
    notes: cute.Tensor  # (slot, token, parcel, source, 2): the tokens with the key, and a remark
    table: cute.Tensor


class Place(NamedTuple):
    """Where a thread's fragment belongs."""

    token: Int32
    parcel: Int32
    word: Int32  # within the token
    inside: Boolean  # False past the end of a short parcel, where `word` repeats the last


class Received(NamedTuple):
    fragments: list[words.Words]  # of each source; one that was withheld may hold anything
    remark: Int32  # of the source that is this lane's number, modulo the ranks
    arrived: Boolean


def own_parcel() -> tuple[Int32, Int32]:
    """This warp's token and parcel. In a block of several, that may lie past the token's last."""
    token, block, _ = cute.arch.block_idx()
    return token, (block * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]) // LANES


def launch(
    kernel: Any, tokens: Int32, buffers: Buffers, stream: CUstream, warps: int = 1, owners: int = 1
) -> None:
    """A warp that stores or loads for every rank gets a block, to spread them over many SMs."""
    kernel.launch(
        grid=(tokens, cute.ceil_div(buffers.notes.shape[2], warps), owners),
        block=(warps * LANES, 1, 1),
        min_blocks_per_mp=1,  # To save registers, ptxas would ask for few sources at a time.
        stream=stream,
        use_pdl=True,
    )


def _fragment_at(buffers: Buffers, number: Int32, source: Int32 | int, place: Place) -> Int64:
    return words.address_of(buffers.payload, number & 1, source, place.token, place.word)


def _note_at(buffers: Buffers, number: Int32, source: Int32, place: Place) -> Int64:
    return words.address_of(buffers.notes, number & 1, place.token, place.parcel, source)


def _keyed(fragment: Sequence[Int32], key: Int32) -> words.Words:
    return tuple(word ^ key for word in fragment)


@cute.jit
def _key_for(fragment: Sequence[Int32]) -> Int32:
    """Each word rules out at most one key, and nearly always 0 will do."""
    key = Int32(0)
    while cute.arch.vote_ballot_sync(lamport.is_ready(_keyed(fragment, key), lamport.WORD)) != -1:
        key += 1
    return key


@cute.jit
def send(
    store: Callable[..., None],
    buffers: Buffers,
    call: Call,
    place: Place,
    fragment: Sequence[Int32],
    remark: Int32,
    wanted: Boolean,
) -> None:
    """A whole warp calls it. Unless the parcel is `wanted`, only its note goes.

    The remark is any word but `EMPTY`.
    """
    base, key = words.address_of(buffers.payload), _key_for(fragment)
    to_payload = _fragment_at(buffers, call.number, call.rank, place) - base
    to_note = _note_at(buffers, call.number, call.rank, place) - base
    label = cute.arch.grid_dim()[0] << KEY_BITS | choose(wanted, key, WITHHELD)
    if call.sound & place.inside & wanted:
        store(to_payload, _keyed(fragment, key))
    if call.sound & (cute.arch.lane_idx() == 0):
        store(to_note, [label, remark])


def receive(buffers: Buffers, call: Call, place: Place) -> Received:
    """A whole warp calls it, and gets this parcel of every source. Each lane watches one note."""
    sources = range(buffers.payload.shape[1])
    watched = cute.arch.lane_idx() % len(sources)
    held, note = (
        cute.make_rmem_tensor((WORDS, len(sources)), Int32),
        cute.make_rmem_tensor(2, Int32),
    )

    def look(number: Int32) -> Int32:
        label, remark = words.load_volatile(_note_at(buffers, number, watched, place), 2)
        slots = [_fragment_at(buffers, number, source, place) for source in sources]
        late = Int32(0)
        for source, fragment in enumerate([words.load_volatile(slot) for slot in slots]):
            for index, word in enumerate(fragment):
                held[index, source] = word
            late |= choose(lamport.is_ready(fragment, lamport.WORD), 0, 1 << source)
        note[0], note[1] = label & WITHHELD, remark
        withheld = Int32(cute.arch.vote_ballot_sync(note[0] == WITHHELD))
        # A peer that has sent another number of tokens is never taken for ready.
        noted = (label >> KEY_BITS == cute.arch.grid_dim()[0]) & (remark != EMPTY)
        late = late & ~withheld | choose(noted, 0, 1 << watched)
        return Int32(cute.arch.warp_redux_sync(late, "or"))

    arrived = call.await_slots(look)
    pdl.release()
    fragments = [
        _keyed([held[index, source] for index in range(WORDS)], key)
        for source in sources
        for key in [cute.arch.shuffle_sync(note[0], source)]
    ]
    return Received(fragments, note[1], arrived)


@cute.jit
def restore(buffers: Buffers, call: Call, place: Place) -> None:
    """Empties what `receive` has read. No other warp reads it."""
    world, lane, empty = buffers.payload.shape[1], cute.arch.lane_idx(), Int32(EMPTY)
    if place.inside:
        for source in cutlass.range_constexpr(world):
            words.store_pinned(_fragment_at(buffers, call.number, source, place), [empty] * WORDS)
    if lane < world:
        words.store_pinned(_note_at(buffers, call.number, lane, place), [empty] * 2)
