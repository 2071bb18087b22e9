"""Words passed between the blocks of a cluster, and between the lanes of a warp."""

from collections.abc import Sequence

from cutlass import Int32, cute

from ._tracing import Number
from .words import Words, _store

__all__ = ["shuffle", "store", "synchronize"]


def store(shared: cute.Pointer, block: Number, words: Sequence[Int32]) -> None:
    """To that block's copy of `shared`. A `synchronize` must come before it, and one after."""
    _store("st.shared::cluster", Int32(cute.arch.map_dsmem_ptr(shared, block).toint()), words)


def synchronize() -> None:
    """A barrier of all threads of the cluster, which makes their stores visible to each other."""
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def shuffle(words: Sequence[Int32], lane: Number) -> Words:
    """That lane's words. The whole warp calls it."""
    return tuple(cute.arch.shuffle_sync(word, lane) for word in words)
