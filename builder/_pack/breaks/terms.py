"""Expressions over whole numbers of any size. Each knows its range, and simplifies itself by it.

Equal terms are one object. A condition is a term that is 0 or 1.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable

Operator = Callable[..., "Term"]


class Term:
    """Its values are among `low`, `low + step` and so on up to `high`. A constant's step is 0."""

    __slots__ = ("__weakref__", "high", "low", "operands", "operator", "step", "variables")
    operator: Operator | str  # a variable has its name here
    operands: tuple["Term", ...]
    low: int
    high: int
    step: int
    variables: frozenset["Term"]


_terms: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def term(
    operator: Operator | str, operands: tuple[Term, ...], low: int, high: int, step: int = 1
) -> Term:
    high -= (high - low) % (step or 1)
    if low == high:
        operator, operands, step = "", (), 0
    key = (operator, operands, low, high, step)
    if (found := _terms.get(key)) is None:
        found = _terms[key] = Term()
        found.operator, found.operands, found.low, found.high, found.step = key
        own = [found] if step and not operands else []
        found.variables = frozenset(own).union(*(operand.variables for operand in operands))
    return found


@functools.lru_cache(4096)
def constant(value: int) -> Term:
    return term("", (), value, value)


FALSE, TRUE = ZERO, ONE = constant(0), constant(1)


