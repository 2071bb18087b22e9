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
    largest_cluster,
    least,
    power_of_two_above,
)

FORMS = ("narrow", "wide", "unaligned", "one_block")
_NARROW_VECTORS = 1024
_SHARED_BLOCK = 128  # threads, where a row takes a warp or less
_FEW_ROWS, _SOME_ROWS = 64, 128  # Rows that cannot fill the GPU are spread over more blocks.


class Geometry(NamedTuple):
    lanes: Number  # the threads of one block that share a row
    rows: Number  # in a block
    blocks: Number  # in a cluster, which shares a row
    chunks: Number  # for each thread
    slots: int  # vectors in a chunk


@dataclass(frozen=True)
class RowPlan:
    """A thread takes its share of a row in chunks of a few vectors, the first into registers.

    A narrow row, of up to 16 KiB, is one chunk for each of up to `threads` threads. A wide one has
    a cluster. If it is rewritten, its later chunks wait in shared memory, or before sm_90 are read
    twice. An unaligned one moves element by element, and is read twice. So is a "one_block" row,
    which has no cluster and so fits every GPU.

    `wide_block` sets a block's threads, the vectors in a chunk, and the chunks to aim for.
    """

    form: str
    threads: int = 256
    rewrites: bool = True
    wide_block: tuple[int, int, int] | None = None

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
    def chunks_in_shared(self) -> bool:
        return self.form == "wide" and self.rewrites and is_hopper_or_later()

    def columns_in_shared(self, *tensors: cute.Tensor | None) -> bool:
        """Unpacked in registers, 16-bit ones would leave room for too few blocks."""
        widths = {tensor.element_type.width for tensor in tensors if tensor is not None}
        return self.form == "narrow" and widths == {16}

    def vector(self, matrix: cute.Tensor) -> int:
        return VECTOR_BYTES * 8 // matrix.element_type.width if self.aligned else 1

    def vectors(self, matrix: cute.Tensor) -> Number:
        width, vector = matrix.shape[1], self.vector(matrix)
        if is_fixed(width) and width % vector:
            raise ValueError(
                f"a {self.form} row needs a multiple of {vector} elements, but has {width}. "
                "Use the form 'unaligned'"
            )
        return width // vector

    def _narrow(self, vectors: Number) -> Geometry:
        slots = _NARROW_VECTORS // self.threads
        needed = ceil_div(vectors, slots)
        many = needed > WARP
        lanes = choose(many, ceil_div(needed, WARP) * WARP, power_of_two_above(needed, WARP))
        if is_fixed(vectors):
            slots = ceil_div(vectors, lanes)
        return Geometry(lanes, choose(many, 1, _SHARED_BLOCK // lanes), 1, 1, slots)

    def _wide_block(self, matrix: cute.Tensor) -> tuple[int, int, Number]:
        """Lanes, slots and the chunks that a thread should have, as measured best on an H100."""
        if self.wide_block:
            return self.wide_block
        vectors = self.vectors(matrix)

        def chunks(for_many_rows: int) -> Number:
            rows = cute.size(matrix, [0])
            return choose(rows <= _FEW_ROWS, 1, choose(rows <= _SOME_ROWS, 2, for_many_rows))

        if not self.chunks_in_shared:
            if is_fixed(vectors):
                return self.threads, 8, 1
            return (self.threads, 4, chunks(4)) if self.aligned else (self.threads, 8, chunks(8))
        # Small blocks leave an SM's registers to more rows, and so keep more of them in flight.
        if not is_fixed(vectors):
            return 128, 4, chunks(3)
        # A later chunk waits for its columns, so a row has one if the largest cluster can hold it.
        return 128 if vectors <= 8192 else 256 if vectors <= 16384 else 512, 4, 1

    def _wide(self, matrix: cute.Tensor) -> Geometry:
        lanes, slots, wanted = self._wide_block(matrix)
        pieces = ceil_div(self.vectors(matrix), slots * lanes)
        if self.form == "one_block" or not is_hopper_or_later():
            return Geometry(lanes, 1, 1, pieces, slots)
        # Rounded down: a second block that is half empty is worse than one more chunk.
        most = least(choose(pieces < wanted, 1, pieces // wanted), largest_cluster())
        chunks = ceil_div(pieces, most)
        return Geometry(lanes, 1, ceil_div(pieces, chunks), chunks, slots)

    def geometry(self, matrix: cute.Tensor) -> Geometry:
        return self._narrow(self.vectors(matrix)) if self.form == "narrow" else self._wide(matrix)

    def geometry_in_kernel(self, matrix: cute.Tensor) -> Geometry:
        """The same, but read from the launch where that is cheaper than working it out."""
        geometry = self.geometry(matrix)
        if not is_fixed(geometry.lanes):
            lanes, rows, _ = cute.arch.block_dim()
            return geometry._replace(lanes=lanes, rows=rows)
        if not is_fixed(geometry.blocks):
            blocks = cute.arch.grid_dim()[1]
            chunks = ceil_div(self.vectors(matrix), blocks * geometry.slots * geometry.lanes)
            return geometry._replace(blocks=blocks, chunks=chunks)
        return geometry

    def launch_options(self, matrix: cute.Tensor, *columns: cute.Tensor | None) -> dict[str, Any]:
        """All that `launch` takes but the stream. `columns` are those that `Row` is given."""
        lanes, rows, blocks, chunks, slots = self.geometry(matrix)
        stages = chunks - 1 if self.chunks_in_shared else 0
        if self.columns_in_shared(matrix, *columns):
            stages = sum(column is not None for column in columns)
        options = {
            "grid": (ceil_div(cute.size(matrix, [0]), rows), blocks, 1),
            "block": (lanes, rows, 1),
            "smem": stages * slots * lanes * rows * VECTOR_BYTES,
            "use_pdl": pdl.available(),
        }
        if not is_fixed(lanes):
            options["max_number_threads"] = (self.threads, 1, 1)
        elif lanes <= WARP and columns and not self.columns_in_shared(matrix, *columns):
            # Aiming for a full SM, ptxas would save registers by loading the columns at their use.
            options["min_blocks_per_mp"] = 1
        if not is_fixed(blocks) or blocks > 1:  # Even a cluster of one halves the rate of launch.
            options["cluster"] = (1, blocks, 1)
        return options
