"""What becomes of a group's sums. A lane has row `major`, and columns 2 * minor and the next."""

from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from access import load_if
from builder.device import words
from builder.device.flow import when
from flexible.results import swiglu
from warp_mma import lane_parts

from .plan import GROUP


class Plain(NamedTuple):
    out: cute.Tensor
    residual: cute.Tensor | None

    def read_addend(self, group: Int32, exists: Boolean) -> Int32:
        if self.residual is None:
            return Int32(0)
        major, minor = lane_parts()
        address = words.address_of(self.residual, major, group * GROUP + 2 * minor)
        return load_if(exists & (major < self.out.shape[0]), address, 1)[0]

    def write(self, group: Int32, pair: cute.TensorSSA, addend: Int32) -> None:
        (major, minor), dtype = lane_parts(), self.out.element_type
        if self.residual is not None:
            pair += words.to_floats((addend,), dtype)
        address = words.address_of(self.out, major, group * GROUP + 2 * minor)
        store = partial(words.store_pinned, address, words.from_floats(pair, dtype))
        when(major < self.out.shape[0], store)


class Gated(Plain):
    """A lane's two columns are a gate and its up."""

    def write(self, group: Int32, pair: cute.TensorSSA, addend: Int32) -> None:
        (major, minor), value = lane_parts(), swiglu(pair[0], pair[1]).to(self.out.element_type)
        at = major, group * (GROUP // 2) + minor
        when(major < self.out.shape[0], partial(self.out.__setitem__, at, value))