def variable(name: str, low: int, high: int, multiple: int = 1) -> Term:
    return term(name, (), -(-low // multiple) * multiple, high, multiple)


def rewritten(root: Term, replace: Callable[[Term], Term | None], done: dict[Term, Term]) -> Term:
    """Rebuilds a term from its leaves up, except where `replace` has an answer."""
    if (found := done.get(root)) is None:
        if (found := replace(root)) is None:
            operands = tuple(rewritten(operand, replace, done) for operand in root.operands)
            found = root
            if operands != root.operands and callable(root.operator):
                found = root.operator(*operands)
        done[root] = found
    return found


def _with_constant(a: Term, operator: Operator) -> tuple[Term, int] | None:
    """Reads `a` as this operator on a term and a constant."""
    if a.operator is operator and not a.operands[1].step:
        return a.operands[0], a.operands[1].low
    return None


def _rounded_up(quotient: Term, carry: Term) -> Term | None:
    """Compilers spell a division that rounds up as a quotient, and a carry if there is a rest."""
    if quotient.operator is divide and not (size := quotient.operands[1]).step:
        whole = quotient.operands[0]
        if negation(equal(remainder(whole, size), ZERO)) is carry:
            return divide(add(whole, constant(size.low - 1)), size)
    return None


def add(a: Term, b: Term) -> Term:
    a, b = (a, b) if a.step else (b, a)
    if b is ZERO:
        return a
    if not b.step and (inner := _with_constant(a, add)):
        return add(inner[0], constant(inner[1] + b.low))
    if b.operator is negation and (ceiling := _rounded_up(a, b)):
        return ceiling
    return term(add, (a, b), a.low + b.low, a.high + b.high, math.gcd(a.step, b.step))


def multiply(a: Term, b: Term) -> Term:
    a, b = (a, b) if a.step else (b, a)
    if b is ONE:
        return a
    if not b.step and (inner := _with_constant(a, multiply)):
        return multiply(inner[0], constant(inner[1] * b.low))
    if not b.step and a.operator is add:
        return add(*(multiply(operand, b) for operand in a.operands))
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    step = math.gcd(a.low * b.step, b.low * a.step, a.step * b.step)
    return term(multiply, (a, b), min(corners), max(corners), step)


def subtract(a: Term, b: Term) -> Term:
    return add(a, multiply(b, constant(-1)))


def divide(a: Term, b: Term) -> Term:
    """Rounds down. Here and in `remainder`, a divisor below 1 is taken for 1."""
    if b.high <= 1:
        return a
    corners = [x // max(y, 1) for x in (a.low, a.high) for y in (b.low, b.high)]
    step = a.step // b.low if not b.step and a.step % b.low == 0 else 1
    return term(divide, (a, b), min(corners), max(corners), step)


def remainder(a: Term, b: Term) -> Term:
    if b.high <= 1:
        return ZERO
    if b.step:
        return term(remainder, (a, b), 0, b.high - 1)
    while a.operator in (remainder, wrap_signed) and not (size := a.operands[1]).step:
        if size.low % b.low:
            break
        a = a.operands[0]
    if a.low // b.low == a.high // b.low:
        return add(a, constant(a.low % b.low - a.low))
    step = math.gcd(a.step, b.low)
    return term(remainder, (a, b), a.low % step, b.low - 1, step)


def wrap_signed(a: Term, size: Term) -> Term:
    """Wraps into a range of this constant size round 0."""
    half = size.low // 2
    while a.operator in (remainder, wrap_signed) and not (inner := a.operands[1]).step:
        if inner.low % size.low:
            break
        a = a.operands[0]
    if (turns := (a.low + half) // size.low) == (a.high + half) // size.low:
        return add(a, constant(-turns * size.low))
    step = math.gcd(a.step, size.low)
    return term(wrap_signed, (a, size), (a.low + half) % step - half, half - 1, step)


def at_most(a: Term, b: Term) -> Term:
    if a is b or a.high <= b.low or a.low > b.high:
        return constant(int(a.low <= b.high))
    if not a.step:
        return negation(at_most(b, constant(a.low - 1)))
    if not b.step:
        if (a.low, a.high) == (0, 1):
            return negation(a)
        if inner := _with_constant(a, add):
            return at_most(inner[0], constant(b.low - inner[1]))
        if inner := _with_constant(a, multiply):
            if inner[1] < 0:
                return at_most(constant(-(b.low // -inner[1])), inner[0])
            return at_most(inner[0], constant(b.low // inner[1]))
        if inner := _with_constant(a, divide):
            return at_most(inner[0], constant((b.low + 1) * inner[1] - 1))
    return term(at_most, (a, b), 0, 1)


def within(a: Term, low: int, high: int, multiple: int = 1) -> Term:
    divides = equal(remainder(a, constant(multiple)), ZERO)
    return every([at_most(constant(low), a), at_most(a, constant(high)), divides])


def equal(a: Term, b: Term) -> Term:
    a, b = (a, b) if a.step else (b, a)
    if a is b:
        return TRUE
    if a.high < b.low or b.high < a.low or (a.low - b.low) % math.gcd(a.step, b.step):
        return FALSE
    if not b.step:
        if (
            (inner := _with_constant(a, remainder))
            and b is ZERO
            and max(-inner[0].low, inner[0].high) < inner[1]
        ):
            return equal(inner[0], ZERO)
        if b.low in (a.low, a.high):
            return at_most(a, b) if b.low == a.low else at_most(b, a)
        if inner := _with_constant(a, add):
            return equal(inner[0], constant(b.low - inner[1]))
        if inner := _with_constant(a, multiply):
            return equal(inner[0], constant(b.low // inner[1]))
    for whole, rounded in ((a, b), (b, a)):
        inner = _with_constant(rounded, multiply)
        if inner and _with_constant(inner[0], divide) == (whole, inner[1]):
            return equal(remainder(whole, rounded.operands[1]), ZERO)
    return term(equal, (a, b), 0, 1)


def negation(a: Term) -> Term:
    if not a.step:
        return constant(1 - a.low)
    return a.operands[0] if a.operator is negation else term(negation, (a,), 0, 1)


def both(a: Term, b: Term) -> Term:
    a, b = (a, b) if a.step else (b, a)
    if b is TRUE or a is b:
        return a
    return FALSE if b is FALSE or negation(a) is b else term(both, (a, b), 0, 1)


def either(a: Term, b: Term) -> Term:
    return negation(both(negation(a), negation(b)))


def every(conditions: Iterable[Term]) -> Term:
    return functools.reduce(both, conditions, TRUE)


def choice(condition: Term, a: Term, b: Term) -> Term:
    if a is b or not condition.step:
        return a if condition is TRUE else b
    if min(a.low, b.low) == 0 and max(a.high, b.high) == 1 and not (a.step and b.step):
        condition, a, b = (condition, a, b) if a.step else (negation(condition), b, a)
        return both(condition, a) if b is FALSE else either(negation(condition), a)
    if condition.operator is negation:
        condition, a, b = condition.operands[0], b, a
    if a.operator is divide and add(a, ONE) is b and (up := _rounded_up(a, negation(condition))):
        return up
    low, high = min(a.low, b.low), max(a.high, b.high)
    if condition is at_most(a, b) or negation(condition) is at_most(b, a):
        high = min(a.high, b.high)
    elif condition is at_most(b, a) or negation(condition) is at_most(a, b):
        low = max(a.low, b.low)
    return term(choice, (condition, a, b), low, high, math.gcd(a.step, b.step, a.low - b.low))


def product(factors: Iterable[Term]) -> Term:
    return functools.reduce(multiply, factors, ONE)


def magnitude(a: Term) -> Term:
    return choice(at_most(ZERO, a), a, subtract(ZERO, a))


def opaque(compute: Callable[..., int], bits: int) -> Operator:
    """An operator of which only the width is known, until all its operands are constants."""

    def operator(*operands: Term) -> Term:
        if any(operand.step for operand in operands):
            return term(operator, operands, 0, (1 << bits) - 1)
        return constant(compute(*(operand.low for operand in operands)))

    return operator
