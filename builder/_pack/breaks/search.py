"""Looks for values at which some facts hold and every one of several options fails.

It cuts the variables' ranges into cells until each cell settles the matter. A search that ends
with no point and no cell left open is a proof that there is none.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from . import terms
from .terms import FALSE, TRUE, Term, at_most, both, equal, negation

_CELLS_FOR_A_POINT = 400  # so that one hard corner leaves time for the others
_LARGEST_FACTOR = 64

Conditions = tuple[Term, ...]  # all of which must hold


class _Cell(NamedTuple):
    ranges: Mapping[str, Term]  # the variables that have been narrowed
    facts: Conditions
    options: tuple[Conditions, ...]


def _flat(conditions: Iterable[Term]) -> Conditions:
    found: dict[Term, None] = {}
    pending = list(conditions)[::-1]
    while pending:
        if (condition := pending.pop()).operator is both:
            pending += condition.operands[::-1]
        elif condition is not TRUE:
            found[condition] = None
    return tuple(found)


class _Knowledge:
    """Simplifies conditions by facts: by the very same ones, and by the bounds that they set."""

    def __init__(self, facts: Conditions) -> None:
        self._truth: dict[Term, Term] = {}
        self._bounds: dict[Term, tuple[int, int]] = {}
        self._done: dict[Term, Term] = {}
        for fact in facts:
            holds = fact.operator is not negation
            atom = fact if holds else fact.operands[0]
            self._truth[atom] = TRUE if holds else FALSE
            if atom.operator is at_most or (atom.operator is equal and holds):
                a, b = atom.operands
                low, high = self._bounds.get(a, (a.low, a.high))
                if holds:
                    high = min(high, b.high)
                if atom.operator is equal or not holds:
                    low = max(low, b.low + (not holds))
                    self._truth[at_most(b, a)] = TRUE
                if atom.operator is equal:
                    self._truth[at_most(a, b)] = self._truth[equal(b, a)] = TRUE
                self._bounds[a] = low, high
        self.contradictory = any(low > high for low, high in self._bounds.values())

    def _answer(self, condition: Term) -> Term | None:
        if condition.step and condition in self._truth:
            return self._truth[condition]
        if condition.operator in (at_most, equal):
            a, b = condition.operands
            low, high = self._bounds.get(a, (a.low, a.high))
            if low > b.high or high < b.low:
                return TRUE if condition.operator is at_most and high < b.low else FALSE
            if condition.operator is at_most and high <= b.low:
                return TRUE
        if condition.operator in (terms.remainder, terms.wrap_signed):
            a, size = condition.operands
            low, high = self._bounds.get(a, (a.low, a.high))
            if low >= 0 and high < size.low // 2:
                return self.condition(a)
        return None

    def condition(self, condition: Term) -> Term:
        return terms.rewritten(condition, self._answer, self._done)

    def fact(self, fact: Term) -> Term:
        """Only its parts are simplified, since it is itself known."""
        if fact.operator is negation:
            return negation(self.fact(fact.operands[0]))
        return (
            fact.operator(*map(self.condition, fact.operands)) if callable(fact.operator) else fact
        )


def _settled(cell: _Cell) -> _Cell | None:
    """The cell without what it decides; None if it has no point of the kind that is wanted."""
    stated = _flat(cell.facts)
    facts = _flat(map(_Knowledge(stated).fact, stated))
    known = _Knowledge(facts)
    if FALSE in facts or known.contradictory or not set(facts).isdisjoint(map(negation, facts)):
        return None
    granted = {*stated, *facts}
    options = dict.fromkeys(
        _flat(known.condition(each) for each in _flat(option) if each not in granted)
        for option in cell.options
    )
    if () in options:
        return None
    return _Cell(cell.ranges, facts, tuple(each for each in options if FALSE not in each))


def _narrowed(cell: _Cell, old: Term, new: Term) -> _Cell:
    done = {old: new}

    def rewrite(conditions: Conditions) -> Conditions:
        return tuple(
            terms.rewritten(each, lambda part: None if old in part.variables else part, done)
            for each in conditions
        )

    ranges = {**cell.ranges, str(old.operator): new}
    return _Cell(ranges, rewrite(cell.facts), tuple(map(rewrite, cell.options)))


def _parts(root: Term, seen: set[Term]) -> Iterator[Term]:
    """The terms in it that are not constants, innermost first."""
    if root.step and root not in seen:
        seen.add(root)
        for operand in root.operands:
            yield from _parts(operand, seen)
        yield root


def _nearest_one(values: Term) -> int:
    return max(min(1 + (values.low - 1) % (values.step or 1), values.high), values.low)


def _cut(whole: Term, *limits: int) -> list[Term]:
    """Pieces that end at each limit, those with the plainest values first."""
    pieces, low = [], whole.low
    for limit in (*sorted(limits), whole.high):
        if low <= (high := min(limit, whole.high)):
            pieces.append(terms.term(whole.operator, (), low, high, whole.step))
            low = pieces[-1].high + whole.step
    return sorted(pieces, key=lambda piece: (piece.high < 1, abs(_nearest_one(piece))))


def _halves(whole: Term) -> list[Term]:
    """Its plainest value, then the rest in two: by their logarithms where the range is wide."""
    near, far = sorted((abs(whole.low), abs(whole.high)))
    middle = math.isqrt(near * far) if far > 4 * near else (near + far) // 2
    plainest = _nearest_one(whole)
    return _cut(whole, plainest - 1, plainest, middle if whole.high > 0 else -middle)


def _residues(whole: Term, divisor: int) -> list[Term]:
    left = divisor // math.gcd(divisor, whole.step)
    factor = next((n for n in range(2, _LARGEST_FACTOR) if left % n == 0), 0)
    starts = range(whole.low, whole.high + 1, whole.step)[:factor]
    return [terms.term(whole.operator, (), n, whole.high, whole.step * factor) for n in starts]


def _widest_first(variables: Iterable[Term]) -> list[Term]:
    def width(each: Term) -> tuple[int, str]:
        return (each.high - each.low << 64) // (abs(_nearest_one(each)) + 1), str(each.operator)

    return sorted(variables, key=width, reverse=True)


def _question(condition: Term) -> Term:
    """The innermost thing that is open in it: a comparison, or whether a value wraps."""
    for part in _parts(condition, set()):
        if part.operator is terms.wrap_signed and part.operands[0].low >= 0:
            if (fits := at_most(part.operands[0], terms.constant(part.high))).step:
                return fits
        elif (part.low, part.high) == (0, 1):
            return part
    return condition


def _natural_pieces(question: Term) -> tuple[Term, list[Term]] | None:
    """A variable and its pieces, where the question is about its bounds or its divisors."""
    if question.operator in (at_most, equal):
        whole, limit = question.operands
        if whole in whole.variables and not limit.step:
            return whole, _cut(whole, limit.low, limit.low - (question.operator is equal))
    for part in _parts(question, set()):
        if part.operator is terms.remainder and not part.operands[1].step and part.high < 1 << 16:
            for whole in _widest_first(part.variables):
                if pieces := _residues(whole, part.operands[1].low):
                    return whole, pieces
    return None


def _split(cell: _Cell) -> Iterator[_Cell]:
    """Splits on a question of an option, or else of a fact, the latest first."""
    conditions = min(cell.options, key=len, default=cell.facts)[::-1]
    question = _question(min(conditions, key=lambda each: len(each.variables) > 1))
    natural, sides = _natural_pieces(question), (negation(question), question)
    if not natural and cell.options and question.operands and set(sides).isdisjoint(cell.facts):
        return (cell._replace(facts=(*cell.facts, side)) for side in sides)
    widest = _widest_first(question.variables)[0]
    whole, pieces = natural or (widest, _halves(widest))
    return (_narrowed(cell, whole, piece) for piece in pieces)


class Search:
    """Yields points. Afterwards, `complete` says whether it looked everywhere."""

    def __init__(self, variables: Mapping[str, Term], cells: int) -> None:
        self._variables = variables
        self._cells = cells
        self.complete = True

    def points(
        self, facts: Iterable[Term], options: Sequence[Iterable[Term]]
    ) -> Iterator[dict[str, int]]:
        start = _Cell({}, tuple(facts), tuple(map(tuple, options)))
        for gap in self._explore(start, self._cells, to_a_point=False):
            for cell in self._explore(gap, _CELLS_FOR_A_POINT, to_a_point=True):
                ranges = {**self._variables, **cell.ranges}
                yield {name: _nearest_one(values) for name, values in ranges.items()}
                break

    def _explore(self, start: _Cell, limit: int, to_a_point: bool) -> Iterator[_Cell]:
        stack = [iter([start])]
        while stack:
            if (found := next(stack[-1], None)) is None:
                stack.pop()
                continue
            limit, self._cells = limit - 1, self._cells - 1
            if min(limit, self._cells) < 0:
                self.complete = False
                return
            if cell := _settled(found):
                if cell.options or (to_a_point and cell.facts):
                    stack.append(_split(cell))
                else:
                    yield cell


def implies(facts: Iterable[Term], conditions: Iterable[Term]) -> bool:
    """Whether that is plain at a glance."""
    return _settled(_Cell({}, tuple(facts), (tuple(conditions),))) is None
