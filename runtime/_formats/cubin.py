"""Checks a cubin's frame. The driver takes no length, and would compile PTX if given some."""

from __future__ import annotations

import struct

from .schema import require
from .targets import Target

_HEADER = struct.Struct("<4sBBxxB7xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<4xI16xQQ")
_SEGMENT = struct.Struct("<8xQ16xQ")
_MACHINE_CUDA = 190
_SECTIONS_WITHOUT_BYTES = 8


def check_cubin(image: bytes, target: Target) -> None:
    require(len(image) >= _HEADER.size, "an ELF file", f"{len(image)} bytes")
    (magic, word, order, abi, _, machine, _, _, segments, sections, flags, _, *tables, _) = (
        _HEADER.unpack_from(image)
    )
    require((magic, word, order, machine) == (b"\x7fELF", 2, 1, _MACHINE_CUDA), "a cubin", magic)
    sm = (flags >> 8 if abi >= 8 else flags) & 0xFF
    require(sm == target.sm, f"code for {target}", f"sm_{sm}")

    def inside(offset: int, size: int) -> None:
        require(offset + size <= len(image), "a whole ELF file", f"{len(image)} bytes")

    segment_size, segment_count, section_size, section_count = tables
    require(section_size == 64 and segment_size in (0, 56), "ELF tables", tables)
    inside(segments, 56 * segment_count)
    inside(sections, 64 * section_count)
    for index in range(segment_count):
        inside(*_SEGMENT.unpack_from(image, segments + 56 * index))
    for index in range(section_count):
        kind, offset, size = _SECTION.unpack_from(image, sections + 64 * index)
        # NVIDIA's own section types include some that take no room in the file.
        if kind != _SECTIONS_WITHOUT_BYTES and kind < 0x70000000:
            inside(offset, size)
