"""How the blocks of the flexible GEMM add up their parts of K."""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute

from builder.device.flow import greatest, least, repeat, when
from products import WARPGROUP

from .geometry import PARTIAL_SLAB_BYTES, Memory, Tile, divide
from .ring import Ring, shared_pointer
from .slabs import HELD, each_slab

_MESSAGE = 4  # floats


class Exchange:
    """Each block of a cluster is sent the others' sums for its share of the slabs. They go from a
    thread to the same thread there, and are added in the order of K, whichever block adds them."""

    def __init__(self, ring: Ring, tile: Tile, memory: Memory) -> None:
        self._tile, self._memory = tile, memory
        self._inbox, self._arrived = ring.start + memory.inbox, ring.spare_barrier
        self._part = cute.arch.block_idx()[1]
        self.start = self._part * memory.share
        self.stop = least(self.start + memory.share, tile.slabs)
        self._reuses_stages = memory.reuses_stages != 0
        # Blocks that share no operand start their steps before they wait for each other.
        self.waits_late = (tile.parts > 1) & (tile.sharers == 1) & ~self._reuses_stages

    def prepare(self) -> None:
        """One thread calls it."""
        slabs = greatest(self.stop - self.start, 0) * (self._tile.parts - 1) * self._tile.groups
        cute.arch.mbarrier_init(self._arrived, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(self._arrived, slabs * PARTIAL_SLAB_BYTES)

    def _messages(self, slot: Any, sender: Int32) -> list[cute.Tensor]:
        thread = cute.arch.thread_idx()[0]
        slab = (sender * self._tile.groups + (thread >> 7)) * self._memory.share + slot
        own = self._inbox + slab * PARTIAL_SLAB_BYTES + (thread & (WARPGROUP - 1)) * 4 * _MESSAGE
        addresses = (own, own + PARTIAL_SLAB_BYTES // 2)
        return [cute.make_tensor(shared_pointer(Float32, at, 16), _MESSAGE) for at in addresses]

    def add_up(self, total: cute.Tensor) -> None:
        part, parts, share = self._part, self._tile.parts, self._memory.share
        reciprocal = divide(256, share) + 1  # It divides numbers below 16 exactly.

        def send(slab: int, owner: Int32) -> None:
            block = owner * self._tile.sharers + cute.arch.block_idx()[0]
            messages = self._messages(slab - owner * share, part - Int32(part > owner))
            for half, message in enumerate(messages):
                values = (total[_MESSAGE * half + index, slab] for index in range(_MESSAGE))
                words = tuple(value.bitcast(Int32) for value in values)
                cute.arch.store_async_dsmem(message.iterator, words, self._arrived, block)

        def offer(slab: int) -> None:
            owner = (slab * reciprocal) >> 8
            when(owner != part, partial(send, slab, owner))

        def take(slab: int, sums: cute.Tensor, sender: Int32) -> None:
            for half, message in enumerate(self._messages(slab - self.start, sender)):
                values = message.load()
                for index in range(_MESSAGE):
                    sums[_MESSAGE * half + index] += values[index]

        def add(slab: int) -> None:
            earlier = cute.make_rmem_tensor(HELD, Float32)
            earlier.fill(0)
            repeat(0, part, partial(take, slab, earlier))
            total[None, slab] = earlier.load() + total[None, slab].load()
            repeat(part, parts - 1, partial(take, slab, total[None, slab]))

        when(self._reuses_stages, cute.arch.cluster_arrive_relaxed)  # The loaders only leave.
        when(self._reuses_stages | self.waits_late, cute.arch.cluster_wait)  # Every inbox is open.
        each_slab(total, 0, self._tile.slabs, offer)
        cute.arch.mbarrier_wait(self._arrived, 0)
        each_slab(total, self.start, self.stop, add)
