"""One warp's online softmax for up to eight query heads, by `mma.m16n8k16`.

The scores are queries times keys, and the sums are values, transposed, times weights. That way the
first product's result is laid out as the second wants its operand.

A lane is 4 * major + minor. It has:
  of the queries   head `major`, and of each 32 columns the eight from 8 * minor
  of the keys      the same columns, of tokens `major` and `major + 8`
  of the scores    head `major`, and tokens 2 * minor plus each of OWN_TOKENS
  of the sums      of each eight columns the one at `major`, for heads 2 * minor and 2 * minor + 1
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute

from access import VECTOR, lane_index, load_if, read_shared
from builder.device import reductions, words
from builder.device.flow import pick
from tiles import Tile
from warp_mma import lane_parts, mma, no_dots

HEADS = 8
OWN_TOKENS = (0, 1, 8, 9)
LOWEST = -3.4028234663852886e38  # A peak of -inf would make exp2(peak - peak) NaN.


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, approx=True, ftz=True)


def put(vector: cute.Tensor, items: Sequence[Any]) -> None:
    for index, item in enumerate(items):
        vector[index] = item


class Registers(NamedTuple):
    queries: cute.Tensor  # (word, vector)
    sums: cute.Tensor  # (head, eight columns)
    softmax: cute.Tensor  # the peak, and this lane's share of the total


def make_registers(head_size: int) -> Registers:
    held = Registers(
        cute.make_rmem_tensor((4, head_size // 32), Int32),
        cute.make_rmem_tensor((2, head_size // 8), Float32),
        cute.make_rmem_tensor(2, Float32),
    )
    held.sums.fill(0)
    put(held.softmax, [Float32(LOWEST), Float32(0)])
    return held


def load_queries(held: Registers, q: cute.Tensor, row: Int32, first: Int32, heads: Int32) -> None:
    major, minor = lane_parts()
    start = words.address_of(q, row, first + major, VECTOR * minor)
    for vector in range(held.queries.shape[1]):
        put(held.queries[None, vector], load_if(major < heads, start + 64 * vector))


def score(held: Registers, tile: Tile, dtype: Any) -> list[Float32]:
    (major, minor), scores = lane_parts(), []
    for token in (major, major + 8):
        dots = no_dots()
        for vector in range(held.queries.shape[1]):
            query = [held.queries[word, vector] for word in range(4)]
            dots = dots.plus(dtype, query, read_shared(tile.key(token, 4 * vector + minor)))
        scores += dots.own()
    return scores


def attend(held: Registers, tile: Tile, dtype: Any, scale: Float32, count: Int32) -> None:
    """To the tile's first `count` tokens. With `scale`, the scores are powers of 2."""
    lane, minor = lane_index(), lane_parts()[1]
    scores = [
        pick(token < count - 2 * minor, value * scale, -math.inf)
        for token, value in zip(OWN_TOKENS, score(held, tile, dtype), strict=True)
    ]
    peak = before = held.softmax[0]
    for value in scores:
        peak = cute.arch.fmax(peak, value)
    (peak,) = reductions.over_warp(reductions.MAX, (peak,), 4)
    weights, decay = cute.make_rmem_tensor(4, Float32), exp2(before - peak)
    put(weights, [exp2(value - peak) for value in scores])
    total = held.softmax[1] * decay + (weights[0] + weights[1]) + (weights[2] + weights[3])
    put(held.softmax, [peak, total])

    packed = words.from_floats(weights.load(), dtype)
    decays = [cute.arch.shuffle_sync(decay, 8 * minor + 4 * head) for head in range(2)]
    token, half = (lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1
    for first in range(0, held.sums.shape[1], 2):
        address = tile.value(token, first + half)
        values = read_shared(address, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16")
        places = [(head, first + step) for step in range(2) for head in range(2)]
        sums = mma(dtype, values, packed, [held.sums[at] * decays[at[0]] for at in places])
        for at, value in zip(places, sums, strict=True):
            held.sums[at] = value
