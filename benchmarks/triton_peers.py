"""The two benchmarked operations in Triton. Only their launch cost is of interest."""

from typing import Any

import triton
import triton.language as tl

TILE_ROWS, TILE_COLUMNS = 64, 128


@triton.jit
def _rmsnorm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_step: tl.tensor,
    out_step: tl.tensor,
    eps: tl.tensor,
    n: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, n)
    values = tl.load(x + row * x_step + columns).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / n + eps) * tl.load(weight + columns).to(tl.float32)
    tl.store(out + row * out_step + columns, (values * scale).to(out.dtype.element_ty))


@triton.jit
def _copy(
    src: tl.tensor,
    dst: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    i = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    j = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    inside = (i < m) & (j < n)
    tl.store(dst + i * n + j, tl.load(src + i * n + j, inside), inside)


def rmsnorm(x: Any, weight: Any, out: Any) -> None:
    m, n = x.shape
    _rmsnorm[(m,)](x, weight, out, x.stride(0), out.stride(0), 1e-6, n)


def tile_copy(src: Any, dst: Any) -> None:
    m, n = src.shape
    _copy[(-(-m // TILE_ROWS), -(-n // TILE_COLUMNS))](src, dst, m, n, TILE_ROWS, TILE_COLUMNS)
