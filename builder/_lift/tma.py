"""Finds where the compiler drops bits of a TMA descriptor's address, strides or extents.

It does so without a word, and the kernel then reads the wrong memory. A plan refuses such a call.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .calls import ENCODERS
from .flow import Encode
from .graph import Node
from .llvm_text import Function

MESSAGE = (
    "TMA needs its tensor's address and outer strides to be multiples of 16 bytes, and one is "
    "{} bytes over. Pad the rows, or pass a fresh copy"
)
_LOCAL = r"%[-\w.$]+"
_DESCRIPTOR = re.compile(r"alloca i64, i32 16, align 64")
_PACKING = ("and", "or", "shl", "lshr", "trunc", "zext")


class Field(NamedTuple):
    name: str
    bits: int
    limits: tuple[int, int] | None
    remedy: str = ""
    inline: bool = False


_STRIDE = Field(
    "a stride in bytes, which must be from 0 to 2**40 - 1",
    64,
    (0, (1 << 40) - 1),
    "Split the call along that axis, or use memory whose rows are closer together",
)
_EXTENT = Field("an extent, which must be at most 2**32", 64, (0, 1 << 32), "Split the call")
_ADDRESS = Field("an address", 64, None)
_CORNER = Field(
    "a corner, which must be from -32768 to 32767", 32, (-32768, 32767), "Use less padding"
)
_ENCODED = {
    "address": _ADDRESS,
    "dims": _EXTENT._replace(name="an extent, which must be from 1 to 2**32", limits=(1, 1 << 32)),
    "strides": _STRIDE,
    "box": Field("a box's extent, which must be from 1 to 256", 32, (1, 256), "Use a smaller box"),
    "element_strides": Field("a step, which must be from 1 to 8", 32, (1, 8), "Use a smaller one"),
    **dict.fromkeys(("lower_corner", "upper_corner"), _CORNER),
    "channels": Field("a channel count, which must be from 1 to 256", 32, (1, 256), "Use fewer"),
    "pixels": Field("a pixel count, which must be from 1 to 1024", 32, (1, 1024), "Use fewer"),
}
# How the compiler starts to pack each field. A stride's low bits are packed like an address.
_INLINE = {
    "udiv i64 {}, 16": _ADDRESS,
    "lshr i64 {}, 36": _STRIDE._replace(inline=True),
    "sub i64 {}, 1": _EXTENT,
}


class Packing(NamedTuple):
    exact_divisions: set[str]  # the names of those that must leave no remainder
    stores: dict[str, list[tuple[Field, str]]]  # by its line, the values that each one packs


def encoded_fields(encode: Encode) -> Iterator[tuple[Field, Node]]:
    for name, argument in zip(encode.kind._fields, encode.arguments, strict=True):
        if name in _ENCODED:
            nodes = argument if isinstance(argument, tuple) else (argument,)
            yield from ((_ENCODED[name], node) for node in nodes)


def _packed_into(word: str, definitions: dict[str, str]) -> Iterator[tuple[str, Field, str]]:
    """The fields in a descriptor's word: the instruction that takes each, and its value."""
    pending, seen = [word], set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            text = definitions.get(name, "")
            operands = re.findall(_LOCAL, text)
            if field := operands and _INLINE.get(text.replace(operands[0], "{}", 1)):
                yield name, field, operands[0]
            elif text.startswith(_PACKING):
                pending += operands


def find_packing(function: Function) -> Packing:
    lines = [line for block in function.blocks.values() for line in block]
    definitions = dict(line.split(" = ", 1) for line in lines if line.startswith("%"))

    def root(pointer: str) -> str:
        while (text := definitions.get(pointer, "")).startswith("getelementptr"):
            pointer = re.findall(_LOCAL, text)[0] if "%" in text else ""
        return pointer

    encodes = (line for line in lines if any(f"@{name}(" in line for name in ENCODERS))
    stride_lists = {re.findall(r"ptr (\S+),", line)[3] for line in encodes}
    found = Packing(set(), {})
    for line in lines:
        if store := re.match(rf"store i64 ({_LOCAL}), ptr ({_LOCAL})", line):
            if _DESCRIPTOR.match(definitions.get(root(store[2]), "")):
                fields = list(_packed_into(store[1], definitions))
                found.exact_divisions.update(name for name, field, _ in fields if field is _ADDRESS)
                found.stores[line] = [(field, value) for _, field, value in fields]
            elif root(store[2]) in stride_lists:
                scaled = re.fullmatch(rf"mul .*i64 ({_LOCAL}), 16", definitions.get(store[1], ""))
                if scaled and re.fullmatch(r"sdiv i64 \S+, 128", definitions.get(scaled[1], "")):
                    found.exact_divisions.add(scaled[1])
    return found
