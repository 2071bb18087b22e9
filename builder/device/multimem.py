"""Stores to a multicast address, which reach every GPU that is bound to it. Built, not run."""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from .words import _store

__all__ = ["fence", "store", "store_release"]


def fence() -> None:
    """Orders accesses through a multicast address against those through a GPU's own address.

    The two are virtual aliases of one memory, which no other fence relates.
    """
    cute.arch.fence_proxy("alias")


def store(address: Int64, words: Sequence[Int32]) -> None:
    """4, 8 or 16 bytes, relaxed at system scope."""
    # PTX has vectors of f32 only. A store does not look at the bits.
    _store("multimem.st.relaxed.sys.global", Int64(address), words, "f32")


def store_release(address: Int64, word: Int32) -> None:
    _store("multimem.st.release.sys.global", Int64(address), [word])
