"""Floats as the 32-bit words that hold them in memory.

A predicated load of 16-bit elements is unpacked inside its branch, which waits for it there and so
serialises the loads after it. A load of words is not.
"""

from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32, cute

from ._tracing import pure_ptx

__all__ = ["pack", "unpack"]


def _as(values: cute.TensorSSA, dtype: Any) -> cute.Tensor:
    """The same bits as a flat fragment of another type."""
    held = cute.make_rmem_tensor(cute.size(values.shape), values.element_type)
    held.store(values.reshape(held.shape))
    return cute.recast_tensor(held, dtype)


def _rescaled(values: cute.TensorSSA, shape: Any, size: int) -> cute.TensorSSA:
    """`values` in `shape`, with its first axis stretched or shrunk to make up `size`."""
    first, *rest = shape if isinstance(shape, tuple) else (shape,)
    stretched = first * size // cute.size(shape)
    return values.reshape((stretched, *rest) if isinstance(shape, tuple) else stretched)


def _halves(word: Int32, dtype: Any) -> tuple[Float32, Float32]:
    if dtype is BFloat16:  # The compiler's own conversion takes three instructions for a pair.
        return (word << 16).bitcast(Float32), (word & -0x10000).bitcast(Float32)
    # The compiler would move its own conversion into the branch of a load that has fixed padding.
    low, high = pure_ptx(
        "{ .reg .f16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }",
        [Float32, Float32],
        [word],
    )
    return low, high


def unpack(words: cute.TensorSSA, dtype: Any) -> cute.TensorSSA:
    """The bf16, f16 or f32 elements in i32 `words`, as f32. The first axis grows to hold them."""
    if dtype in (BFloat16, Float16):
        flat = _as(words, Int32)
        held = cute.make_rmem_tensor(2 * cute.size(flat), Float32)
        for index in range(cute.size(flat)):
            held[2 * index], held[2 * index + 1] = _halves(flat[index], dtype)
        values = held.load()
    else:
        values = _as(words, dtype).load().to(Float32)
    return _rescaled(values, words.shape, cute.size(values.shape))


def pack(values: cute.TensorSSA, dtype: Any) -> cute.TensorSSA:
    """`values` rounded to nearest even in `dtype`, as i32 words."""
    words = _as(values.to(dtype), Int32).load()
    return _rescaled(words, values.shape, cute.size(words.shape))
