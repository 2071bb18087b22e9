"""The arithmetic of plans. Every register is 64 bits, and narrower values are zero-extended."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Callable

from .._errors import Refusal
from .._records import Record
from .schema import INT64_MAX, INT64_MIN

INTEGER_BITS = {f"i{bits}": bits for bits in range(1, 65)}
FLOAT_FORMATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
C_LIBRARY = {
    **dict.fromkeys(
        ("sqrt", "log", "log2", "log10", "exp", "exp2", "sin", "cos", "tan", "tanh", "erf"), 1
    ),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "rint"), 1),
    **dict.fromkeys(("pow", "fmod", "fmin", "fmax", "atan2"), 2),
    "fma": 3,
}
DIVISION_FAULT = "the launch plan divides by zero, or its quotient overflows"


class Operation(Record):
    arity: int
    on_floats: bool
    apply: Callable[..., int]  # (type, *operands)


def unsigned(value: int, bits: int) -> int:
    return value & (1 << bits) - 1


def signed(value: int, bits: int = 64) -> int:
    sign = 1 << bits - 1
    return (unsigned(value, bits) ^ sign) - sign


def float_to_bits(kind: str, value: float) -> int:
    """Rounds to nearest even. Every NaN becomes the same one, so all hosts agree."""
    exponent_bits, fraction_bits = FLOAT_FORMATS[kind]
    infinity = (1 << exponent_bits) - 1 << fraction_bits
    if math.isnan(value):
        return infinity | 1 << fraction_bits - 1
    sign = (math.copysign(1, value) < 0) << exponent_bits + fraction_bits
    if math.isinf(value) or value == 0:
        return sign | (infinity if value else 0)
    lowest = 2 - (1 << exponent_bits - 1)
    exponent = max(math.frexp(value)[1] - 1, lowest)
    significand = round(math.ldexp(abs(value), fraction_bits - exponent))
    return sign | min((exponent - lowest << fraction_bits) + significand, infinity)


def bits_to_float(kind: str, bits: int) -> float:
    exponent_bits, fraction_bits = FLOAT_FORMATS[kind]
    exponent = unsigned(bits >> fraction_bits, exponent_bits)
    fraction = unsigned(bits, fraction_bits)
    if exponent == (1 << exponent_bits) - 1:
        value = math.nan if fraction else math.inf
    else:
        significand = fraction | (exponent > 0) << fraction_bits
        bias = (1 << exponent_bits - 1) - 1
        value = math.ldexp(significand, max(exponent, 1) - bias - fraction_bits)
    return -value if bits >> exponent_bits + fraction_bits & 1 else value


def _integer_to_float(kind: str, value: int) -> int:
    # A sticky low bit keeps the detour through a double from rounding twice.
    magnitude = abs(value)
    if kind != "f64" and magnitude >> 53:
        magnitude = magnitude & ~0x7FF | (0x800 if magnitude & 0x7FF else 0)
    return float_to_bits(kind, math.copysign(magnitude, value))


def _float_to_integer(bits: int, low: int, high: int) -> int:
    value = bits_to_float("f64", bits)
    return 0 if math.isnan(value) else int(min(max(value, low), high))


def _divide(a: int, b: int, limit: int) -> tuple[int, int]:
    quotient = 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if b == 0 or quotient >= limit:
        raise Refusal(DIVISION_FAULT)
    return quotient, a - quotient * b


def _exact(value: int) -> int:
    if not INT64_MIN <= value <= INT64_MAX:
        raise Refusal("an expression in the spec overflows 64 bits")
    return value


def _float_divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


@functools.cache
def _c_function(name: str, double: bool) -> Callable[..., float]:
    # The host function calls the C library; Python's math module would differ in the last bit.
    kind = ctypes.c_double if double else ctypes.c_float
    prototype = ctypes.PYFUNCTYPE(kind, *[kind] * C_LIBRARY[name])
    return prototype((name if double else name + "f", ctypes.CDLL("libm.so.6")))


def _on_integers(arity: int, compute: Callable[..., int]) -> Operation:
    def apply(kind: str, *operands: int) -> int:
        bits = INTEGER_BITS[kind]
        return compute(bits, *operands) & (1 << bits) - 1

    return Operation(arity, False, apply)


def _on_floats(arity: int, compute: Callable[..., float], compares: bool = False) -> Operation:
    def apply(kind: str, *operands: int) -> int:
        result = compute(*[bits_to_float(kind, operand) for operand in operands])
        return int(result) if compares else float_to_bits(kind, result)

    return Operation(arity, True, apply)


def _from_c_library(name: str) -> Operation:
    def apply(kind: str, *operands: int) -> int:
        values = [bits_to_float(kind, operand) for operand in operands]
        return float_to_bits(kind, _c_function(name, kind == "f64")(*values))

    return Operation(C_LIBRARY[name], True, apply)


OPERATIONS: dict[str, Operation] = {
    "move": _on_integers(1, lambda n, a: a),
    "select": _on_integers(3, lambda n, condition, a, b: a if condition else b),
    "add": _on_integers(2, lambda n, a, b: a + b),
    "sub": _on_integers(2, lambda n, a, b: a - b),
    "mul": _on_integers(2, lambda n, a, b: a * b),
    "udiv": _on_integers(2, lambda n, a, b: _divide(a, b, 1 << 64)[0]),
    "urem": _on_integers(2, lambda n, a, b: _divide(a, b, 1 << 64)[1]),
    "sdiv": _on_integers(2, lambda n, a, b: _divide(signed(a, n), signed(b, n), 1 << n - 1)[0]),
    "srem": _on_integers(2, lambda n, a, b: _divide(signed(a, n), signed(b, n), 1 << n - 1)[1]),
    "and": _on_integers(2, lambda n, a, b: a & b),
    "or": _on_integers(2, lambda n, a, b: a | b),
    "xor": _on_integers(2, lambda n, a, b: a ^ b),
    "shl": _on_integers(2, lambda n, a, b: a << b % n),
    "lshr": _on_integers(2, lambda n, a, b: a >> b % n),
    "ashr": _on_integers(2, lambda n, a, b: signed(a, n) >> b % n),
    "eq": _on_integers(2, lambda n, a, b: a == b),
    "ne": _on_integers(2, lambda n, a, b: a != b),
    "ult": _on_integers(2, lambda n, a, b: a < b),
    "ule": _on_integers(2, lambda n, a, b: a <= b),
    "slt": _on_integers(2, lambda n, a, b: signed(a, n) < signed(b, n)),
    "sle": _on_integers(2, lambda n, a, b: signed(a, n) <= signed(b, n)),
    "ctlz": _on_integers(1, lambda n, a: n - a.bit_length()),
    "cttz": _on_integers(1, lambda n, a: (a & -a).bit_length() - 1 if a else n),
    "ctpop": _on_integers(1, lambda n, a: a.bit_count()),
    "sext": Operation(1, False, lambda kind, a: unsigned(signed(a, INTEGER_BITS[kind]), 64)),
    "add_exact": _on_integers(2, lambda n, a, b: _exact(signed(a) + signed(b))),
    "sub_exact": _on_integers(2, lambda n, a, b: _exact(signed(a) - signed(b))),
    "mul_exact": _on_integers(2, lambda n, a, b: _exact(signed(a) * signed(b))),
    "gcd": _on_integers(2, lambda n, a, b: _exact(math.gcd(signed(a), signed(b)))),
    "fptosi": _on_integers(1, lambda n, a: _float_to_integer(a, -(1 << n - 1), (1 << n - 1) - 1)),
    "fptoui": _on_integers(1, lambda n, a: _float_to_integer(a, 0, (1 << n) - 1)),
    "sitofp": Operation(1, True, lambda kind, a: _integer_to_float(kind, signed(a))),
    "uitofp": Operation(1, True, _integer_to_float),
    "fpext": Operation(1, True, lambda kind, a: float_to_bits("f64", bits_to_float(kind, a))),
    "fptrunc": Operation(1, True, lambda kind, a: float_to_bits(kind, bits_to_float("f64", a))),
    "fadd": _on_floats(2, operator.add),
    "fsub": _on_floats(2, operator.sub),
    "fmul": _on_floats(2, operator.mul),
    "fdiv": _on_floats(2, _float_divide),
    "feq": _on_floats(2, operator.eq, compares=True),
    "flt": _on_floats(2, operator.lt, compares=True),
    "fle": _on_floats(2, operator.le, compares=True),
    **{name: _from_c_library(name) for name in C_LIBRARY},
}
