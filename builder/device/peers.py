"""The table of where each rank keeps its copy of a buffer, and stores to those copies.

A table is an i64 tensor: each rank's address, and then the multicast address or 0.
"""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from . import multimem, words
from ._tracing import Number

__all__ = ["Everyone", "address_at"]


def address_at(table: cute.Tensor, rank: Number) -> Int64:
    """No kernel writes a table, so it may be read before the PDL wait."""
    return table[rank]


class Everyone:
    """All copies, this rank's too: by one multicast store, or by one store for each peer."""

    def __init__(self, table: cute.Tensor, transport: str) -> None:
        if transport not in ("multicast", "peers"):
            raise ValueError(f"transport must be 'multicast' or 'peers', not {transport!r}")
        world, self._multicast = cute.size(table) - 1, transport == "multicast"
        self._bases = [table[rank] for rank in ([world] if self._multicast else range(world))]

    def store(self, offset: Int64, payload: Sequence[Int32]) -> None:
        for base in self._bases:
            (multimem.store if self._multicast else words.store_volatile)(base + offset, payload)

    def finish(self) -> None:
        """After a thread's last `store`, since the copies are read through their own addresses."""
        if self._multicast:
            multimem.fence()

    def store_release(self, offset: Int64, word: Int32) -> None:
        if self._multicast:
            multimem.fence()  # It covers all the stores that the release does.
            multimem.store_release(self._bases[0] + offset, word)
            return
        cute.arch.fence_acq_rel_sys()  # One fence releases all the stores after it.
        self.store(offset, [word])
