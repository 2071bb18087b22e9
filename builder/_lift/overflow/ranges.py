"""The range of each value in one block, given that no size that it depends on has overflowed."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime._formats.interpreter import STEP_LIMIT
from runtime._formats.operations import signed

from ..flow import Block
from ..graph import Node, bits_of
from . import idioms
from .sizes import Reading, Sign, Sizes, Span, sign_of, within

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Order(NamedTuple):
    """lesser + gap <= greater"""

    lesser: Node
    greater: Node
    gap: int
    reading: Reading


def order_in(condition: Node, holds: bool) -> Order | None:
    if condition.operation not in idioms.ORDERS:
        return None
    (a, b), strict = condition.operands, condition.operation.endswith("lt")
    reading = Reading(bits_of(condition.kind), sign_of(condition.operation))
    return Order(a, b, int(strict), reading) if holds else Order(b, a, int(not strict), reading)


def inside(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def clipped(span: Span, limits: Span) -> Span:
    low, high = (min(max(end, limits[0]), limits[1]) for end in span)
    return low, high


def combined(operation: str, a: Span, b: Span) -> Span:
    corners = [_ARITHMETIC[operation](x, y) for x in a for y in b]
    return min(corners), max(corners)


def _hull(spans: Sequence[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


class Ranges:
    def __init__(
        self,
        sizes: Sizes,
        orders: Sequence[Order],
        in_block: Callable[[Block], "Ranges"],
    ) -> None:
        """`orders` are what the branches that lead to this block have shown."""
        self._sizes = sizes
        self._orders = orders
        self._in_block = in_block
        self._read: dict[tuple[Node, Reading], Span] = {}
        self._exact: dict[tuple[Node, Reading], Span] = {}

    def read(self, node: Node, reading: Reading) -> Span:
        """What a signed or an unsigned reading gives."""
        if (key := (node, reading)) not in self._read:
            self._read[key] = reading.span  # A loop comes back to here.
            span = self._read[key] = self._unordered(node, reading)
            # No order narrows a constant. Reading the other side could come back to a value that is
            # still being read, which would then seem unbounded.
            for order in self._orders if node.constant is None else ():
                span = self._ordered(node, reading, span, order)
            self._read[key] = span
        return self._read[key]

    def exact(self, node: Node, reading: Reading) -> Span:
        """What unbounded integers would give."""
        if term := self._sizes.as_term(node, reading):
            return self.read(node, term)
        if (key := (node, reading)) not in self._exact:
            self._exact[key] = self._computed(node, within(node, reading))
        return self._exact[key]

    def power(self, shift: Node) -> Span:
        """What a left shift multiplies by."""
        bits = bits_of(shift.kind)
        low, high = self.read(shift.operands[1], Reading(bits, Sign.UNSIGNED))
        return (1 << low, 1 << high) if high < bits else (1, 1 << bits - 1)

    def _ordered(self, node: Node, reading: Reading, span: Span, order: Order) -> Span:
        if node not in (order.lesser, order.greater) or order.reading.bits != reading.bits:
            return span
        if order.reading != reading and not inside(span, order.reading.span):
            return span
        if node is order.lesser:
            return clipped((span[0], self.read(order.greater, order.reading)[1] - order.gap), span)
        return clipped((self.read(order.lesser, order.reading)[0] + order.gap, span[1]), span)

    def _unordered(self, node: Node, reading: Reading) -> Span:
        sizes = self._sizes
        if node.constant is not None:
            value = (
                signed(node.number, reading.bits) if reading.sign is Sign.SIGNED else node.number
            )
            return value, value
        if node.operation == "select":
            return self._chosen(node, reading)
        if node in sizes.sources:
            return self._joined(node, reading)
        if (bits := sizes.width(node)) is None:
            span = (0, node.most)
        elif bits < reading.bits:
            span = self.read(node, Reading(bits, Sign.UNSIGNED))
        elif sizes.as_term(node, reading) is None:
            span = self.exact(node, reading)
        else:
            span = self._result(node, bits) or (0, node.most)
        if inside(span, reading.span) or sizes.may_not_fit(node, reading):
            return clipped(span, reading.span)
        return reading.span

    def _computed(self, node: Node, reading: Reading) -> Span:
        a = self.exact(node.operands[0], reading)
        if node.operation == "move":
            return a
        b = self.power(node) if node.operation == "shl" else self.exact(node.operands[1], reading)
        if quotient := idioms.undone_quotient(node):
            whole = Reading(reading.bits, sign_of(quotient.operation))
            return _hull([(0, 0), self.read(quotient.operands[0], whole)])
        return combined("mul" if node.operation == "shl" else node.operation, a, b)

    def _result(self, node: Node, bits: int) -> Span | None:
        """For an operation that cannot wrap."""
        name = node.operation
        if variable := self._sizes.variables.get(node):
            return variable.low, variable.high
        if name in ("ctlz", "cttz", "ctpop"):
            return 0, bits
        if sign_of(name) is Sign.EITHER or bits == 1 or idioms.is_reciprocal(node):
            return None
        reading = Reading(bits_of(node.kind), sign_of(name))
        low, high = self.read(node.operands[0], reading)
        if name == "sext":
            return low, high
        least, most = self.read(node.operands[1], reading)
        if name.endswith("shr"):
            counts = (least, most) if inside((least, most), (0, bits - 1)) else (0, bits - 1)
            return _hull([(low >> count, high >> count) for count in counts])
        if name.endswith("rem"):
            largest = max(-least, most, 1) - 1
            return max(min(low, 0), -largest), min(max(high, 0), largest)
        if low >= 0 and least >= 0:
            return low // max(most, 1), high // max(least, 1)
        largest = max(-low, high) // max(least, 1)
        return -largest, min(largest, reading.span[1])

    def _chosen(self, node: Node, reading: Reading) -> Span:
        condition, *arms = node.operands
        spans = [self.read(arm, reading) for arm in arms]
        if order_in(condition, True):
            for index, (arm, holds) in enumerate(zip(arms, (True, False), strict=True)):
                if order := order_in(condition, holds):
                    spans[index] = self._ordered(arm, reading, spans[index], order)
        elif (quotient := idioms.rounded_quotient(node)) and reading.sign is not Sign.SIGNED:
            # The moved arm is never checked, and only a negative quotient moves below zero.
            whole = self.read(quotient, self._sizes.natural(quotient, reading.bits))
            return _hull(spans) if whole[0] >= 0 else reading.span
        return _hull(spans)

    def _joined(self, phi: Node, reading: Reading) -> Span:
        spans, reach = [], 0
        for block, value in self._sizes.sources[phi]:
            if value.operation == "add" and value.operands[0] is phi:
                step = idioms.signed_constant(value.operands[1], reading.bits) or 0
                if step > 0 and value.kind == f"i{reading.bits}":
                    reach = max(reach, step * _most_passes(block))
                    continue
            if value is not phi:
                spans.append(self._in_block(block).read(value, reading))
        low, high = _hull(spans)
        return (low, high + reach) if high + reach <= reading.span[1] else reading.span


def _most_passes(latch: Block) -> int:
    """A loop that doubles a value, as a fast divider's does, has nothing left of it after 64."""
    doubles = any(
        idioms.factor_of(value) == 2 and value.operands[0] is phi for phi, value in latch.moves
    )
    return 64 if doubles else STEP_LIMIT
