"""A collective's deadline, and its call number: in device memory, so that a graph can replay it.

The state is four words: the next call's number, the running call's, the ranks that have gone
missing, and a count of blocks. No kernel writes the number that its own blocks read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from . import multimem, words
from ._tracing import choose, when

__all__ = ["Call", "Link", "guess_number", "reached_by"]

_NEXT, _RUNNING, _MISSING, _BLOCKS = range(4)
_LONG_WAIT = 1_000_000  # nanoseconds
_MOST_RANKS = 16


class Link(NamedTuple):
    """A kernel argument."""

    state: cute.Tensor  # i32[4], in this rank's memory
    alarm: cute.Pointer  # i32[16] of host memory, where each missing rank's word is set
    timeout: Int64  # nanoseconds
    rank: Int32


class _MulticastLink(Link):
    """The same fields. Its type tells `Call` that what it awaits was written through an alias."""


def reached_by(transport: str, link: Link) -> Link:
    """The link that a host function gives to a kernel which awaits stores of this transport."""
    return _MulticastLink(*link) if transport == "multicast" else link


def guess_number(link: Link) -> Int32:
    """For `Call`, before the PDL wait. It is some call's number, and nearly always this one's."""
    return words.load_volatile(words.address_of(link.state, _NEXT), 1)[0]


def _is_first_thread() -> Boolean:
    (x, y, z), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    return (x | y | z | thread) == 0


def _leads_last_block() -> Boolean:
    (x, y, z), (width, height, depth) = cute.arch.block_idx(), cute.arch.grid_dim()
    return (x + y + z == width + height + depth - 3) & (cute.arch.thread_idx()[0] == 0)


@cute.jit
def _keep_looking(look: Callable[[], Int32], missing: Int32, link: Link) -> tuple[Int32, Boolean]:
    """The ranks that are still missing, and whether an earlier block had given up on the call."""
    start, in_time, given_up = cute.arch.globaltimer(), Boolean(True), Boolean(False)
    asked = Boolean(False)
    while missing != 0 and in_time and not given_up:
        # The clock first: a process that was put to sleep still gets one more look.
        waited = cute.arch.globaltimer() - start
        in_time = waited < link.timeout
        if waited > _LONG_WAIT and not asked:  # `sound` came through L1, and may have missed this.
            asked = Boolean(True)
            given_up = words.load_volatile(words.address_of(link.state, _MISSING), 1)[0] != 0
        missing = look()
    return missing, given_up


@cute.jit
def _await(look: Callable[[], Int32], missing: Int32, link: Link, sound: Boolean) -> Int32:
    if missing != 0 and sound:
        missing, given_up = _keep_looking(look, missing, link)
        if missing != 0 and not given_up:
            cute.arch.atomic_or(link.state.iterator + _MISSING, missing)
            for rank in cutlass.range(_MOST_RANKS, unroll=1):
                if missing >> rank & 1 != 0:
                    words.store_volatile((link.alarm + rank).toint(), [1])
    return missing


class Call:
    """Made after the PDL wait. The kernels up to the one that announces a call say `opens`."""

    def __init__(self, link: Link, opens: bool = False, guess: Int32 | None = None) -> None:
        self._link, self._guess, self.rank = link, guess, link.rank
        # Through L1, or all warps of the grid would queue for one line of L2.
        state = words.load_pinned(words.address_of(link.state))
        self.number = state[_NEXT if opens else _RUNNING]
        # A rank that has given up must send nothing: it no longer waits, and would overrun a peer.
        self.sound = state[_MISSING] == 0

    def _write(self, word: int, value: Any) -> None:
        words.store_pinned(words.address_of(self._link.state, word), [value])

    def announce(self) -> None:
        """Hands the number on to the call's later kernels."""
        when(_is_first_thread(), lambda: self._write(_RUNNING, self.number))

    def close(self, period: int | None = None) -> None:
        """Moves on to the next number: modulo `period`, or else modulo 2**32."""
        following = self.number + 1 if period is None else (self.number + 1) % period
        # The last block, so that the others have nearly always made their guesses by then.
        when(_leads_last_block(), lambda: self._write(_NEXT, following))

    def await_ranks(self, look: Callable[[], Int32]) -> Boolean:
        """Repeats `look`, which gives a mask of missing ranks, until that is 0 or time is up.

        Then it sounds the alarm. The result says whether what `look` read can be used.
        """
        return self._await_after(look(), look)

    def await_slots(self, look: Callable[[Int32], Int32]) -> Boolean:
        """The same, for a `look` that takes a call's number.

        With a guess, the first look need not wait for the number to be loaded. If the guess was
        wrong, that look is thrown away.
        """
        if self._guess is None:
            missing = look(self.number)
        else:
            missing = look(self._guess) | choose(self._guess == self.number, 0, 1)
        return self._await_after(missing, lambda: look(self.number))

    def _await_after(self, missing: Int32, look: Callable[[], Int32]) -> Boolean:
        arrived = self.sound & (_await(look, missing, self._link, self.sound) == 0)
        if isinstance(self._link, _MulticastLink):
            multimem.fence()
        return arrived

    def when_grid_has_stored(self, action: Callable[[], None]) -> None:
        """All threads call it. One runs `action`, after every thread's earlier stores.

        A release that `action` makes covers those stores too, at whatever scope it has.
        """
        x, y, z = cute.arch.grid_dim()

        def finish() -> None:
            self._write(_BLOCKS, 0)
            action()

        def arrive() -> None:
            counter = self._link.state.iterator + _BLOCKS
            before = cute.arch.atomic_add(counter, Int32(1), sem="acq_rel", scope="gpu")
            when(before == x * y * z - 1, finish)

        cute.arch.barrier()
        when(cute.arch.thread_idx()[0] == 0, arrive)
