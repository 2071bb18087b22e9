"""The vectors of a row that belong to one thread, and how they move."""

import copy
from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, cpasync

from . import packing
from ._row_geometry import RowPlan
from ._tracing import VECTOR_BYTES, Number, choose, is_fixed, when


class RowShare:
    def __init__(self, plan: RowPlan, x: cute.Tensor) -> None:
        self.geometry = lanes, rows, blocks, self.chunks, self._slots = plan.geometry_in_kernel(x)
        self._dtype, self._vector, vectors = x.element_type, plan.vector(x), plan.vectors(x)
        # What moves: words where rows are aligned, else single elements.
        self._unit, self._units = (Int32, 4) if plan.aligned else (x.element_type, 1)
        (lane, row_in_block, _), (block, rank, _) = cute.arch.thread_idx(), cute.arch.block_idx()
        alone = is_fixed(rows) and rows == 1
        self.row = block if alone else block * rows + row_in_block
        self.exists = alone or self.row < cute.size(x, [0])
        self._thread = lane if alone else row_in_block * lanes + lane
        self._end = choose(self.exists, vectors, 0)
        in_block = self.chunks * self._slots * lanes
        self.first = lane if is_fixed(blocks) and blocks == 1 else rank * in_block + lane
        self._whole = is_fixed(vectors) and vectors == blocks * in_block

    def of_column(self, column: cute.Tensor) -> "RowShare":
        """The same elements of a vector as long as the row, which may be in f32 instead."""
        if column.element_type is not Float32 or self._dtype is Float32:
            return self
        share = copy.copy(self)
        share._dtype = Float32
        share._unit, share._units = (Int32, self._vector) if self._unit is Int32 else (Float32, 1)
        return share

    def _index(self, chunk: Number, slot: int) -> Int32:
        return self.first + (chunk * self._slots + slot) * self.geometry.lanes

    def inside(self, chunk: Number) -> list[Any]:
        """For each slot, whether its vector is in the row: a Python bool where that is known."""
        if self._whole:
            return [self.exists] * self._slots
        return [self._index(chunk, slot) < self._end for slot in range(self._slots)]

    def _in_global(self, row: cute.Tensor, chunk: Number) -> list[cute.Tensor]:
        if row.element_type is not self._dtype:
            raise TypeError(f"all of a row's tensors must be {self._dtype}, not {row.element_type}")
        vectors = cute.zipped_divide(row, cute.make_layout(self._vector))
        return [
            cute.recast_tensor(vectors[None, self._index(chunk, slot)], self._unit)
            for slot in range(self._slots)
        ]

    def _in_shared(self, stage: Number) -> list[cute.Tensor]:
        """Room for a chunk in shared memory, which no other thread touches."""
        memory = cute.arch.get_dyn_smem(self._unit, alignment=VECTOR_BYTES)
        vectors = cute.make_tensor(memory, cute.make_layout((self._units, 1 << 16)))
        threads = self.geometry.lanes * self.geometry.rows
        return [
            vectors[None, (stage * self._slots + slot) * threads + self._thread]
            for slot in range(self._slots)
        ]

    def _in_registers(self, held: cute.Tensor) -> list[cute.Tensor]:
        return [held[None, slot] for slot in range(self._slots)]

    def _move(self, op: Any, chunk: Number, sources: list[Any], targets: list[Any]) -> None:
        bits = min(self._vector * self._dtype.width, 8 * VECTOR_BYTES)
        atom = cute.make_copy_atom(op, self._unit, num_bits_per_copy=bits)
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

    def load(self, row: cute.Tensor, chunk: Number, held: cute.Tensor) -> cute.Tensor:
        self._move(CopyUniversalOp(), chunk, self._in_global(row, chunk), self._in_registers(held))
        return held

    def store(self, held: cute.Tensor, row: cute.Tensor, chunk: Number) -> None:
        self._move(CopyUniversalOp(), chunk, self._in_registers(held), self._in_global(row, chunk))

    def fetch(self, row: cute.Tensor, chunk: Number, stage: Number, cached: bool = False) -> None:
        """Straight to a stage of shared memory, as one `cp.async` group."""
        op = cpasync.CopyG2SOp(LoadCacheMode.ALWAYS if cached else LoadCacheMode.GLOBAL)
        self._move(op, chunk, self._in_global(row, chunk), self._in_shared(stage))
        cute.arch.cp_async_commit_group()

    def prefetch(self, row: cute.Tensor, chunk: Number) -> None:
        for inside, vector in zip(self.inside(chunk), self._in_global(row, chunk), strict=True):
            when(inside, partial(cute.arch.prefetch, vector.iterator, cache_level="L2"))

    def to_shared(self, held: cute.Tensor, chunk: Number, stage: Number) -> None:
        self._move(CopyUniversalOp(), chunk, self._in_registers(held), self._in_shared(stage))

    def from_shared(self, stage: Number, chunk: Number, held: cute.Tensor) -> cute.Tensor:
        self._move(CopyUniversalOp(), chunk, self._in_shared(stage), self._in_registers(held))
        return held
