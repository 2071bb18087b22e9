"""Builds the condition that a sum or a product, in unbounded integers, lies within limits."""

from typing import NamedTuple

from ..graph import Graph, Node, bits_of
from . import idioms
from .ranges import Ranges, clipped, combined, inside
from .sizes import Reading, Sign, Sizes, Span, within

_SIGNED, _UNSIGNED = Reading(64, Sign.SIGNED).span, Reading(64, Sign.UNSIGNED).span


class _Wide(NamedTuple):
    """A value in 64 bits: signed if its span has negative numbers, and otherwise unsigned."""

    node: Node
    span: Span
    valid: Node  # false where 64 bits were too few


class Limits:
    def __init__(self, graph: Graph, sizes: Sizes, ranges: Ranges) -> None:
        self._graph = graph
        self._sizes = sizes
        self._ranges = ranges
        self._true = graph.constant(1)
        self._widened: dict[tuple[Node, Reading], _Wide] = {}

    def holds(self, node: Node, reading: Reading, limits: Span) -> Node:
        if inside(self._ranges.exact(node, reading), limits):
            return self._true
        if self._sizes.as_term(node, reading) is None and (moved := _on_operand(node, limits)):
            return self.holds(node.operands[0], within(node, reading), moved)
        wide = self._widen(node, reading)
        return self._graph.both(wide.valid, self._between(wide, limits))

    def _apply(self, operation: str, *operands: Node | int) -> Node:
        nodes = (self._graph.constant(x) if isinstance(x, int) else x for x in operands)
        return self._graph.apply(operation, "i64", *nodes)

    def _between(self, wide: _Wide, limits: Span) -> Node:
        low, high = max(limits[0], wide.span[0]), min(limits[1], wide.span[1])
        if low > high or (low, high) == wide.span:
            return self._graph.constant(low <= high)
        at_most = "sle" if wide.span[0] < 0 else "ule"
        if low == wide.span[0]:
            return self._apply(at_most, wide.node, high)
        if high == wide.span[1]:
            return self._apply(at_most, low, wide.node)
        return self._apply("ule", self._apply("sub", wide.node, low), high - low)

    def _widen(self, node: Node, reading: Reading) -> _Wide:
        if (key := (node, reading)) not in self._widened:
            self._widened[key] = self._compute(node, reading)
        return self._widened[key]

    def _compute(self, node: Node, reading: Reading) -> _Wide:
        graph, span = self._graph, self._ranges.exact(node, reading)
        if term := self._sizes.as_term(node, reading):
            value = graph.sign_extend(node, term.bits) if span[0] < 0 else node
            return _Wide(value, span, self._true)
        operation, a = node.operation, self._widen(node.operands[0], within(node, reading))
        if operation == "move":
            return a
        if operation == "shl":
            power = self._apply("shl", 1, node.operands[1])
            operation, b = "mul", _Wide(power, self._ranges.power(node), self._true)
        else:
            b = self._widen(node.operands[1], within(node, reading))
        if operation == "add" and b.span[1] < 0 and b.node.constant is not None:
            amount = -b.span[0]
            operation, b = "sub", _Wide(graph.constant(amount), (amount, amount), self._true)
        value = self._apply(operation, a.node, b.node)
        if inside(span, _SIGNED) or inside(span, _UNSIGNED):
            return _Wide(value, span, self._true)
        if min(a.span[0], b.span[0]) >= 0 and (operation != "sub" or reading.sign is Sign.UNSIGNED):
            room, valid = _UNSIGNED, self._fits_unsigned(operation, a.node, b.node, value)
        else:
            room, valid = _SIGNED, self._fits_signed(operation, a, b, value)
        return _Wide(value, clipped(span, room), graph.both(graph.both(a.valid, b.valid), valid))

    def _fits_unsigned(self, operation: str, a: Node, b: Node, result: Node) -> Node:
        if operation == "mul":
            return self._product_at_most(a, b, _UNSIGNED[1])
        return self._apply("ule", *((a, result) if operation == "add" else (b, a)))

    def _fits_signed(self, operation: str, a: _Wide, b: _Wide, result: Node) -> Node:
        graph, apply = self._graph, self._apply
        if operation == "mul":
            return self._product_at_most(self._magnitude(a), self._magnitude(b), _SIGNED[1])
        valid = graph.both(self._between(a, _SIGNED), self._between(b, _SIGNED))
        if inside(combined(operation, clipped(a.span, _SIGNED), clipped(b.span, _SIGNED)), _SIGNED):
            return valid
        # The result must fall just where the second operand should make it fall.
        lowers = apply("slt", b.node, 0) if operation == "add" else apply("slt", 0, b.node)
        return graph.both(valid, apply("eq", lowers, apply("slt", result, a.node)))

    def _magnitude(self, wide: _Wide) -> Node:
        if wide.span[0] >= 0:
            return wide.node
        negative = self._apply("slt", wide.node, 0)
        return self._apply("select", negative, self._apply("sub", 0, wide.node), wide.node)

    def _product_at_most(self, a: Node, b: Node, most: int) -> Node:
        """`mul_exact` would refuse the call even where the product goes unused."""
        divisor = self._apply("select", b, b, 1)
        return self._apply("ule", a, self._apply("udiv", most, divisor))


def _on_operand(node: Node, limits: Span) -> Span | None:
    """The same limits on the first operand, which saves computing the result again."""
    low, high = limits
    if node.operation == "move":
        return limits
    if (factor := idioms.factor_of(node) or 0) > 0:
        return -(-low // factor), high // factor
    amount = idioms.signed_constant(node.operands[1], bits_of(node.kind))
    if amount is None or node.operation not in ("add", "sub"):
        return None
    return (
        (low - amount, high - amount) if node.operation == "add" else (low + amount, high + amount)
    )
