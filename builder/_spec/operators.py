"""The operators and functions of spec expressions. On run-time values they build `Late` trees."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from runtime._formats.dtypes import DType, find_dtype
from runtime._formats.targets import find_target

from .values import Late, is_dim, shown, variable

MAX_INTEGER = 1 << 127
_MAX_LATE_POWER = 8
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "gcd": math.gcd,
    "min": min,
    "max": max,
}
_INTEGERS_ONLY = ("<<", ">>", "&", "|", "^", "gcd")


class Invalid(Exception):
    """An expression cannot be evaluated. Its formula adds the location."""


def kind_of(value: Any, doing: str) -> type:
    if isinstance(value, Late):
        return value.kind
    if type(value) not in (int, float, bool):
        raise Invalid(f"{doing} needs a number, got {shown(value)}")
    return type(value)


def truth(value: Any) -> bool | Late:
    if isinstance(value, Late):
        return value if value.kind is bool else Late("!=", bool, (value, 0))
    if isinstance(value, str):
        raise Invalid(
            f"expected true or false, got {shown(value)}. Only true and false are booleans; "
            "yes, no, on and off are text"
        )
    return bool(value)


def arithmetic(symbol: str, a: Any, b: Any) -> Any:
    kinds = {kind_of(a, symbol), kind_of(b, symbol)}
    if float in kinds and symbol in _INTEGERS_ONLY:
        hint = ". A power is written **" * (symbol == "^")
        raise Invalid(f"{symbol} needs integers, got a float{hint}")
    if symbol == "^" and b in (2, 3) and is_dim(a):
        raise Invalid(
            f"`^` is exclusive or, and not a power. Write `{a.operands[0]} ** {b}` for the power, "
            f"or `{b:#x} ^ {a.operands[0]}` for the bits"
        )
    if symbol in ("/", "//", "%") and b == 0:
        raise Invalid("division by zero")
    if isinstance(a, Late) or isinstance(b, Late):
        return _late_arithmetic(symbol, a, b, float if float in kinds or symbol == "/" else int)
    try:
        if symbol in ("**", "<<") and float not in kinds and b > 256:
            raise OverflowError
        result = _ARITHMETIC[symbol](a, b)
        if type(result) is complex or (type(result) is int and abs(result) > MAX_INTEGER):
            raise OverflowError
    except (ArithmeticError, ValueError):
        raise Invalid(f"{a} {symbol} {b} is out of range") from None
    return result


def _late_arithmetic(symbol: str, a: Any, b: Any, kind: type) -> Any:
    if kind is float and symbol in ("//", "%"):
        raise Invalid(f"at run time, {symbol} needs integers")
    if kind is int and symbol in ("**", "<<", ">>"):
        most = _MAX_LATE_POWER if symbol == "**" else 62
        if isinstance(b, Late) or not 0 <= b <= most:
            raise Invalid(f"at run time, {symbol} needs a fixed right side from 0 to {most}")
        if symbol == "**":
            return functools.reduce(lambda x, _: arithmetic("*", x, a), range(b), 1)
        return Late("*" if symbol == "<<" else "//", int, (a, 1 << b))
    return Late(symbol, kind, (a, b))


def negate(value: Any) -> bool | Late:
    condition = truth(value)
    return Late("not", bool, (condition,)) if isinstance(condition, Late) else not condition


def choose(condition: Late, a: Any, b: Any) -> Late:
    kinds = {kind_of(value, "a choice made at run time") for value in (a, b)}
    kind = next(kind for kind in (float, int, bool) if kind in kinds)
    return Late("if", kind, (condition, a, b))


def both(a: bool | Late, b: bool | Late) -> Any:
    if not isinstance(a, Late):
        return a and b
    return a if b is True else choose(a, b, False)


def either(a: bool | Late, b: bool | Late) -> Any:
    if not isinstance(a, Late):
        return a or b
    return a if b is False else choose(a, True, b)


def compare(symbol: str, a: Any, b: Any) -> bool | Late:
    if symbol in ("not in", "!="):
        return negate(compare("in" if symbol == "not in" else "==", a, b))
    if symbol == "in":
        if type(b) is not tuple:
            raise Invalid(f"`in` needs a list on its right, got {shown(b)}")
        return functools.reduce(either, (compare("==", a, item) for item in b), False)
    if symbol in (">", ">="):
        return compare(symbol.replace(">", "<"), b, a)
    if symbol == "==" and type(a) is type(b) is tuple:
        pairs = (compare("==", x, y) for x, y in zip(a, b, strict=False))
        return functools.reduce(both, pairs, len(a) == len(b))
    if symbol == "==" and (a is None or b is None):  # A scalar is null where its `if` is false.
        return _equal(a, b)
    if symbol == "==" and not isinstance(a, Late) and not isinstance(b, Late):
        return _equal(a, b)
    kind_of(a, "a comparison"), kind_of(b, "a comparison")
    if isinstance(a, Late) or isinstance(b, Late):
        return Late(symbol, bool, (a, b))
    return bool(a < b if symbol == "<" else a <= b)


def _equal(a: Any, b: Any) -> bool:
    """Text equals the dtype, the target or the null that it spells."""
    for known, text in ((a, b), (b, a)):
        if isinstance(text, str):
            if known is None:  # On an axis, `none` is text.
                return text.lower() == "none"
            if isinstance(known, DType):
                return known == find_dtype(text)
            if (target := find_target(text)) and known == str(target):
                return True
    return bool(a == b)


def index(items: Any, position: Any) -> Any:
    if type(items) is not tuple or type(position) is not int:
        raise Invalid(f"expected a list and a fixed index, got {shown(items)}, {shown(position)}")
    if not -len(items) <= position < len(items):
        raise Invalid(f"index {position} is outside {shown(items)}")
    return items[position]


def _folding(symbol: str) -> Callable[..., Any]:
    def fold(*values: Any) -> Any:
        items = values[0] if len(values) == 1 and type(values[0]) is tuple else values
        if not items:
            raise Invalid(f"{symbol} needs at least one number")
        kind_of(items[0], symbol)
        return functools.reduce(lambda a, b: arithmetic(symbol, a, b), items)

    return fold


def _ceil_div(a: Any, b: Any) -> Any:
    return arithmetic("-", 0, arithmetic("//", arithmetic("-", 0, a), b))


def _bits(dtype: Any) -> int:
    if not isinstance(dtype, DType):
        raise Invalid(f"bits needs a dtype, got {shown(dtype)}")
    return dtype.bits


def _length(items: Any) -> int:
    if type(items) is not tuple:
        raise Invalid(f"len needs a list, got {shown(items)}")
    return len(items)


def active_clusters(size: Any) -> Late:
    if type(size) is not int or not 1 <= size <= 16:
        raise Invalid(f"active_clusters needs a fixed cluster size from 1 to 16, got {shown(size)}")
    return variable(f"device.active_clusters({size})")


# name: (function, its number of arguments, or None for any)
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "min": (_folding("min"), None),
    "max": (_folding("max"), None),
    "gcd": (_folding("gcd"), None),
    "ceil_div": (_ceil_div, 2),
    "abs": (lambda a: arithmetic("max", a, arithmetic("-", 0, a)), 1),
    "bits": (_bits, 1),
    "len": (_length, 1),
    "active_clusters": (active_clusters, 1),
}
