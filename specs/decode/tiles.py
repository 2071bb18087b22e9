"""Tiles of sixteen tokens' keys and values, and a warp's ring of them in shared memory.

Each warp copies its own tiles, so it never waits for another. A row of a tile is a token, in
vectors of 16 bytes whose order is swizzled to suit the way that keys or values are read.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32

from access import VECTOR, WARP, copy_async, lane_index, prefetch_if
from builder.device.flow import pick
from paging import Cache, Place

TOKENS = 16
LINE = 128  # bytes


class Tile(NamedTuple):
    address: Int32  # in shared memory
    head_size: cutlass.Constexpr

    def key(self, token: Int32, vector: Int32) -> Int32:
        return self.address + token * 2 * self.head_size + 16 * (vector ^ ((token & 1) << 2))

    def value(self, token: Int32, vector: Int32) -> Int32:
        return self.address + (TOKENS + token) * 2 * self.head_size + 16 * (vector ^ (token & 7))


def tile_bytes(head_size: int) -> int:
    return 2 * TOKENS * 2 * head_size


def copy_tile(tile: Tile, cache: Cache, place: Place, head: Int32, count: Int32) -> None:
    """Tokens from `count` on become zeros, since their slots may hold anything."""
    vectors = tile.head_size // VECTOR
    first, vector = lane_index() >> vectors.bit_length() - 1, lane_index() & (vectors - 1)
    own = Place(pick(cache.has(place), place.page, 0), place.slot + first)
    key, value = (at(own, head, VECTOR * vector) for at in (cache.key_address, cache.value_address))
    for token in range(0, TOKENS, WARP // vectors):
        size = pick(token < count - first, Int32(16), 0)
        copy_async(tile.key(first + token, vector), key, size)
        copy_async(tile.value(first + token, vector), value, size)
        key += 2 * WARP // vectors * cache.k_cache.stride[1]
        value += 2 * WARP // vectors * cache.v_cache.stride[1]


def prefetch_tile(cache: Cache, place: Place, head: Int32, count: Int32) -> None:
    token = lane_index() & (TOKENS - 1)
    own = Place(place.page, place.slot + token)
    key, value = cache.key_address(own, head, 0), cache.value_address(own, head, 0)
    start = pick(lane_index() < TOKENS, key, value)
    for offset in range(0, 2 * cache.k_cache.shape[3], LINE):
        prefetch_if(cache.has(place) & (token < count), start + offset)
