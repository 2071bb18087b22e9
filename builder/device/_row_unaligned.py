"""A row that may start and end anywhere, as a body of vectors between two ends of single elements.

The body is aligned in `x`. In the other tensors it need not be, and in a column it seldom is. Those
move in aligned pairs of words, which are shifted in registers. Such a load reaches up to a pair
beyond the body, so each end is at least that long, and the load stays inside the row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import CopyUniversalOp

from ._row_geometry import rounds, vector_of
from ._row_share import Place, RowShare, check_dtype
from ._tracing import (
    VECTOR_BYTES,
    WARP,
    Number,
    choose,
    either,
    greatest,
    is_fixed,
    least,
    pure_ptx,
    when,
)

_PAIR_BYTES = 8
_FUNNEL_SHIFT = "shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};"


def _in_global(address: Int64, dtype: Any, size: int, align: int) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=align)
    return cute.make_tensor(pointer, cute.make_layout(size))


def _copy_pairs(source: cute.Tensor, target: cute.Tensor) -> None:
    atom = cute.make_copy_atom(CopyUniversalOp(), Int32, num_bits_per_copy=8 * _PAIR_BYTES)
    cute.copy(atom, source, target)


def _shift(words: Sequence[Int32], skip: Int32, dtype: Any, into: cute.Tensor) -> None:
    """Leaves out the first `skip` bytes, which are less than a pair. `into` is a pair shorter."""
    near = [choose(skip >= 4, high, low) for low, high in pairwise(words)]
    for index, (low, high) in enumerate(pairwise(near)):
        whole = dtype.width == 32
        into[index] = low if whole else pure_ptx(_FUNNEL_SHIFT, [Int32], [low, high, 8 * skip])


@dataclass
class _Body(RowShare):
    head: Int32  # the elements before it

    def of(self, row: cute.Tensor) -> RowShare:
        dtype = Float32 if row.element_type is Float32 else self.dtype
        sizes = self.vector, self.stop, self.chunks, self.slots
        return _Shifted(self.place, dtype, *sizes, self.head, row)

    def _address(self, row: cute.Tensor) -> Int64:
        if not is_fixed(row.stride[0]) or row.stride[0] != 1:
            raise ValueError(f"a row's elements must have a stride of 1, not {row.stride[0]}")
        return Int64(row.iterator.toint()) + Int64(self.head * (self.dtype.width // 8))

    def _offset(self, index: Int32) -> Int64:
        return Int64(index) * (self.vector * self.dtype.width // 8)

    def _at(self, row: cute.Tensor, index: Int32) -> cute.Tensor:
        return _in_global(self._address(row) + self._offset(index), Int32, 4, VECTOR_BYTES)

    def store(self, held: cute.Tensor, row: cute.Tensor, chunk: Number) -> None:
        check_dtype(row, self.dtype)
        # The rows of a warp must agree, since one of the two ways has shuffles.
        skewed = cute.arch.vote_any_sync(Int32(self._address(row)) & (VECTOR_BYTES - 1) != 0)
        as_in_x = partial(super().store, held, row, chunk)
        either(skewed, partial(self._store_skewed, held, row, chunk), as_in_x, None)

    def _store_skewed(self, held: cute.Tensor, row: cute.Tensor, chunk: Number) -> None:
        """A lane stores from its first aligned pair on, and so also a few bytes of the next lane.

        The first and the last lane of such a run store their vectors element by element.
        """
        start, lane, lanes = self._address(row), self.place.lane, self.place.geometry.lanes
        skip = -Int32(start) & (_PAIR_BYTES - 1)
        first, no_next = lane % WARP == 0, ((lane + 1) % WARP == 0) | (lane + 1 == lanes)
        for slot, inside in enumerate(self.inside(chunk)):
            index, own = self._index(chunk, slot), held[None, slot]
            address, last = start + self._offset(index), no_next | (index + 1 >= self._end)
            words, shifted = [own[word] for word in range(4)], cute.make_rmem_tensor(4, Int32)
            words += [cute.arch.shuffle_sync_down(word, 1) for word in words[:2]]
            _shift(words, skip, self.dtype, shifted)
            pairs = _in_global(address + Int64(skip), Int32, 4, _PAIR_BYTES)
            when(~last, partial(_copy_pairs, shifted, pairs))
            elements = _in_global(address, self.dtype, self.vector, self.dtype.width // 8)
            singly = partial(cute.basic_copy, cute.recast_tensor(own, self.dtype), elements)
            when(inside & (first | last), singly)


@dataclass
class _Shifted(_Body):
    """Reads the body of another row. Its words are shifted at their use, so that no load waits."""

    row: cute.Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self._units += 2
        self._skip = Int32(self._address(self.row)) & (_PAIR_BYTES - 1)

    def _at(self, row: cute.Tensor, index: Int32) -> cute.Tensor:
        address = (self._address(row) & -_PAIR_BYTES) + self._offset(index)
        return _in_global(address, Int32, self._units, _PAIR_BYTES)

    def _copy(self, op: Any, source: cute.Tensor, target: cute.Tensor) -> None:
        _copy_pairs(source, target)

    def contents(self, held: cute.Tensor) -> cute.TensorSSA:
        shifted = cute.make_rmem_tensor((self._units - 2, *held.shape[1:]), Int32)
        whole = cute.rank(held) > 1
        slots = [self._in_registers(each) if whole else [each] for each in (held, shifted)]
        for loaded, into in zip(*slots, strict=True):
            _shift([loaded[word] for word in range(self._units)], self._skip, self.dtype, into)
        return shifted.load()


@dataclass
class _Ends(RowShare):
    head: Int32
    body: Number  # the elements that lie between

    def _at(self, row: cute.Tensor, index: Int32) -> cute.Tensor:
        return super()._at(row, index + choose(index < self.head, 0, self.body))


def body_and_ends(place: Place, x: cute.Tensor) -> list[RowShare]:
    dtype, vector, (lanes, _, _, chunks, slots) = x.element_type, vector_of(x), place.geometry
    size, past_a_pair = dtype.width // 8, Int32(x[place.row, None].iterator.toint()) + _PAIR_BYTES
    head = (_PAIR_BYTES + (-past_a_pair & (VECTOR_BYTES - 1))) // size
    vectors = greatest(x.shape[1] - head - _PAIR_BYTES // size, 0) // vector
    singles = x.shape[1] - vectors * vector  # always fewer than a warp has lanes
    steps = 1 if is_fixed(lanes) and lanes >= WARP else rounds(singles, least(lanes, WARP))
    return [
        _Body(place, dtype, vector, vectors, chunks, slots, head),
        _Ends(place, dtype, 1, singles, steps, 1, head, vectors * vector),
    ]
