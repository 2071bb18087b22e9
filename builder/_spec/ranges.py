"""Proves that a run-time condition holds for no call of a signature. In doubt, it may hold."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime._formats.dtypes import DTYPES
from runtime._formats.signature import Dim, ScalarRule, Signature

from .operators import Invalid, arithmetic
from .values import Late, variables_in

_CALLS_TO_TRY = 256


class _Range(NamedTuple):
    """The integers from `low` to `high` in steps of `step`, which is 0 for a single one."""

    low: int
    high: int
    step: int


_EITHER = _Range(0, 1, 1)


def _between(low: int, high: int, step: int = 1) -> _Range:
    return _Range(low, high, step if low < high else 0)


def _multiples(low: int, high: int, step: int) -> _Range:
    return _between(-(-low // step) * step, high // step * step, step)


def _verdict(always: bool, never: bool) -> _Range:
    return _between(int(always), int(not never))


def _arithmetic(symbol: str, a: _Range, b: _Range) -> _Range | None:
    if symbol == "%" and b.low > 0 and (a.step or b.step):
        if b.step:
            return _between(0, b.high - 1)
        step = math.gcd(a.step, b.low)
        return _between(a.low % step, a.low % step + b.low - step, step)
    is_monotonic = symbol in ("+", "-", "*", "min", "max") or (symbol == "//" and b.low > 0)
    if (a.step or b.step) and not is_monotonic:
        return None
    corners = [arithmetic(symbol, x, y) for x in a[:2] for y in b[:2]]
    steps = {
        **dict.fromkeys("+-", math.gcd(a.step, b.step)),
        "*": math.gcd(a.step * b.step, a.step * b.low, b.step * a.low),
    }
    return _between(min(corners), max(corners), steps.get(symbol, 1))


def _comparison(symbol: str, a: _Range, b: _Range) -> _Range:
    if symbol == "<":
        return _verdict(a.high < b.low, a.low >= b.high)
    if symbol == "<=":
        return _verdict(a.high <= b.low, a.low > b.high)
    step = math.gcd(a.step, b.step)
    differ = a.high < b.low or b.high < a.low or bool(step and (a.low - b.low) % step)
    same = a == b and not step
    return _verdict(same, differ) if symbol == "==" else _verdict(differ, same)


def _evaluate(value: Any, known: Mapping[str, _Range]) -> _Range | None:
    """None for floats, and for integers that could be anything."""
    if not isinstance(value, Late):
        is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < 1 << 53)
        return _between(int(value), int(value)) if is_whole else None
    if value.kind is float:
        return None
    unknown = _EITHER if value.kind is bool else None
    if value.operation == "variable":
        return known.get(value.operands[0], unknown)
    parts = [_evaluate(operand, known) for operand in value.operands]
    match value.operation, parts:
        case "if", [_Range(chosen, _, 0), yes, no]:
            return yes if chosen else no
        case "if", [_, _Range() as yes, _Range() as no]:
            return _between(min(yes.low, no.low), max(yes.high, no.high))
        case "not", [_Range(low, high, _)]:
            return _between(1 - high, 1 - low)
        case "<" | "<=" | "==" | "!=", [_Range() as a, _Range() as b]:
            return _comparison(value.operation, a, b)
        case symbol, [_Range() as a, _Range() as b]:
            try:
                return _arithmetic(symbol, a, b)
            except Invalid:
                return None
    return unknown


def may_hold(condition: bool | Late, signature: Signature) -> bool:
    if not isinstance(condition, Late):
        return condition
    return _may_hold(condition, signature.dims, signature.scalars)


@functools.lru_cache(1024)  # Most variants of a spec ask the same.
def _may_hold(condition: Late, dims: tuple[Dim, ...], scalars: tuple[ScalarRule, ...]) -> bool:
    known = {dim.name: _multiples(dim.min, dim.max, dim.multiple_of) for dim in dims}
    for rule in scalars:
        if not DTYPES[rule.dtype].is_float:
            bottom, top = DTYPES[rule.dtype].integer_range
            low = bottom if rule.min is None else int(rule.min)
            high = top if rule.max is None else int(rule.max)
            if (values := _multiples(low, high, rule.multiple_of)).low <= values.high:
                known[f"{rule.name}.value"] = values

    def is_possible(ranges: Mapping[str, _Range]) -> bool:
        return (_evaluate(condition, ranges) or _EITHER).high > 0

    if not is_possible(known):
        return False
    used = {name: known[name] for name in variables_in(condition) if name in known}
    if math.prod((r.high - r.low) // (r.step or 1) + 1 for r in used.values()) > _CALLS_TO_TRY:
        return True
    choices = [
        [_between(n, n) for n in range(r.low, r.high + 1, r.step or 1)] for r in used.values()
    ]
    return any(is_possible(dict(zip(used, c, strict=True))) for c in itertools.product(*choices))
