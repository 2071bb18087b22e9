"""How the rows of a matrix are divided among threads, blocks and clusters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import cute

from . import pdl
from ._tracing import (
    VECTOR_BYTES,
    WARP,
    Number,
    ceil_div,
    choose,
    is_fixed,
    is_hopper_or_later,
    power_of_two_above,
)

_SINGLE_ELEMENTS = 16  # in a thread's chunk, where rows are not aligned for vectors


class Geometry(NamedTuple):
    lanes: Number  # the threads of one block that share a row
    rows: Number  # in a block
    blocks: Number  # in a cluster, which shares a row


@dataclass(frozen=True)
class RowPlan:
    """A thread takes its part of a row in chunks of `slots` vectors, and holds the first chunk in
    registers. With `rewrites`, the others wait in shared memory if they fit, or are read twice."""

    threads: int = 256
    aligned: bool = True
    rewrites: bool = True
    slots: int = 4
    block_bytes: int = 64 << 10  # of a row, above which a cluster shares it
    narrow_threads: int = 128
    load_hint: Any = ()
    store_hint: Any = ()
    late_columns: bool = False
    resident: int = 0

    def vector(self, matrix: cute.Tensor) -> int:
        return VECTOR_BYTES * 8 // matrix.element_type.width if self.aligned else 1

    def vectors(self, matrix: cute.Tensor) -> Number:
        return matrix.shape[1] // self.vector(matrix)

    def geometry(self, matrix: cute.Tensor) -> Geometry:
        lanes = power_of_two_above(ceil_div(self.vectors(matrix), self._most_slots), self.threads)
        block_columns = self.block_bytes * 8 // matrix.element_type.width
        most_blocks = 16 if is_hopper_or_later() else 1
        blocks = power_of_two_above(ceil_div(matrix.shape[1], block_columns), most_blocks)
        return Geometry(lanes, choose(lanes > WARP, 1, self.narrow_threads // lanes), blocks)

    def geometry_in_kernel(self, matrix: cute.Tensor) -> Geometry:
        if is_fixed(matrix.shape[1]):
            return self.geometry(matrix)
        lanes, rows, _ = cute.arch.block_dim()
        return Geometry(lanes, rows, cute.arch.grid_dim()[1] if is_hopper_or_later() else 1)

    @property
    def _most_slots(self) -> int:
        return self.slots if self.aligned else _SINGLE_ELEMENTS

    def chunk_slots(self, matrix: cute.Tensor, geometry: Geometry) -> int:
        needed = is_fixed(matrix.shape[1]) and ceil_div(self.vectors(matrix), geometry.lanes)
        return min(self._most_slots, needed or self._most_slots)

    def shared_bytes(self, matrix: cute.Tensor, geometry: Geometry) -> Number:
        if not (self.rewrites and self.aligned):
            return 0
        chunk = self.chunk_slots(matrix, geometry) * geometry.lanes
        later_chunks = ceil_div(self.vectors(matrix), chunk * geometry.blocks) - 1
        # Under 100 KB, which every GPU from sm_80 on allows.
        fits = later_chunks * chunk <= (96 << 10) // VECTOR_BYTES
        return choose(fits, later_chunks * chunk, 0) * VECTOR_BYTES

    def launch_options(self, matrix: cute.Tensor) -> dict[str, Any]:
        lanes, rows, blocks = geometry = self.geometry(matrix)
        options = {
            "grid": (ceil_div(matrix.shape[0], rows), blocks, 1),
            "block": (lanes, rows, 1),
            "smem": self.shared_bytes(matrix, geometry),
            "use_pdl": pdl.available(),
        }
        if not is_fixed(lanes):
            options["max_number_threads"] = (max(self.threads, self.narrow_threads), 1, 1)
        if self.resident:
            options['min_blocks_per_mp'] = self.resident // (lanes * rows if is_fixed(lanes) else self.threads)
        if not is_fixed(blocks) or blocks > 1:
            options["cluster"] = (1, blocks, 1)
        return options
