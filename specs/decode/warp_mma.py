"""A warp's products on the tensor cores, by `mma.m16n8k16`. A lane is 4 * major + minor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import BFloat16, Float32, Int32, cute

from access import FOUR_RESULTS, lane_index


def lane_parts() -> tuple[Int32, Int32]:
    return lane_index() >> 2, lane_index() & 3


def mma(dtype: Any, a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Float32]) -> list[Float32]:
    kind = "bf16" if dtype is BFloat16 else "f16"
    result = cute.arch.inline_ptx(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {FOUR_RESULTS}, "
        "{ {$r0}, {$r1}, {$r2}, {$r3} }, { {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };",
        write_only_types=[Float32] * 4,
        read_only_args=[*a, *b, *c],
    )
    return list(result)


class Dots(NamedTuple):
    """The dot products of eight rows on the left with eight on the right.

    A sum does not mind the order of its terms, so a lane gives whole vectors of its rows `major`.
    The left operand has room for sixteen rows. Its lower ones take the second half of each vector.
    """

    upper: list[Float32]
    lower: list[Float32]

    def plus(self, dtype: Any, left: Sequence[Int32], right: Sequence[Int32]) -> "Dots":
        both = [left[word] for word in (0, 2, 1, 3)]
        return Dots(
            mma(dtype, both, right[:2], self.upper), mma(dtype, both, right[2:], self.lower)
        )

    def own(self) -> list[Float32]:
        """Of row `major` on the left, with rows 2 * minor and 2 * minor + 1 on the right."""
        return [self.upper[0] + self.lower[2], self.upper[1] + self.lower[3]]


def no_dots() -> Dots:
    return Dots([Float32(0)] * 4, [Float32(0)] * 4)
