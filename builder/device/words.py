"""Loads and stores of 32, 64 or 128 bits, as tuples of i32 words at plain addresses.

The compiler never moves, merges or drops any of these, so one that follows a wait stays behind it.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64, cute

from . import packing

__all__ = [
    "address_of",
    "from_floats",
    "load_acquire",
    "load_pinned",
    "load_volatile",
    "prefetch",
    "store_pinned",
    "store_release",
    "store_volatile",
    "to_floats",
]

Words = tuple[Int32, ...]


def _operands(kind: str, first: int, count: int) -> tuple[str, str]:
    """An instruction's vector suffix, and its list of registers."""
    if count not in (1, 2, 4):
        raise ValueError(f"an access has 1, 2 or 4 words, not {count}")
    names = ", ".join(f"{{${kind}{first + index}}}" for index in range(count))
    return ("", names) if count == 1 else (f".v{count}", f"{{ {names} }}")


def _load(instruction: str, address: Int64, count: int) -> Words:
    suffix, names = _operands("w", 0, count)
    loaded = cute.arch.inline_ptx(
        f"{instruction}{suffix}.b32 {names}, [{{$r0}}];",
        write_only_types=[Int32] * count,
        read_only_args=[Int64(address)],
    )
    return (loaded,) if count == 1 else tuple(loaded)


def _store(instruction: str, address: Any, words: Sequence[Int32], kind: str = "b32") -> None:
    suffix, names = _operands("r", 1, len(words))
    cute.arch.inline_ptx(
        f"{instruction}{suffix}.{kind} [{{$r0}}], {names};",
        read_only_args=[address, *map(Int32, words)],
    )


def address_of(tensor: cute.Tensor, *index: Any) -> Int64:
    """Of that element, or of the first. It is worked out in 64 bits."""
    offset = sum(Int64(at) * stride for at, stride in zip(index, tensor.stride, strict=False))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


def prefetch(address: Int64) -> Int64:
    """Safe before the PDL wait, as L2 sees later stores. ptxas then works out the address early."""
    cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[Int64(address)])
    return address


def load_pinned(address: Int64, count: int = 4) -> Words:
    """An ordinary load, which a cache may answer."""
    return _load("ld.global", address, count)


def store_pinned(address: Int64, words: Sequence[Int32]) -> None:
    _store("st.global", Int64(address), words)


def load_volatile(address: Int64, count: int = 4) -> Words:
    """Sees what another block, GPU or the host stores. Each word arrives whole."""
    return _load("ld.volatile.global", address, count)


def store_volatile(address: Int64, words: Sequence[Int32]) -> None:
    _store("st.volatile.global", Int64(address), words)


def load_acquire(address: Int64) -> Int32:
    """At system scope: what was written before the matching release is visible after it."""
    return _load("ld.acquire.sys.global", address, 1)[0]


def store_release(address: Int64, word: Int32) -> None:
    _store("st.release.sys.global", Int64(address), [word])


def to_floats(words: Sequence[Int32], dtype: Any) -> cute.TensorSSA:
    held = cute.make_rmem_tensor(len(words), Int32)
    for index, word in enumerate(words):
        held[index] = word
    return packing.unpack(held.load(), dtype)


def from_floats(values: cute.TensorSSA, dtype: Any) -> Words:
    packed = packing.pack(values, dtype)
    return tuple(Int32(packed[index]) for index in range(cute.size(packed.shape)))
