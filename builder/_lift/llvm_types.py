"""LLVM types, and their natural layout in memory."""

import functools
from dataclasses import dataclass

from .._errors import VariantError

FLOAT_KINDS = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}


class Unliftable(VariantError):
    def __init__(self, what: str, remedy: str = "") -> None:
        text = f"the host function {what}, which a launch plan cannot express. {remedy}"
        super().__init__(text.strip())


@dataclass(frozen=True, eq=False)
class Type:
    text: str  # as LLVM writes it
    form: str  # integer, float, pointer, void, struct, packed, array or vector
    bits: int = 0
    members: tuple["Type", ...] = ()

    @property
    def is_scalar(self) -> bool:
        return self.form in ("integer", "float", "pointer")

    @property
    def kind(self) -> str:
        """Its type in a plan."""
        if not self.is_scalar:
            raise Unliftable(f"computes with the type {self.text}")
        return FLOAT_KINDS.get(self.text) or f"i{self.bits}"

    @property
    def stored_bytes(self) -> int:
        return -(-self.bits // 8)

    @functools.cached_property
    def alignment(self) -> int:
        if self.is_scalar:
            return _power_of_two(self.stored_bytes)
        if self.form == "vector":
            return _power_of_two(sum(member.size for member in self.members))
        return 1 if self.form == "packed" else max((m.alignment for m in self.members), default=1)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Of each member, and then of the end."""
        if self.form == "vector" and self.members[0].bits % 8:
            raise Unliftable(f"keeps the type {self.text} in memory")
        offsets, end = [], 0
        for member in self.members:
            offsets.append(end if self.form == "packed" else _round_up(end, member.alignment))
            end = offsets[-1] + member.size
        return [*offsets, end]

    @functools.cached_property
    def size(self) -> int:
        return _round_up(self.stored_bytes if self.is_scalar else self.offsets[-1], self.alignment)

    def leaves(self, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], "Type"]]:
        if self.is_scalar:
            return [(path, self)]
        return [leaf for i, m in enumerate(self.members) for leaf in m.leaves((*path, i))]


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
