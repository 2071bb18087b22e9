"""The vectors of a row that belong to one thread, and how they move."""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute

from . import packing
from ._row_geometry import RowPlan
from ._tracing import VECTOR_BYTES, Number, ceil_div, choose, is_fixed, when


class RowShare:
    def __init__(self, plan: RowPlan, x: cute.Tensor) -> None:
        self._plan = plan
        self.geometry = lanes, rows, blocks = plan.geometry_in_kernel(x)
        self._vector, self._slots = plan.vector(x), plan.chunk_slots(x, self.geometry)
        self._dtype, self._vectors = x.element_type, plan.vectors(x)
        # What moves: words where rows are aligned, else single elements.
        self._unit, self._units = (Int32, 4) if plan.aligned else (x.element_type, 1)
        self._lane, row_in_block, _ = cute.arch.thread_idx()
        block, rank, _ = cute.arch.block_idx()
        alone = is_fixed(rows) and rows == 1
        self.row = block if alone else block * rows + row_in_block
        self.exists = alone or self.row < x.shape[0]
        self.first = self._lane + (0 if is_fixed(blocks) and blocks == 1 else rank * lanes)
        self._step = lanes * blocks
        self._end = choose(self.exists, self._vectors, 0)
        self.chunks = ceil_div(self._vectors, self._step * self._slots)

    def _index(self, chunk: Number, slot: int) -> Int32:
        return (chunk * self._slots + slot) * self._step + self.first

    def inside(self, chunk: Number) -> list[Any]:
        """For each slot, whether its vector is in the row: a Python bool where that is known."""
        latest = chunk if is_fixed(chunk) else self.chunks - 1
        found = []
        for slot in range(self._slots):
            always = is_fixed(self._vectors) and (
                (latest * self._slots + slot + 1) * self._step <= self._vectors
            )
            found.append(self.exists if always else self._index(chunk, slot) < self._end)
        return found

    def _in_global(self, row: cute.Tensor, chunk: Number) -> list[cute.Tensor]:
        vectors = cute.zipped_divide(row, cute.make_layout(self._vector))
        return [
            cute.recast_tensor(vectors[None, self._index(chunk, slot)], self._unit)
            for slot in range(self._slots)
        ]

    def _on_shelf(self, chunk: Number) -> list[cute.Tensor]:
        """A later chunk's place in shared memory, which no other thread touches."""
        memory = cute.arch.get_dyn_smem(self._unit, alignment=VECTOR_BYTES)
        shelf = cute.make_tensor(memory, cute.make_layout((self._units, 1 << 16)))
        return [
            shelf[None, ((chunk - 1) * self._slots + slot) * self.geometry.lanes + self._lane]
            for slot in range(self._slots)
        ]

    def _in_registers(self, held: cute.Tensor) -> list[cute.Tensor]:
        return [held[None, slot] for slot in range(self._slots)]

    def _move(self, op: Any, chunk: Number, sources: list[Any], targets: list[Any], hints: Any = ()) -> None:
        bits = self._vector * self._dtype.width
        atom = cute.make_copy_atom(op, self._unit, num_bits_per_copy=bits, **dict(hints))
        for inside, source, target in zip(self.inside(chunk), sources, targets, strict=True):
            when(inside, partial(cute.copy, atom, source, target))

    def fragment(self, padding: float = 0.0) -> cute.Tensor:
        held = cute.make_rmem_tensor((self._units, self._slots), self._unit)
        self.put(cute.full((self._vector, self._slots), padding, Float32), held)
        return held

    def put(self, values: cute.TensorSSA, held: cute.Tensor) -> None:
        in_words = self._unit is Int32
        held.store(packing.pack(values, self._dtype) if in_words else values.to(self._dtype))

    def values(self, held: cute.Tensor) -> cute.TensorSSA:
        in_words = self._unit is Int32
        return packing.unpack(held.load(), self._dtype) if in_words else held.load().to(Float32)

    def load(self, row: cute.Tensor, chunk: Number, held: cute.Tensor, once: bool = True) -> cute.Tensor:
        sources = self._in_global(row, chunk)
        self._move(cute.nvgpu.CopyG2ROp(), chunk, sources, self._in_registers(held), self._plan.load_hint if once else ())
        return held

    def store(self, held: cute.Tensor, row: cute.Tensor, chunk: Number) -> None:
        targets = self._in_global(row, chunk)
        self._move(cute.nvgpu.CopyR2GOp(), chunk, self._in_registers(held), targets, self._plan.store_hint)

    def fetch_to_shelf(self, row: cute.Tensor, chunk: Number) -> None:
        op = cute.nvgpu.cpasync.CopyG2SOp(cache_mode=cute.nvgpu.LoadCacheMode.GLOBAL)
        self._move(op, chunk, self._in_global(row, chunk), self._on_shelf(chunk))

    def shelve(self, held: cute.Tensor, chunk: Number) -> None:
        op = cute.nvgpu.CopyUniversalOp()
        self._move(op, chunk, self._in_registers(held), self._on_shelf(chunk))

    def unshelve(self, chunk: Number, held: cute.Tensor) -> None:
        op = cute.nvgpu.CopyUniversalOp()
        self._move(op, chunk, self._on_shelf(chunk), self._in_registers(held))
