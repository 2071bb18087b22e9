"""Entries for silent_built.yaml and silent_refused.yaml."""

import dataclasses

import cutlass
from cutlass import Int32, Int64, cute


@cute.kernel
def put(out, real, whole, flag):
    if flag:
        out[0] = real + whole


@cute.jit
def python_types(out, eps: float, count: int, flag: bool, stream: Int64):
    put(out, eps, count, flag).launch(grid=1, block=1, stream=stream)


@cute.jit
def typed(out, count: Int32):
    put(out, 1.0, count, True).launch(grid=1, block=1)


@dataclasses.dataclass
class Tiled:
    n: Int32
    tiles: Int32 = None

    def __post_init__(self):
        self.tiles = self.n // 128


@dataclasses.dataclass
class Flagged:
    n: Int32
    special: cutlass.Constexpr = False

    def __post_init__(self):
        self.special = bool(self.n == 4096)


@cute.jit
def with_struct(out, sizes):
    put(out, 1.0, sizes.n, True).launch(grid=1, block=1)
