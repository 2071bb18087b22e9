"""Tiles whose rows or columns an index tensor picks, brought in by `cp.async`.

An index outside the matrix, and a place past the end of the indices or of a row, gives zeros.
Along the contiguous axis, the matrix and the tile's start must be whole 16-byte vectors.
"""

import math
from functools import partial

from cutlass import Boolean, Int32, cute

from . import copies, swizzle
from ._tracing import VECTOR_BYTES, Number, choose, is_fixed, when

__all__ = ["columns", "read_indices", "rows"]


def _tiled_copy(shared: cute.Tensor, threads: int) -> cute.TiledCopy:
    per_row = cute.size(shared, [1]) * shared.element_type.width // (8 * VECTOR_BYTES)
    per_row, height = math.gcd(per_row, 8), cute.size(shared, [0])
    if height * per_row % threads:
        raise ValueError(
            f"{threads} threads gather {threads // per_row} rows at a time, which does not divide "
            f"the tile's {height}. Use fewer threads or a larger tile"
        )
    return copies.tiled_2d(shared.element_type, threads, per_row, asynchronous=True)


def _places(copy: cute.TiledCopy, shared: cute.Tensor, thread: Int32) -> cute.Tensor:
    shape = tuple(cute.size(shared, [axis]) for axis in range(2))
    return copy.get_slice(thread).partition_S(cute.make_identity_tensor(shape))


def read_indices(
    indices: cute.Tensor,
    start: Number,
    stop: Number,
    shared: cute.Tensor,
    thread: Int32,
    threads: int,
) -> cute.Tensor:
    """This thread's share of `indices[start:stop]`, for `rows` to use for many tiles."""
    places = _places(_tiled_copy(shared, threads), shared, thread)
    picked = cute.make_rmem_tensor(cute.size(places, [1]), Int32)
    picked.fill(-1)

    def read(step: int, at: Int32) -> None:
        picked[step] = indices[at]

    for step in range(cute.size(picked)):
        at = start + places[0, step, 0][0]
        when(at < stop, partial(read, step, at))
    return picked


def rows(
    matrix: cute.Tensor,
    picked: cute.Tensor,
    column: Number,
    shared: cute.Tensor,
    thread: Int32,
    threads: int,
    count: Number | None = None,
) -> None:
    """`shared[i, j] = matrix[indices[start + i], column + j]`, for a row-major matrix.

    With `count`, the rows from that one on are left as they are, which is faster than zeros.
    """
    copy = _tiled_copy(shared, threads)
    places = _places(copy, shared, thread)
    targets = swizzle.partition_target(copy.get_slice(thread), shared)
    vector = cute.size(places, [0])
    for name, size in (("start", column), ("matrix's extent", matrix.shape[1])):
        if is_fixed(size) and size % vector:
            raise ValueError(f"a gather's {name} must be a multiple of {vector}, not {size}")
    for step in range(cute.size(picked)):
        exists = (picked[step] >= 0) & (picked[step] < matrix.shape[0])
        row = cute.zipped_divide(matrix[choose(exists, picked[step], 0), None], (vector,))
        for part in range(cute.size(places, [2])):
            at = column + places[0, step, part][1]
            wanted = cute.make_rmem_tensor(1, Boolean)
            wanted[0] = exists & (at < matrix.shape[1])
            source = row[None, at // vector]
            target = targets[None, step, part]
            source = cute.make_tensor(source.iterator, cute.make_layout(target.shape))
            needed = count is None or places[0, step, part][0] < count
            when(needed, partial(cute.copy, copy, source, target, pred=wanted))


def _transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, [1, 0]))


def columns(
    matrix: cute.Tensor,
    indices: cute.Tensor,
    start: Number,
    row: Number,
    shared: cute.Tensor,
    thread: Int32,
    threads: int,
) -> None:
    """`shared[i, j] = matrix[row + i, indices[start + j]]`, for a column-major matrix."""
    shared = _transposed(shared)
    picked = read_indices(indices, start, cute.size(indices), shared, thread, threads)
    rows(_transposed(matrix), picked, row, shared, thread, threads)
