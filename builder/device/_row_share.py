"""The vectors of a row that belong to one thread, and how they move."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, cpasync

from . import packing
from ._row_geometry import RowPlan
from ._tracing import VECTOR_BYTES, Number, choose, is_fixed, when


class Place:
    """Where a thread stands in the launch, in one of its turns."""

    def __init__(self, plan: RowPlan, x: cute.Tensor, turn: Number) -> None:
        self.geometry = lanes, rows, blocks, _, _ = plan.geometry_in_kernel(x)
        (lane, row_in_block, _), (block, rank, _) = cute.arch.thread_idx(), cute.arch.block_idx()
        if not is_fixed(turn):  # Or every address is worked out before the loop, and kept.
            move = "mov.b32 {$w0}, {$r0};"
            lane = cute.arch.inline_ptx(move, write_only_types=[Int32], read_only_args=[lane])
        self.turn, self.turns = turn, plan.turns_for(self.geometry)
        self.lane, self.rank = lane, 0 if is_fixed(blocks) and blocks == 1 else rank
        alone = is_fixed(rows) and rows == 1
        self.thread = lane if alone else row_in_block * lanes + lane
        self.row = block if alone else (block * self.turns + turn) * rows + row_in_block
        self.exists = alone or self.row < cute.size(x, [0])


def check_dtype(tensor: cute.Tensor, dtype: Any) -> None:
    if tensor.element_type is not dtype:
        raise TypeError(f"all of a row's tensors must be {dtype}, not {tensor.element_type}")


@dataclass
class RowShare:
    """Of a row's vectors from `start` to `stop`, which are aligned in every tensor."""

    place: Place
    dtype: Any
    vector: int  # its elements
    stop: Number
    chunks: Number
    slots: int
    start: Number = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        place, (lanes, _, blocks, _, _) = self.place, self.place.geometry
        # What moves: words, or else single elements.
        self._unit = self.dtype if self.vector == 1 else Int32
        self._units = self.vector * self.dtype.width // self._unit.width
        in_block = self.chunks * self.slots * lanes
        self._first = self.start + place.rank * in_block + place.lane
        self._end = choose(place.exists, self.stop, 0)
        count = self.stop - self.start
        self._whole = is_fixed(count, blocks, in_block) and count == blocks * in_block

    def of(self, row: cute.Tensor) -> "RowShare":
        """The share that reads the same elements of another row, which may be in f32 instead."""
        return replace(self, dtype=Float32) if row.element_type is Float32 else self

    def _index(self, chunk: Number, slot: int) -> Int32:
        return self._first + (chunk * self.slots + slot) * self.place.geometry.lanes

    def inside(self, chunk: Number) -> list[Any]:
        """For each slot, whether its vector is in the row: a Python bool where that is known."""
        if self._whole:
            return [self.place.exists] * self.slots
        return [self._index(chunk, slot) < self._end for slot in range(self.slots)]

    def _at(self, row: cute.Tensor, index: Int32) -> cute.Tensor:
        vectors = cute.zipped_divide(row, cute.make_layout(self.vector))
        return cute.recast_tensor(vectors[None, index], self._unit)

    def _in_row(self, row: cute.Tensor, chunk: Number) -> list[cute.Tensor]:
        check_dtype(row, self.dtype)
        return [self._at(row, self._index(chunk, slot)) for slot in range(self.slots)]

    def _in_shared(self, stage: Number) -> list[cute.Tensor]:
        """Room for a chunk in shared memory, which no other thread touches."""
        memory = cute.arch.get_dyn_smem(self._unit, alignment=VECTOR_BYTES)
        vectors = cute.make_tensor(memory, cute.make_layout((self._units, 1 << 16)))
        threads = self.place.geometry.lanes * self.place.geometry.rows
        return [
            vectors[None, (stage * self.slots + slot) * threads + self.place.thread]
            for slot in range(self.slots)
        ]

    def _in_registers(self, held: cute.Tensor) -> list[cute.Tensor]:
        return [held[None, slot] for slot in range(self.slots)]

    def _copy(self, op: Any, source: cute.Tensor, target: cute.Tensor) -> None:
        bits = min(self.vector * self.dtype.width, 8 * VECTOR_BYTES)
        cute.copy(cute.make_copy_atom(op, self._unit, num_bits_per_copy=bits), source, target)

    def _move(self, op: Any, chunk: Number, sources: list[Any], targets: list[Any]) -> None:
        for inside, source, target in zip(self.inside(chunk), sources, targets, strict=True):
            when(inside, partial(self._copy, op, source, target))

    def fragment(self, padding: float = 0.0) -> cute.Tensor:
        held = cute.make_rmem_tensor((self._units, self.slots), self._unit)
        elements = self._units * self._unit.width // self.dtype.width
        self.put(cute.full((elements, self.slots), padding, Float32), held)
        return held

    def put(self, values: cute.TensorSSA, held: cute.Tensor) -> None:
        in_words = self._unit is Int32
        held.store(packing.pack(values, self.dtype) if in_words else values.to(self.dtype))

    def contents(self, held: cute.Tensor) -> cute.TensorSSA:
        return held.load()

    def values(self, held: cute.Tensor) -> cute.TensorSSA:
        contents, in_words = self.contents(held), self._unit is Int32
        return packing.unpack(contents, self.dtype) if in_words else contents.to(Float32)

    def load(self, row: cute.Tensor, chunk: Number, held: cute.Tensor) -> cute.Tensor:
        self._move(CopyUniversalOp(), chunk, self._in_row(row, chunk), self._in_registers(held))
        return held

    def store(self, held: cute.Tensor, row: cute.Tensor, chunk: Number) -> None:
        self._move(CopyUniversalOp(), chunk, self._in_registers(held), self._in_row(row, chunk))

    def fetch(self, row: cute.Tensor, chunk: Number, stage: Number, cached: bool = False) -> None:
        """Straight to a stage of shared memory, as one `cp.async` group."""
        op = cpasync.CopyG2SOp(LoadCacheMode.ALWAYS if cached else LoadCacheMode.GLOBAL)
        self._move(op, chunk, self._in_row(row, chunk), self._in_shared(stage))
        cute.arch.cp_async_commit_group()

    def prefetch(self, row: cute.Tensor, chunk: Number) -> None:
        for inside, vector in zip(self.inside(chunk), self._in_row(row, chunk), strict=True):
            when(inside, partial(cute.arch.prefetch, vector.iterator, cache_level="L2"))

    def to_shared(self, held: cute.Tensor, chunk: Number, stage: Number) -> None:
        self._move(CopyUniversalOp(), chunk, self._in_registers(held), self._in_shared(stage))

    def from_shared(self, stage: Number, chunk: Number, held: cute.Tensor) -> cute.Tensor:
        self._move(CopyUniversalOp(), chunk, self._in_shared(stage), self._in_registers(held))
        return held
