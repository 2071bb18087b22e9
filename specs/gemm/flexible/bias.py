"""A tile's bias, which is read before the products and added slab by slab after them."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from builder.device import words
from builder.device.flow import choose, either, least
from products import WARP

from .geometry import MOST_SLABS, SLAB
from .slabs import HELD, each_slab


class Bias:
    """A word holds two columns. If the tile is swapped, a thread needs only two words. If not,
    the lanes of each warp hold all of them in turn, and pass them round."""

    def __init__(self, bias: cute.Tensor, column: Int32, swapped: Any) -> None:
        self._dtype, self._swapped = bias.element_type, swapped
        pairs, thread = cute.recast_tensor(bias, Int32), cute.arch.thread_idx()[0]
        self._lane = thread & (WARP - 1)
        first = (column >> 1) + choose(swapped, (thread >> 5) * 8 + (self._lane >> 3), self._lane)
        step, last = choose(swapped, 4, WARP), cute.size(pairs) - 1
        count = 2 if swapped is True else MOST_SLABS * SLAB // (2 * WARP)
        self._words = [pairs[least(first + index * step, last)] for index in range(count)]

    def add_to(self, total: cute.Tensor, start: Int32, stop: Int32) -> None:
        def if_swapped() -> None:
            halves, odd = words.to_floats(self._words[:2], self._dtype), self._lane & 4 != 0
            own = [Float32(cutlass.select_(odd, halves[at + 1], halves[at])) for at in (0, 2)]
            addends = _fragment(own[index // 2 % 2] for index in range(HELD))
            each_slab(total, start, stop, lambda slab: add(slab, addends))

        def if_not(slab: int) -> None:
            holder, first = divmod(slab * SLAB // 2, WARP)
            lanes = (first + 4 * octet + (self._lane & 3) for octet in (0, 1))
            passed = [cute.arch.shuffle_sync(self._words[holder], lane) for lane in lanes]
            halves = words.to_floats(passed, self._dtype)
            add(slab, _fragment(halves[index // 4 * 2 + index % 2] for index in range(HELD)))

        def add(slab: int, addends: cute.TensorSSA) -> None:
            total[None, slab] = total[None, slab].load() + addends

        either(self._swapped, if_swapped, partial(each_slab, total, start, stop, if_not), None)


def _fragment(values: Iterable[Float32]) -> cute.TensorSSA:
    held = cute.make_rmem_tensor(HELD, Float32)
    for index, value in enumerate(values):
        held[index] = value
    return held.load()
