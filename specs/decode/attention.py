"""Attention of one token for each row to its paged keys and values.

A cluster has one row, and up to eight query heads that share a key head. Its warps take the row's
tiles in turn, so a warp can look up its pages before it knows the length.
"""

import math
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

import merging
import online
from access import WARP, divide, lane_index
from builder.device import pdl
from builder.device.flow import pick
from clusters import Gpu
from online import HEADS
from paging import Cache, Place
from tiles import TOKENS, Tile, copy_tile, prefetch_tile, tile_bytes

WARPS = 4
SPAN = WARPS * TOKENS  # what a block takes in one turn
PREFETCHED_TURNS = 2


class Share(NamedTuple):
    """A warp's tiles, one for each turn. Its lanes hold the places of 32 turns at a time."""

    cache: Cache
    row: Int32
    head: Int32
    start: Int32
    stride: Int32
    ring: Int32  # its address

    def position(self, turn: Int32) -> Int32:
        return self.start + turn * self.stride

    def look_up(self, first_turn: Int32) -> Place:
        return self.cache.locate(self.row, self.position(first_turn + lane_index()))

    def is_sound(self, places: Place, first_turn: Int32, length: Int32) -> Boolean:
        return self.cache.has(places) | (self.position(first_turn + lane_index()) >= length)

    def tile(self, stage: Int32) -> Tile:
        head_size = self.cache.k_cache.shape[3]
        return Tile(self.ring + stage * tile_bytes(head_size), head_size)


def place_of(places: Place, turn: Int32) -> Place:
    return Place(*(cute.arch.shuffle_sync(field, turn & (WARP - 1)) for field in places))


@cute.jit
def fetch(share: Share, places: Place, turn: Int32, stage: Int32, length: Int32) -> None:
    count, place = length - share.position(turn), place_of(places, turn)
    if count > 0:
        copy_tile(share.tile(stage), share.cache, place, share.head, count)
    cute.arch.cp_async_commit_group()


def within_table(cache: Cache, length: Int32) -> Int32:
    return cutlass.min(cutlass.max(length, 0), cache.capacity())


def choose_splits(clusters: Int32, capacity: Int32, gpu: Gpu) -> Int32:
    """A block for each SM. Long rows get more, since that evens out unequal lengths and waves."""
    filling = cutlass.min(gpu.sms // clusters, 2 * cute.ceil_div(capacity, SPAN) - 1)
    evening = cutlass.min(16 * gpu.sms // clusters, capacity // (8 * SPAN))
    return cutlass.max(filling, evening)


class PagedAttention:
    def __init__(self, stages: int) -> None:
        self.stages = stages

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        cache: Cache,
        out: cute.Tensor,
        scale: Float32,
        splits: Int32,
        gpu: Gpu,
        stream: CUstream,
    ) -> None:
        rows, kv_heads = q.shape[0], cache.k_cache.shape[2]
        group = q.shape[1] // kv_heads
        teams = kv_heads * cute.ceil_div(group, HEADS)
        chosen = choose_splits(teams * rows, cache.capacity(), gpu)
        splits = gpu.cluster(pick(splits > 0, splits, chosen))
        self.kernel(q, cache, out, scale * math.log2(math.e), group).launch(
            grid=(splits, teams, rows),
            block=(WARPS * WARP, 1, 1),
            cluster=(splits, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self, q: cute.Tensor, cache: Cache, out: cute.Tensor, scale: Float32, group: Int32
    ) -> None:
        (split, team, row), splits = cute.arch.block_idx(), cute.arch.grid_dim()[0]
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        kv_head, part = divide(team, (group + HEADS - 1) // HEADS)
        first, heads = kv_head * group + part * HEADS, cutlass.min(group - part * HEADS, HEADS)
        ring_bytes = self.stages * tile_bytes(q.shape[2])
        records = merging.make_records(q.shape[2], WARPS, ring_bytes)
        ring = Int32(records.of_warps.iterator.toint()) + warp * ring_bytes
        share = Share(cache, row, kv_head, split * SPAN + warp * TOKENS, splits * SPAN, ring)
        held = online.make_registers(q.shape[2])
        merging.open_inbox(records)
        pdl.release()

        given, places = self.start(share, held, q, first, heads)
        length = within_table(cache, given)
        sound = self.attend(share, held, places, length, scale) & (given <= length)
        senders = cutlass.min(cutlass.max((length + SPAN - 1) // SPAN, 1), splits)
        if split < senders:
            merging.record_warp(records, held, warp, sound)
        merging.finish(records, out[row, None, None], first, heads, senders)

    @cute.jit
    def start(
        self, share: Share, held: online.Registers, q: cute.Tensor, first: Int32, heads: Int32
    ) -> tuple[Int32, Place]:
        """Waits for the earlier kernel and fills the ring. Gives the length and the places."""
        cache = share.cache
        # Earlier kernels may yet change these two, so they are only guesses.
        guessed_length = within_table(cache, cache.length(share.row))
        guessed = share.look_up(0)
        for turn in cutlass.range(PREFETCHED_TURNS, unroll=1):
            count = guessed_length - share.position(turn)
            prefetch_tile(cache, place_of(guessed, turn), share.head, count)
        cute.arch.cluster_wait()
        pdl.wait()

        # With right guesses, no load has to wait for another.
        given, places = cache.length(share.row), share.look_up(0)
        online.load_queries(held, q, share.row, first, heads)
        for turn in cutlass.range_constexpr(self.stages):
            fetch(share, guessed, turn, turn, guessed_length)
        length = within_table(cache, given)
        if cute.arch.vote_any_sync((length != guessed_length) | (places.page != guessed.page)):
            cute.arch.cp_async_wait_group(0)
            for turn in cutlass.range(self.stages, unroll=1):
                fetch(share, places, turn, turn, length)
        return given, places

    @cute.jit
    def attend(
        self, share: Share, held: online.Registers, places: Place, length: Int32, scale: Float32
    ) -> Boolean:
        """Whether all of the warp's pages were in the cache."""
        dtype, sound = share.cache.k_cache.element_type, share.is_sound(places, 0, length)
        turn, stage = Int32(0), Int32(0)
        while share.position(turn) < length:
            ahead = turn + self.stages
            if ahead & (WARP - 1) == 0:
                places = share.look_up(ahead)
                sound &= share.is_sound(places, ahead, length)
            cute.arch.cp_async_wait_group(self.stages - 1)
            cute.arch.sync_warp()
            online.attend(held, share.tile(stage), dtype, scale, length - share.position(turn))
            cute.arch.sync_warp()
            fetch(share, places, ahead, stage, length)
            turn += 1
            stage = pick(stage < self.stages - 1, stage + 1, 0)
        return cute.arch.vote_all_sync(sound)
