"""Host arithmetic that may wrap, by mistake or on purpose, and structs that hold tensors."""

import dataclasses
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

THREADS = 1024


@cute.kernel
def clear_elements(out):
    at = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
    if at // out.shape[1] < out.shape[0]:
        out[at // out.shape[1], at % out.shape[1]] = cutlass.Int8(0)


@cute.jit
def clear(out, wide: cutlass.Constexpr, stream):
    """Unless `wide`, it counts the elements in 32 bits."""
    count = Int64(out.shape[0]) * out.shape[1] if cutlass.const_expr(wide) else cute.size(out)
    blocks = cute.ceil_div(count, THREADS)
    clear_elements(out).launch(grid=blocks, block=THREADS, stream=stream)


@cute.kernel
def put_words(out, a: Int64, b: Int64, c: Int64):
    out[0], out[1], out[2] = a, b, c


@cute.jit
def counts(out, rows: Int32, columns: Int32, total: Int64, stream):
    """out = [rows * columns, ceil(rows / 128), total], each by way of 32 bits."""
    words = (rows * columns, (rows + 127) // 128, Int32(total))
    put_words(out, *map(Int64, words)).launch(grid=1, block=1, stream=stream)


@cute.jit
def seeds(out, seed: Uint64, salt: Int32, x, stream):
    """out = three hashes, each of which wraps."""
    stepped = seed * Uint64(6364136223846793005) + Uint64(x.shape[0])
    salted = salt * 1664525 + x.shape[0]
    spread = Uint32(Int64(x.shape[0]) * 2654435761 & 0xFFFFFFFF)
    put_words(out, Int64(stepped), Int64(salted), Int64(spread)).launch(
        grid=1, block=1, stream=stream
    )


@cute.kernel
def put_quotient(out, dividend: Int32, divisor: cute.FastDivmodDivisor):
    out[0], out[1] = divmod(dividend, divisor)


@cute.jit
def divider(out, dividend: Int32, x, stream):
    """out = divmod(dividend, x's size)."""
    divisor = cute.fast_divmod_create_divisor(cute.size(x))
    put_quotient(out, dividend, divisor).launch(grid=1, block=1, stream=stream)


class Tables(NamedTuple):
    table: cutlass.Array


@cute.kernel
def read_second(tables: Tables, out):
    out[0] = tables.table[1]


@cute.jit
def array_field(tables: Tables, out, stream):
    """An Array's flat index runs along its rows, and a Tensor's down its columns."""
    read_second(tables, out).launch(grid=1, block=1, stream=stream)


@dataclasses.dataclass
class Heads:
    q: cute.Tensor
    k: cute.Tensor


@cute.kernel
def mark_head(out):
    kv, member, _ = cute.arch.block_idx()
    out[kv * cute.arch.grid_dim()[1] + member] = kv


@cute.jit
def grouped_heads(heads: Heads, out, stream):
    """out[h] = the key head that serves query head h."""
    group = heads.q.shape[0] // heads.k.shape[0]
    mark_head(out).launch(grid=(heads.k.shape[0], group, 1), block=1, stream=stream)
