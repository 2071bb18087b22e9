"""What the flexible GEMM makes of a total, and how that leaves: slab by slab, through TMA."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

import boxes
from builder.device.flow import choose, greatest, least, repeat, when
from builder.device.reductions import exp
from products import MMA_ROWS, WARPGROUP

from .block import Block
from .geometry import MOST_GROUPS, PIECE, PIECE_BUFFERS, SLAB, divide
from .ring import shared_pointer
from .slabs import HELD


def _pairs(values: Sequence[Float32], dtype: Any) -> list[Int32]:
    """Rounded here, or the compiler would round all slabs at once, and spill them."""
    code = f"cvt.rn.{'bf16' if dtype is BFloat16 else 'f16'}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return [
        cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[*values[at : at + 2]])
        for at in range(0, len(values), 2)
    ]


def _store_matrices(address: Int32, pairs: Sequence[Int32], transposed: Any) -> None:
    names = ", ".join(f"{{$r{index + 2}}}" for index in range(len(pairs)))
    way = f"stmatrix.sync.aligned.m8n8.x{len(pairs)}%s.shared.b16 [{{$r1}}], {{ {names} }};"
    cute.arch.inline_ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, {{$r0}}, 0; @p {way % '.trans'} @!p {way % ''} }}",
        read_only_args=[Int32(transposed), address, *pairs],
    )


class Rounded:
    """The total in the operands' dtype. No other result takes tiles that are not swapped."""

    width = MMA_ROWS  # of a swapped slab, in the result's columns
    always_swapped = False

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.slab_bytes = SLAB * self.width * dtype.width // 8

    def make_maps(self, out: cute.Tensor, swapped: Boolean) -> tuple[TensorMap, TensorMap]:
        """For a swapped slab or a whole piece that is not swapped, and for any other slab.

        The second has rows of 32 bytes, which leave more slowly.
        """
        wide = boxes.make_map(out, (self.width, choose(swapped, SLAB, MMA_ROWS)))
        return wide, wide if self.always_swapped else boxes.make_map(out, (SLAB, MMA_ROWS))

    def offset(self, warp: Int32, lane: Int32, swapped: Any) -> Int32:
        """Of this thread's part of a slab, with the swizzle that TMA will undo."""
        row, rigid, flexible = lane & 7, 2 * warp + (lane >> 3 & 1), lane >> 4
        if_swapped = (8 * flexible + row) * 128 + (rigid ^ row) * 16
        return choose(swapped, if_swapped, (8 * rigid + row) * 32 + (flexible ^ row >> 2) * 16)

    def write(self, values: Sequence[Float32], address: Int32, swapped: Any) -> None:
        _store_matrices(address, _pairs(values, self.dtype), swapped)


class Unrounded(Rounded):
    always_swapped = True

    def offset(self, warp: Int32, lane: Int32, swapped: Any) -> Int32:
        return 4 * (2 * (lane & 3) * self.width + 16 * warp + (lane >> 2))

    def write(self, values: Sequence[Float32], address: Int32, swapped: Any) -> None:
        layout = cute.make_layout((2, 2, 2), stride=(self.width, 8, 8 * self.width))
        target = cute.make_tensor(shared_pointer(Float32, address, 4), layout)
        for index in range(HELD):
            target[index] = values[index]


def swiglu(gate: Float32, up: Float32) -> Float32:
    return gate * cute.arch.rcp_approx(1 + exp(-gate)) * up


class Gated(Rounded):
    """The weights arrive as eight rows of the gate and then the same eight of up, so a thread holds
    both halves of each result."""

    width = MMA_ROWS // 2
    always_swapped = True

    def offset(self, warp: Int32, lane: Int32, swapped: Any) -> Int32:
        return (lane & 15) * 64 + (warp ^ lane >> 1 & 3) * 16

    def write(self, values: Sequence[Float32], address: Int32, swapped: Any) -> None:
        gated = [swiglu(values[index], values[index + 2]) for index in (0, 1, 4, 5)]
        _store_matrices(address, _pairs(gated, self.dtype), True)


def store(
    result: Rounded,
    totals: Sequence[cute.Tensor],
    block: Block,
    maps: Sequence[Int64],
    corner: tuple[Int32, Int32],
    warp: Int32,
    swapped: Any,
) -> None:
    """Piece by piece, so that one is written while the last one leaves.

    A whole piece that is not swapped is laid out as one *square* of 64 rows and columns.
    """
    memory, owned = block.memory, (block.exchange.start, block.exchange.stop)
    group, pieces = warp >> 2, cute.size(totals[0], [1]) // PIECE
    buffers = block.ring.start + memory.staging + group * memory.slots * result.slab_bytes
    meet = partial(cute.arch.barrier, barrier_id=1 + group, number_of_threads=WARPGROUP)
    row, column = corner[0], divide(corner[1], MMA_ROWS // result.width)
    # Read here, or the addresses that follow from it would take registers during the products.
    lane = cute.arch.shuffle_sync(cute.arch.lane_idx(), cute.arch.lane_idx())
    own = result.offset(warp & 3, lane, swapped)
    own_in_square = (16 * (warp & 3) + (lane & 15)) * 128 + (lane >> 4 ^ lane & 7) * 16
    several_tiles = memory.has_several_tiles
    in_turns = memory.slots < len(totals) * block.tile.slabs  # The pieces then share the buffers.

    def await_buffer(pending: int) -> None:
        cute.arch.cp_async_bulk_wait_group(pending, read=True)
        meet()

    def from_piece(fold: int, piece: int) -> None:
        base = piece * PIECE
        first, stop = greatest(owned[0], base), least(owned[1], base + PIECE)
        slot = choose(in_turns, piece % PIECE_BUFFERS * PIECE, fold * block.tile.slabs + base)
        buffer = buffers + slot * result.slab_bytes
        square = False if swapped is True else ~swapped & (stop - first == PIECE)

        def write(slab: int) -> None:
            values = [totals[fold][index, slab] for index in range(HELD)]
            alone = own + (slab - base) * result.slab_bytes
            in_square = own_in_square ^ 32 * (slab - base)
            result.write(values, buffer + choose(square, in_square, alone), swapped)

        def send(slab: Int32) -> None:
            at = (
                column + choose(swapped, (fold * MOST_GROUPS + group) * result.width, slab * SLAB),
                row + choose(swapped, slab * SLAB, group * MMA_ROWS),
            )
            out = Int64(cutlass.select_(Boolean(swapped | square), *maps))
            boxes.store(out, at, buffer + (slab - base) * result.slab_bytes)

        def send_all() -> None:
            with cute.arch.elect_one():
                repeat(first, choose(square, first + 1, stop), send)
                cute.arch.cp_async_bulk_commit_group()

        def write_and_send() -> None:
            if fold * pieces + piece >= PIECE_BUFFERS:
                when(several_tiles, partial(await_buffer, PIECE_BUFFERS - 1))
            for slab in range(base, base + PIECE):
                when((slab >= first) & (slab < stop), partial(write, slab))
            cute.arch.fence_view_async_shared()
            meet()
            when(warp & 3 == 0, send_all)

        when(first < stop, write_and_send)
        if piece + 1 < pieces:
            when(base + PIECE < owned[1], partial(from_piece, fold, piece + 1))

    when(several_tiles, partial(await_buffer, 0))
    for fold in range(len(totals)):
        from_piece(fold, 0)
