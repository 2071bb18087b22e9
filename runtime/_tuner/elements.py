"""Makes and reads tensor elements on the host, with no NumPy."""

import functools
import itertools
import math
import random
import struct
from collections.abc import Sequence

from .._arguments.tensor import Tensor
from .._formats.dtypes import DTYPES
from .._formats.operations import bits_to_float, float_to_bits

_PERIOD = 16381  # a prime, so that no row or tile lines up with the repeats
_FORMATS = {
    "bool": "B",
    "u8": "B",
    "u16": "H",
    "u32": "I",
    "u64": "Q",
    "i8": "b",
    "i16": "h",
    "i32": "i",
    "i64": "q",
    "f16": "e",
    "f32": "f",
    "f64": "d",
}


def element_bytes(dtype: str) -> int:
    """On the host, where a packed element takes a byte."""
    return max(DTYPES[dtype].bits // 8, 1)


def span_bytes(tensor: Tensor) -> int:
    if 0 in tensor.shape:
        return 0
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    return -(-(last + 1) * DTYPES[tensor.dtype].bits // 8)


def _small_float(code: int, exponent_bits: int, fraction_bits: int) -> float:
    exponent, fraction = divmod(code % (1 << exponent_bits + fraction_bits), 1 << fraction_bits)
    scale = max(exponent, 1) - ((1 << exponent_bits - 1) - 1) - fraction_bits
    value = math.ldexp(fraction | (exponent > 0) << fraction_bits, scale)
    return -value if code >> exponent_bits + fraction_bits else value


@functools.cache
def _values(dtype: str) -> list[float]:
    """The value of each code, for the dtypes that `struct` does not know."""
    codes = range(1 << DTYPES[dtype].bits)
    if dtype == "bf16":
        return [bits_to_float(dtype, code) for code in codes]
    if dtype == "f8e5m2":
        return [bits_to_float("f16", code << 8) for code in codes]
    if dtype == "f8e4m3":
        return [math.nan if code & 127 == 127 else _small_float(code, 4, 3) for code in codes]
    if dtype == "f8e8m0":
        return [math.nan if code == 255 else 2.0 ** (code - 127) for code in codes]
    if dtype == "i4":
        return [(code ^ 8) - 8 for code in codes]
    return [_small_float(code, int(dtype[3]), int(dtype[5])) for code in codes]  # as in f6e2m3


def decode(dtype: str, content: bytes) -> Sequence[float]:
    if dtype in _FORMATS:
        return struct.unpack(f"={len(content) // element_bytes(dtype)}{_FORMATS[dtype]}", content)
    codes = memoryview(content).cast("H") if dtype == "bf16" else content
    return list(map(_values(dtype).__getitem__, codes))


@functools.lru_cache(maxsize=256)
def random_block(dtype: str, seed: int) -> bytes:
    """Finite floats of about unit size, to be repeated through a tensor."""
    generator, size = random.Random(seed), element_bytes(dtype)
    if DTYPES[dtype].bits < 8:
        return generator.randbytes(_PERIOD)
    if size == 1:
        codes = [code for code, value in enumerate(_values(dtype)) if 0.25 <= abs(value) <= 2]
        return bytes(generator.choices(codes, k=_PERIOD))
    words = (float_to_bits(dtype, generator.uniform(-1, 1)) for _ in range(_PERIOD))
    return b"".join(word.to_bytes(size, "little") for word in words)


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, outermost first."""
    return sorted(range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis])


def _unpack(packed: bytes, bits: int) -> bytes:
    """A byte for each element. Three bytes hold a whole number of them, lowest bits first."""
    packed += bytes(-len(packed) % 3)
    groups, each = len(packed) // 3, 24 // bits
    whole = int.from_bytes(packed, "little")
    mask = int.from_bytes(bytes([(1 << bits) - 1, 0, 0]) * groups, "little")
    spread = bytearray(groups * each)
    for place in range(each):
        spread[place::each] = (whole >> place * bits & mask).to_bytes(len(packed), "little")[::3]
    return bytes(spread)


def gather(tensor: Tensor, span: bytes, order: Sequence[int]) -> bytes:
    """The elements in `span`, without the gaps between them, with the axes in `order`."""
    if 0 in tensor.shape:
        return b""
    if (bits := DTYPES[tensor.dtype].bits) < 8:
        span = _unpack(span, bits)
    run = size = element_bytes(tensor.dtype)
    axes = [(tensor.shape[a], tensor.strides[a] * size) for a in order if tensor.shape[a] > 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    starts = map(sum, itertools.product(*([i * step for i in range(n)] for n, step in axes)))
    return b"".join(span[start : start + run] for start in starts)
