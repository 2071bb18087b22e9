"""The epoch protocol: send, signal with the call's number, and collect.

Any bits may be sent, and nothing is cleaned. The number's low bit picks one of two slots. Every
kernel has the tokens along its grid's first axis.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from builder.device import pdl, peers, words
from builder.device.epochs import Call


class Buffers(NamedTuple):
    """This rank's copies. They lie alike in every rank's workspace, which `table` locates."""

    signals: cute.Tensor  # (slot, source), at the address that the table gives
    payload: cute.Tensor  # (slot, source, token, word), in i32
    table: cute.Tensor

    def offset(self, tensor: cute.Tensor, call: Call, *index: Int32) -> Int64:
        own = words.address_of(tensor, call.number & 1, call.rank, *index)
        return own - words.address_of(self.signals)


def stamp(call: Call) -> Int32:
    """With the number of tokens in it, a peer that has sent too few is never taken for ready."""
    return call.number << 16 | cute.arch.grid_dim()[0]


def signal(buffers: Buffers, call: Call, everyone: peers.Everyone) -> None:
    call.announce()
    offset = buffers.offset(buffers.signals, call)
    call.when_grid_has_stored(lambda: release_if_sound(everyone.store_release, offset, call))


@cute.jit
def release_if_sound(store: Callable[..., None], offset: Int64, call: Call) -> None:
    if call.sound:
        store(offset, stamp(call))


def await_signals(signals: cute.Tensor, call: Call) -> Boolean:
    """A whole warp calls it, and each lane watches one source."""
    source = cute.arch.lane_idx() % signals.shape[1]
    address = words.address_of(signals, call.number & 1, source)

    def look() -> Int32:
        late = cute.arch.vote_ballot_sync(words.load_acquire(address) != stamp(call))
        return Int32(late) & (1 << signals.shape[1]) - 1

    arrived = call.await_ranks(look)
    cute.arch.sync_warp()  # What one lane has acquired, the others may now read.
    pdl.release()
    return arrived
