"""Helpers for code that takes a number either fixed or known only at run time."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import cutlass
from cutlass import Int32, cute

from runtime._jit.dsl import traced_major

Number: TypeAlias = int | Int32
T = TypeVar("T")
WARP = 32
VECTOR_BYTES = 16


def is_fixed(*values: Any) -> bool:
    return all(isinstance(value, int) for value in values)


def pick(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional with no branch, in the DSL type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))


def choose(condition: Any, if_true: Number, if_false: Number) -> Number:
    """The same for an Int32, which stays a Python integer where it can."""
    if is_fixed(condition):
        return if_true if condition else if_false
    return pick(condition, Int32(if_true), if_false)


def least(a: Number, b: Number) -> Number:
    return choose(a < b, a, b)


def greatest(a: Number, b: Number) -> Number:
    return choose(a < b, b, a)


def ceil_div(value: Number, divisor: Number) -> Number:
    return (value + (divisor - 1)) // divisor


def power_of_two_above(value: Number, most: int) -> Number:
    """The least power of two that is at least `value`, but no more than `most`."""
    result: Number = 1
    for exponent in range(most.bit_length() - 1):
        result = choose(value > 1 << exponent, 2 << exponent, result)
    return result


def power_of_two_below(value: Number, most: int) -> Number:
    """The greatest power of two that is at most `value` and `most`, or 1."""
    halves = (1 << exponent for exponent in range(most.bit_length() - 1))
    return 1 + sum(choose(value >= 2 * half, half, 0) for half in halves)


@cute.jit
def _branch(condition: Any, action: Callable[[], object]) -> None:
    if condition:
        action()


def when(condition: Any, action: Callable[[], object]) -> None:
    """An `if` for plain Python, whose objects the DSL's own cannot carry into a branch."""
    if not is_fixed(condition):
        _branch(condition, action)
    elif condition:
        action()


@cute.jit
def _fork(condition: Any, first: Callable[[], Any], second: Callable[[], Any], like: Any) -> Any:
    if condition:  # noqa: SIM108
        like = first()
    else:
        like = second()
    return like


def either(condition: Any, first: Callable[[], T], second: Callable[[], T], like: T) -> T:
    """`first() if condition else second()`, whose result has the types of `like`."""
    if is_fixed(condition):
        return first() if condition else second()
    return cast(T, _fork(condition, first, second, like))


@cute.jit
def _loop(start: Number, stop: Number, body: Callable[..., Any], carried: Any) -> Any:
    for index in cutlass.range(start, stop, unroll=1):
        carried = body(index, carried)
    return carried


def fold(start: Number, stop: Number, body: Callable[[Number, Any], Any], carried: Any) -> Any:
    """A loop for plain Python: `carried = body(index, carried)`."""
    if is_fixed(start, stop) and stop - start <= 1:
        return body(start, carried) if stop > start else carried
    return _loop(start, stop, body, carried)


def repeat(start: Number, stop: Number, body: Callable[[Number], None]) -> None:
    fold(start, stop, lambda index, _: body(index), None)


def pure_ptx(code: str, results: list[Any], operands: list[Any]) -> Any:
    """PTX that the compiler may move or drop. The DSL 4.8 cannot be told so, and keeps it."""
    can_tell = "has_side_effects" in inspect.signature(cute.arch.inline_ptx).parameters
    pure = {"has_side_effects": False} if can_tell else {}
    return cute.arch.inline_ptx(code, write_only_types=results, read_only_args=operands, **pure)


def is_hopper_or_later() -> bool:
    return traced_major() >= 9


def largest_cluster() -> int:
    """The blocks that a whole GPU of the target allows: 8 on Thor and on sm_12x."""
    return 16 if traced_major() <= 10 else 8
