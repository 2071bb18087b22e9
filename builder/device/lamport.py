"""Mailboxes whose bf16 data is its own signal: an empty slot holds a pattern made of -0.

A mailbox is a tensor (generation, source, token, column). Its slots are fragments of 16 bytes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import BFloat16, Boolean, Int32, Int64, cute

from . import words
from ._tracing import Number, choose, pure_ptx
from .epochs import Call
from .words import Words

__all__ = [
    "HALF",
    "WORD",
    "is_ready",
    "offset_in",
    "receive",
    "restore",
    "total",
    "without_negative_zeros",
]

_NOT_A_NUMBER = 0x7FFF7FFF


@dataclass(frozen=True)
class Sentinel:
    word: int
    least: str  # The pattern is the least value of this integer type.


HALF = Sentinel(-0x7FFF8000, "s16x2")  # 0x80008000: a fragment is not ready while any half is -0
WORD = Sentinel(-0x80000000, "s32")  # 0x80000000: the same for any whole word


def without_negative_zeros(fragment: Sequence[Int32]) -> Words:
    """Each -0 as +0, and all other bits as they are. What is sent must go through this."""
    return tuple(
        choose(word & 0xFFFF == 0x8000, 0, word & 0xFFFF)
        | choose(word & -0x10000 == WORD.word, 0, word & -0x10000)
        for word in fragment
    )


def is_ready(fragment: Sequence[Int32], sentinel: Sentinel) -> Boolean:
    """On integer bits: a test of floats would take a negative subnormal for -0."""

    def least(a: Int32, b: Int32) -> Int32:
        code = f"min.{sentinel.least} {{$w0}}, {{$r0}}, {{$r1}};"
        return pure_ptx(code, [Int32], [a, b])

    word = functools.reduce(least, fragment)
    if sentinel is WORD:
        return word != WORD.word
    return (word & 0xFFFF != 0x8000) & (word & -0x10000 != WORD.word)


def offset_in(
    mailbox: cute.Tensor, call: Call, source: Number, token: Number, column: Number
) -> Int64:
    """In bytes, and so the same in every rank's copy."""
    return words.address_of(mailbox, call.number, source, token, column) - words.address_of(mailbox)


def _slots(mailbox: cute.Tensor, number: Int32, token: Number, column: Number) -> list[Int64]:
    sources = range(mailbox.shape[1])
    return [words.address_of(mailbox, number, source, token, column) for source in sources]


def receive(
    mailbox: cute.Tensor,
    call: Call,
    token: Number,
    column: Number,
    sentinel: Sentinel,
    sender: Number = 0,
) -> tuple[list[Words], Boolean]:
    """Each source's fragment, and whether all came in time; if not, the first is NaN.

    `sender` is the rank that writes the first source, for the alarm to name.
    """
    sources = mailbox.shape[1]
    held = cute.make_rmem_tensor((4, sources), Int32)

    def look(number: Int32) -> Int32:
        missing: Any = 0
        slots = _slots(mailbox, number, token, column)
        for source, fragment in enumerate([words.load_volatile(slot) for slot in slots]):
            for index, word in enumerate(fragment):
                held[index, source] = word
            missing |= choose(is_ready(fragment, sentinel), 0, 1 << source)
        return missing << sender

    arrived = call.await_slots(look)
    fragments = [tuple(held[index, source] for index in range(4)) for source in range(sources)]
    # One NaN source spoils a sum, and the others then need no instruction.
    fragments[0] = tuple(choose(arrived, word, _NOT_A_NUMBER) for word in fragments[0])
    return fragments, arrived


def restore(
    mailbox: cute.Tensor, call: Call, token: Number, column: Number, sentinel: Sentinel
) -> None:
    """Empties the slots that `receive` has read."""
    for slot in _slots(mailbox, call.number, token, column):
        words.store_pinned(slot, [Int32(sentinel.word)] * 4)


def total(fragments: Sequence[Words]) -> cute.TensorSSA:
    """In f32 and in the order of the ranks, so that every rank gets the same bits."""
    return functools.reduce(
        lambda a, b: a + b, [words.to_floats(fragment, BFloat16) for fragment in fragments]
    )
