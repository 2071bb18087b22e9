"""What a cubin says of its kernels: parameter sizes and resources."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from runtime._formats.device import RESERVED_SHARED_BYTES
from runtime._formats.targets import Target

_SIZED_RECORD = 4
_FRAME_SIZE, _STACK_SIZE, _PARAM, _REGISTERS, _LARGE_PARAM = 0x11, 0x12, 0x17, 0x2F, 0x45


class KernelInfo(NamedTuple):
    param_sizes: tuple[int, ...]
    registers: int
    local_bytes: int
    static_shared_bytes: int


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(data):
        form, key, size = struct.unpack_from("<BBH", data, position)
        position += 4
        if form == _SIZED_RECORD:
            yield key, data[position : position + size]
            position += size


def _param_sizes(data: bytes) -> tuple[int, ...]:
    sizes = {}
    for key, payload in _records(data):
        if key in (_PARAM, _LARGE_PARAM):
            ordinal, packed = struct.unpack("<4xH2xI", payload)
            sizes[ordinal] = packed >> 18 if key == _PARAM else packed & 0xFFFF
    return tuple(size for _, size in sorted(sizes.items()))


def read_kernels(image: bytes, target: Target) -> dict[str, KernelInfo]:
    elf = ELFFile(io.BytesIO(image))
    sections = {section.name: section for section in elf.iter_sections()}
    figures = {}
    for key, payload in _records(sections[".nv.info"].data() if ".nv.info" in sections else b""):
        if key in (_FRAME_SIZE, _STACK_SIZE, _REGISTERS):
            symbol, value = struct.unpack("<Ii", payload)
            figures[symbol, key] = max(value, 0)
    kernels = {}
    for index, symbol in enumerate(sections[".symtab"].iter_symbols()):
        if symbol["st_info"]["type"] == "STT_FUNC" and f".nv.constant0.{symbol.name}" in sections:
            shared = sections.get(f".nv.shared.{symbol.name}")
            # From sm_90, the section also counts what the driver reserves.
            reserved = RESERVED_SHARED_BYTES if target.sm >= 90 else 0
            kernels[symbol.name] = KernelInfo(
                _param_sizes(sections[f".nv.info.{symbol.name}"].data()),
                figures.get((index, _REGISTERS), 0),
                max(figures.get((index, key), 0) for key in (_FRAME_SIZE, _STACK_SIZE)),
                max(shared["sh_size"] - reserved, 0) if shared else 0,
            )
    return kernels
