"""A small library that knows nothing of Cubinet, with each kind of input that a trace can have."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import cutlass
import cutlass.utils
from cutlass import cute

BIAS = 1.0
COUNTS = []
TABLE = [0] * 8
THREADS = {("TFloat32", "Float4E2M1FNx2"): 2}


class Pair(NamedTuple):
    alpha: cutlass.Float32
    extra: cute.Tensor | None


def shift(value):
    value += TABLE[5]
    return value + math.sqrt(BIAS) + float(Path(__file__).with_name("offset.txt").read_text())


class Scale:
    threads = 128

    def __init__(self, factor, activation):
        self.factor, self.activation = factor, activation

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, alpha: cutlass.Float32):
        index = cute.arch.block_idx()[0] * self.threads + cute.arch.thread_idx()[0]
        if index < cute.size(x):
            out[index] = shift(self.activation(x[index]) * alpha * self.factor)

    @cute.jit
    def __call__(self, x, out, pair: Pair, rounds: cutlass.Constexpr, stream, spare: int = 3):
        self.factor = self.factor * 2  # A second trace of this object gives another kernel.
        blocks = cute.ceil_div(cute.size(x), self.threads)
        grid = [blocks, rounds * int(os.environ.get("LIBRARY_ROWS", "1")), spare]
        self.kernel(x, out, pair.alpha).launch(grid=grid, block=[self.threads, 1, 1], stream=stream)


def capped(limit):
    @cute.jit
    def cap(value):
        return value / limit

    return cap


def minted(threads):
    """A class that only looks importable, with a method that `exec` made."""
    names = {"STEP": 3.0}
    exec(compile("def step(value):\n    return value + STEP\n", "<minted>", "exec"), names)
    step = names["step"]

    class Local(Scale):
        def __init__(self):
            super().__init__(1.0, step)

    made = type(f"Minted{threads}", (Local,), {"threads": threads, "__module__": __name__})
    globals()[made.__name__] = made
    return made


@cute.kernel
def fill_kernel(pointer: cute.Pointer, value: cutlass.Int32):
    cute.make_tensor(pointer, cute.make_layout(1))[0] = value


@cute.jit
def fill(pointer: cute.Pointer, value: cutlass.Int32):
    fill_kernel(pointer, value).launch(grid=[1, 1, 1], block=[1, 1, 1])


@cute.jit
def counting(pointer: cute.Pointer):
    COUNTS.append(1)
    fill_kernel(pointer, len(COUNTS)).launch(grid=[1, 1, 1], block=[1, 1, 1])


@cute.jit
def in_pairs(pointer: cute.Pointer):
    blocks = 2 * cutlass.utils.HardwareInfo().get_max_active_clusters(2)
    fill_kernel(pointer, 0).launch(grid=[blocks, 1, 1], block=[1, 1, 1], cluster=[2, 1, 1])


class Widths:
    extra = 0

    @classmethod
    def blocks(cls):
        return 1 + cls.extra

    @classmethod
    @cute.jit
    def launch(cls, out, rounded, pairs, blocks: cutlass.Constexpr):
        threads = THREADS[rounded.dtype.__name__, pairs.element_type.__name__]
        grid = [blocks(), cls.extra + 1, cute.size(pairs)]
        fill_kernel(out, 0).launch(grid=grid, block=[threads, 1, 1])


class Wider(Widths):
    extra = 2
