"""Finds where the compiler drops the low bits of a TMA address or stride.

It does so without a word, and the kernel then reads the wrong memory. A plan refuses such a call.
"""

import re

from .calls import ENCODE
from .llvm_text import Function

MESSAGE = (
    "TMA needs its tensor's address and outer strides to be multiples of 16 bytes, and one is "
    "{} bytes over. Pad the rows, or pass a fresh copy"
)
_LOCAL = r"%[-\w.$]+"
_DESCRIPTOR = re.compile(r"alloca i64, i32 16, align 64")
_PACKING = ("and", "or", "shl", "lshr", "trunc", "zext")


def truncating_divisions(function: Function) -> set[str]:
    """The names of the divisions that must leave no remainder."""
    lines = [line for block in function.blocks.values() for line in block]
    definitions = dict(line.split(" = ", 1) for line in lines if line.startswith("%"))

    def root(pointer: str) -> str:
        while (text := definitions.get(pointer, "")).startswith("getelementptr"):
            pointer = re.findall(_LOCAL, text)[0] if "%" in text else ""
        return pointer

    stride_lists = {re.findall(r"ptr (\S+),", line)[3] for line in lines if f"@{ENCODE}(" in line}
    found, pending, seen = set(), [], set()
    for line in lines:
        if store := re.match(rf"store i64 ({_LOCAL}), ptr ({_LOCAL})", line):
            if _DESCRIPTOR.match(definitions.get(root(store[2]), "")):
                pending.append(store[1])
            elif root(store[2]) in stride_lists:
                scaled = re.fullmatch(rf"mul .*i64 ({_LOCAL}), 16", definitions.get(store[1], ""))
                if scaled and re.fullmatch(r"sdiv i64 \S+, 128", definitions.get(scaled[1], "")):
                    found.add(scaled[1])
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            text = definitions.get(name, "")
            if re.fullmatch(r"udiv i64 \S+, 16", text):
                found.add(name)
            elif text.startswith(_PACKING):
                pending += re.findall(_LOCAL, text)
    return found
