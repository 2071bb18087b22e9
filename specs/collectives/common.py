"""What the collectives' kernels share. A thread has one fragment: eight bf16 values of a token."""

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, cute

from builder.device import words

FRAGMENT = 8
GENERATIONS = 3
THREADS = 128


def launch_for_each_fragment(
    kernel: Any,
    tokens: Int32,
    columns: Int32,
    stream: CUstream,
    threads: int = THREADS,
    roomy: bool = False,
) -> None:
    """Unless a kernel is `roomy`, ptxas saves registers by having fewer loads in flight."""
    kernel.launch(
        grid=(cute.ceil_div(columns, FRAGMENT * threads), tokens, 1),
        block=(threads, 1, 1),
        min_blocks_per_mp=int(roomy),
        stream=stream,
        use_pdl=True,
    )


def own_place(threads: int = THREADS) -> tuple[Int32, Int32]:
    """This thread's token and first column."""
    block, token, _ = cute.arch.block_idx()
    return token, (block * threads + cute.arch.thread_idx()[0]) * FRAGMENT


def read(tensor: cute.Tensor, *index: Any) -> cute.TensorSSA:
    return words.to_floats(words.load_pinned(words.address_of(tensor, *index)), tensor.element_type)


def write(values: cute.TensorSSA, tensor: cute.Tensor, *index: Any) -> None:
    packed = words.from_floats(values, tensor.element_type)
    words.store_pinned(words.address_of(tensor, *index), packed)


def rounded(values: cute.TensorSSA) -> cute.TensorSSA:
    return words.to_floats(words.from_floats(values, BFloat16), BFloat16)


def sum_of(values: cute.TensorSSA) -> Float32:
    return values.reduce(cute.ReductionOp.ADD, 0.0, 0)


def to_one(base: Int64) -> Callable[[Int64, Sequence[Int32]], None]:
    """As `Everyone.store`, for one rank's copy."""
    return lambda offset, fragment: words.store_volatile(base + offset, fragment)
