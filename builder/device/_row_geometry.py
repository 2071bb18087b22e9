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
    greatest,
    is_fixed,
    is_hopper_or_later,
    largest_cluster,
    least,
    power_of_two_above,
)

FORMS = ("packed", "narrow", "wide", "odd", "unaligned", "one_block")
_NARROW_VECTORS = 1024
_SHARED_BLOCK = 128  # threads, where it has several rows
_VECTORS_FOR_A_BLOCK = 160  # An H200 moves fewer in less time than it takes to start one.
_FEW_ROWS, _SOME_ROWS = 64, 128  # Rows that cannot fill the GPU are spread over more blocks.
_ROWS_FOR_A_WARP_EACH = 1024
_HELD_VECTORS = 4096  # of an unaligned row, in one block: 64 KiB, which every GPU has room for


class Geometry(NamedTuple):
    lanes: Number  # the threads of one block that share a row
    rows: Number  # in a block, at one time
    blocks: Number  # in a cluster, which shares a row
    chunks: Number  # for each thread
    slots: int  # vectors in a chunk


def vector_of(matrix: cute.Tensor) -> int:
    return int(VECTOR_BYTES * 8 // matrix.element_type.width)


def rounds(count: Number, lanes: Number) -> Number:
    """In which `lanes`, a power of two, take `count` things. A kernel is slow to divide."""
    if is_fixed(lanes):
        return ceil_div(count, lanes)
    return (count + lanes - 1) >> cute.arch.popc(lanes - 1)


@dataclass(frozen=True)
class RowPlan:
    """A thread takes its share of a row in chunks of a few vectors, the first into registers.

    A narrow row, of up to 16 KiB, is one chunk for each of up to `threads` threads. A wide one has
    a cluster. If it is rewritten, its later chunks wait in shared memory, or before sm_90 are read
    twice. An "odd" row is as a narrow one, and an "unaligned" row as a wide one, but they may start
    and end anywhere. So may a "one_block" row, which is read twice, has no cluster, and so fits
    every GPU. Short "packed" rows have no gaps between them, and a block moves many as one piece.

    `wide_block` sets a block's threads, the vectors in a chunk, and the chunks to aim for.
    `turns` is the most packed rows that a thread takes, one after another, and `packed_chunks` the
    most vectors that it should have of one. `fewest_lanes` share a narrow row of 256 bytes or more.
    """

    form: str
    threads: int = 256
    rewrites: bool = True
    wide_block: tuple[int, int, int] | None = None
    turns: int = 1
    packed_chunks: int | None = None
    fewest_lanes: int = 4

    def __post_init__(self) -> None:
        if self.form not in FORMS or self.threads not in (128, 256):
            raise ValueError(
                f"form must be one of {FORMS} and threads 128 or 256, but got {self.form!r} and "
                f"{self.threads}"
            )

    @property
    def aligned(self) -> bool:
        return self.form in ("narrow", "wide")

    @property
    def _keeps_chunks(self) -> bool:
        return self.form in ("wide", "unaligned") and self.rewrites and is_hopper_or_later()

    def chunks_in_shared(self, geometry: Geometry) -> Any:
        """An unaligned row may have any width, so for it this is known only at run time."""
        if self._keeps_chunks and not self.aligned:
            return geometry.chunks * geometry.slots * geometry.lanes <= _HELD_VECTORS
        return self._keeps_chunks

    def columns_in_shared(self, *tensors: cute.Tensor | None) -> bool:
        """Unpacked in registers, 16-bit ones would leave room for too few blocks."""
        widths = {tensor.element_type.width for tensor in tensors if tensor is not None}
        return self.form == "narrow" and widths == {16}

    def vectors(self, matrix: cute.Tensor) -> Number:
        """The most that any row has."""
        width, vector = matrix.shape[1], vector_of(matrix)
        if not self.aligned:  # Unless it is packed, a row's two ends take half a vector each.
            return greatest(width // vector - (self.form != "packed"), 1)
        if is_fixed(width) and width % vector:
            raise ValueError(
                f"a {self.form} row needs a multiple of {vector} elements, but has {width}. "
                "Use the form 'unaligned'"
            )
        return width // vector

    def _packed(self, matrix: cute.Tensor) -> Geometry:
        vectors, width, vector = self.vectors(matrix), matrix.shape[1], vector_of(matrix)
        # Smaller tiles stream better, but cost more instructions.
        chunks = self.packed_chunks or (8 if vector == 8 else 4)
        # Rows that are a power of two apart start in the same banks, so a warp takes fewer of them.
        for_banks = least((width & -width) // (2 * vector), 4)
        needed = greatest(ceil_div(vectors, chunks), for_banks)
        lanes = power_of_two_above(needed, _SHARED_BLOCK // 8)
        return Geometry(lanes, _SHARED_BLOCK // lanes, 1, ceil_div(vectors, lanes), 1)

    def _narrow(self, matrix: cute.Tensor) -> Geometry:
        vectors, slots = self.vectors(matrix), _NARROW_VECTORS // self.threads
        if not self.aligned:  # The lanes also share the single elements at the row's ends.
            fewest = choose(cute.size(matrix, [0]) <= _ROWS_FOR_A_WARP_EACH, WARP, 8)
        else:  # With fewer lanes to a row, one store would touch too many lines of memory.
            enough = WARP if is_fixed(vectors) else choose(vectors < 16, 4, self.fewest_lanes)
            fewest = least(vectors // 2, enough) if self.rewrites else 1
        needed = greatest(ceil_div(vectors, slots), fewest)
        many = needed > WARP
        lanes = choose(many, ceil_div(needed, WARP) * WARP, power_of_two_above(needed, WARP))
        if is_fixed(vectors, lanes):
            slots = ceil_div(vectors, lanes)
        alone = many if is_fixed(vectors) else many & (vectors >= _VECTORS_FOR_A_BLOCK)
        return Geometry(lanes, choose(alone, 1, _SHARED_BLOCK // lanes), 1, 1, slots)

    def _wide_block(self, matrix: cute.Tensor) -> tuple[int, int, int]:
        """Lanes, slots and the chunks that a thread should have, as measured best on an H100."""
        if self.wide_block:
            return self.wide_block
        vectors = self.vectors(matrix)
        if self.rewrites and not self.aligned:  # Shifted columns take more registers.
            return self.threads, 2, 3
        if not self._keeps_chunks:
            return (self.threads, 8, 1) if is_fixed(vectors) else (self.threads, 4, 4)
        # Small blocks leave an SM's registers to more rows, and so keep more of them in flight.
        if not is_fixed(vectors):
            return 128, 4, 3
        # A later chunk waits for its columns, so a row has one if the largest cluster can hold it.
        return 128 if vectors <= 8192 else 256 if vectors <= 16384 else 512, 4, 1

    def _wide(self, matrix: cute.Tensor) -> Geometry:
        (lanes, slots, wanted), vectors = self._wide_block(matrix), self.vectors(matrix)
        pieces = ceil_div(vectors, slots * lanes)
        if self.form == "one_block" or not is_hopper_or_later():
            return Geometry(lanes, 1, 1, pieces, slots)
        if not is_fixed(vectors):
            rows = cute.size(matrix, [0])
            for_some_rows = least(wanted, choose(rows <= _FEW_ROWS, 1, 2))
            wanted = choose(rows <= _SOME_ROWS, for_some_rows, wanted)
        # Rounded down: a second block that is half empty is worse than one more chunk.
        most = least(choose(pieces < wanted, 1, pieces // wanted), largest_cluster())
        chunks = ceil_div(pieces, most)
        return Geometry(lanes, 1, ceil_div(pieces, chunks), chunks, slots)

    def geometry(self, matrix: cute.Tensor) -> Geometry:
        if self.form == "packed":
            return self._packed(matrix)
        return self._narrow(matrix) if self.form in ("narrow", "odd") else self._wide(matrix)

    def geometry_in_kernel(self, matrix: cute.Tensor) -> Geometry:
        """The same, but read from the launch where that is cheaper than working it out."""
        geometry = self.geometry(matrix)
        if not is_fixed(geometry.lanes):
            lanes, rows, _ = cute.arch.block_dim()
            chunks = rounds(self.vectors(matrix), lanes) if self.form == "packed" else 1
            return geometry._replace(lanes=lanes, rows=rows, chunks=chunks)
        if not is_fixed(geometry.blocks):
            blocks = cute.arch.grid_dim()[1]
            chunks = ceil_div(self.vectors(matrix), blocks * geometry.slots * geometry.lanes)
            return geometry._replace(blocks=blocks, chunks=chunks)
        return geometry

    def turns_for(self, geometry: Geometry) -> Number:
        """Only the shortest rows need turns, to pay for what a block does once."""
        turns: Number = 1
        for chunks in range(self.turns // 2 if self.form == "packed" else 0, 0, -1):
            turns = choose(geometry.chunks <= chunks, self.turns // chunks, turns)
        return turns

    def launch_options(
        self, matrix: cute.Tensor, *columns: cute.Tensor | None, residual: cute.Tensor | None = None
    ) -> dict[str, Any]:
        """All that `launch` takes but the stream, for the tensors that `Row` is given."""
        lanes, rows, blocks, chunks, slots = geometry = self.geometry(matrix)
        in_block = rows * self.turns_for(geometry)
        stages = choose(self.chunks_in_shared(geometry), chunks - 1, 0)
        if self.columns_in_shared(matrix, *columns):
            stages = sum(column is not None for column in columns)
        options = {
            "grid": (ceil_div(cute.size(matrix, [0]), in_block), blocks, 1),
            "block": (lanes, rows, 1),
            "smem": stages * slots * lanes * rows * VECTOR_BYTES,
            "use_pdl": pdl.available(),
        }
        if self.form == "packed":
            tile = in_block * matrix.shape[1] * (matrix.element_type.width // 8)
            options["smem"] = tile if residual is None else 2 * tile
        if not is_fixed(lanes):
            options["max_number_threads"] = (self.threads, 1, 1)
        elif lanes <= WARP and columns and not self.columns_in_shared(matrix, *columns):
            # Aiming for a full SM, ptxas would save registers by loading the columns at their use.
            options["min_blocks_per_mp"] = 1
        if not is_fixed(blocks) or blocks > 1:  # Even a cluster of one halves the rate of launch.
            options["cluster"] = (1, blocks, 1)
        return options
