"""From a fused qkv: normalises and rotates q and k, and writes k and v to the cache.

A thread has eight columns of a head's first half, and the eight that they are rotated with.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from access import VECTOR, load_if, prefetch_if, within
from builder.device import pdl, reductions, words
from builder.device.flow import pick
from paging import Cache

THREADS = 128
NAN_BITS = 0x7FFFFFFF
Pair = tuple[Any, Any]  # of the two halves


def read_angles(cos_sin: cute.Tensor, position: Int32, column: Int32) -> tuple[Int32, ...]:
    """The words of eight cosines and eight sines, which are NaN outside the table."""
    inside, half = within(position, cos_sin.shape[0]), cos_sin.shape[1] // 2
    start = words.address_of(cos_sin, position, column)
    vectors = [load_if(inside, start + 4 * at, 4, NAN_BITS) for at in (0, 4, half, half + 4)]
    return sum(vectors, ())


def read_halves(address: Int64, head_size: int) -> Pair:
    return words.load_pinned(address), words.load_pinned(address + head_size)


def write_halves(address: Int64, head_size: int, halves: Pair) -> None:
    words.store_pinned(address, halves[0])
    words.store_pinned(address + head_size, halves[1])


def normalise(x: Pair, weight: Pair, head_size: int, eps: Float32) -> Pair:
    own = (x[0] * x[0] + x[1] * x[1]).reduce(cute.ReductionOp.ADD, 0.0, 0)
    (squares,) = reductions.over_warp(reductions.SUM, (own,), head_size // (2 * VECTOR))
    inverse_rms = cute.math.rsqrt(squares * (1 / head_size) + eps)
    return x[0] * inverse_rms * weight[0], x[1] * inverse_rms * weight[1]


def rotate(x: Pair, angles: tuple[Int32, ...], dtype: Any) -> Pair:
    cos, sin = (words.to_floats(part, Float32) for part in (angles[:VECTOR], angles[VECTOR:]))
    first, second = x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin
    return words.from_floats(first, dtype), words.from_floats(second, dtype)


def as_floats(halves: Pair, dtype: Any) -> Pair:
    return words.to_floats(halves[0], dtype), words.to_floats(halves[1], dtype)


@cute.kernel
def rope_kernel(
    qkv: cute.Tensor,
    cos_sin: cute.Tensor,
    cache: Cache,
    q: cute.Tensor,
    q_weight: cute.Tensor | None,
    k_weight: cute.Tensor | None,
    eps: Float32,
) -> None:
    dtype, head_size = qkv.element_type, qkv.shape[2]
    lanes = head_size // (2 * VECTOR)
    (row, block, _), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    head, column = block * (THREADS // lanes) + thread // lanes, thread % lanes * VECTOR
    first_key, first_value = q.shape[1], q.shape[1] + cache.k_cache.shape[2]
    # Threads past the last head stay for the shuffles.
    source = words.address_of(qkv, row, cutlass.min(head, qkv.shape[1] - 1), column)
    pdl.release()

    # An earlier kernel may yet change the length, so before the wait it is only a guess.
    guess = cache.length(row) - 1
    for part in cutlass.range_constexpr(2):
        ahead = words.address_of(cos_sin, guess, column + part * head_size // 2)
        prefetch_if(within(guess, cos_sin.shape[0]), ahead)
    if const_expr(q_weight is not None):
        weights = words.address_of(q_weight, column), words.address_of(k_weight, column)
        weight_address = pick(head < first_key, *weights)
        prefetch_if(head < first_value, weight_address + head % 2 * head_size)
    pdl.wait()

    # With a right guess, no load has to wait for another.
    length, halves = cache.length(row), read_halves(source, head_size)
    angles, place = read_angles(cos_sin, guess, column), cache.locate(row, guess)
    if const_expr(q_weight is not None):
        weight = read_halves(weight_address, head_size)
    if length - 1 != guess:
        angles = read_angles(cos_sin, length - 1, column)
        place = cache.locate(row, length - 1)

    x = as_floats(halves, dtype)
    if const_expr(q_weight is not None):
        x = normalise(x, as_floats(weight, dtype), head_size, eps)
    rotated = rotate(x, angles, dtype)
    if head < first_key:
        write_halves(words.address_of(q, row, head, column), head_size, rotated)
    elif cache.has(place) & (head < first_value):
        write_halves(cache.key_address(place, head - first_key, column), head_size, rotated)
    elif cache.has(place) & (head < qkv.shape[1]):
        write_halves(cache.value_address(place, head - first_value, column), head_size, halves)


@cute.jit
def rope_and_cache(
    qkv: cute.Tensor,
    cos_sin: cute.Tensor,
    cache: Cache,
    q: cute.Tensor,
    q_weight: cute.Tensor | None,
    k_weight: cute.Tensor | None,
    eps: Float32,
    stream: CUstream,
) -> None:
    heads_per_block = THREADS * 2 * VECTOR // qkv.shape[2]
    rope_kernel(qkv, cos_sin, cache, q, q_weight, k_weight, eps).launch(
        grid=(qkv.shape[0], cute.ceil_div(qkv.shape[1], heads_per_block), 1),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )
