"""Finds the overflows that a value depends on, and the conditions under which it does not."""

from typing import NamedTuple

from runtime._formats.operations import FLOAT_FORMATS

from ..flow import Block
from ..graph import PACKED, Graph, Node, bits_of
from ..tma import Field
from . import idioms
from .limits import Limits
from .ranges import Order, Ranges, inside, order_in
from .sizes import Reading, Sign, Sizes, sign_of, within

SHIFT_COUNT = "shift count"


class Hazard(NamedTuple):
    node: Node
    limit: Reading | Field | str  # what it must fit


Hazards = dict[Hazard, Node]  # for each, the condition that it does no harm


class Tracer:
    """A phi has a flag, itself a phi, for each hazard that may reach it."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        orders: dict[Block, tuple[Order, ...]],
    ) -> None:
        self.graph = graph
        self.sizes = sizes
        self._orders = orders
        self._ranges: dict[tuple[Order, ...], Ranges] = {}
        self._scopes: dict[Ranges, Scope] = {}
        self._flags: dict[tuple[Node, Reading], Hazards] = {}

    def _ranges_in(self, block: Block) -> Ranges:
        if (orders := self._orders[block]) not in self._ranges:
            self._ranges[orders] = Ranges(self.sizes, orders, self._ranges_in)
        return self._ranges[orders]

    def scope(self, block: Block) -> "Scope":
        if (ranges := self._ranges_in(block)) not in self._scopes:
            self._scopes[ranges] = Scope(self, ranges)
        return self._scopes[ranges]

    def flags_of(self, phi: Node, reading: Reading) -> Hazards:
        if (phi, reading) not in self._flags:
            self._flags[phi, reading] = {}
            self._gather(phi, reading)
        return dict(self._flags[phi, reading])

    def _gather(self, phi: Node, reading: Reading) -> bool:
        flags = self._flags[phi, reading]
        before = len(flags)
        for block, value in self.sizes.sources[phi]:
            for hazard in self.scope(block).read(value, reading):
                flags.setdefault(hazard, Node("result", most=1))
        return len(flags) > before

    def settle(self) -> bool:
        """Carries hazards round each loop. If it finds more, all that was read is out of date."""
        self._scopes.clear()
        return any([self._gather(*key) for key in list(self._flags)])  # noqa: C419

    def flag_moves(self) -> list[tuple[Block, Node, Node]]:
        return [
            (
                block,
                flag,
                self.scope(block).read(value, reading).get(hazard, self.graph.constant(1)),
            )
            for (phi, reading), flags in list(self._flags.items())
            for block, value in self.sizes.sources[phi]
            for hazard, flag in flags.items()
        ]


class Scope:
    """The blocks in which the same ranges are known."""

    def __init__(self, tracer: Tracer, ranges: Ranges) -> None:
        self._tracer = tracer
        self._graph = tracer.graph
        self._sizes = tracer.sizes
        self._ranges = ranges
        self._limits = Limits(tracer.graph, tracer.sizes, ranges)
        self._true = tracer.graph.constant(1)
        self._in_terms: dict[tuple[Node, Reading], Hazards] = {}

    def read(self, node: Node, reading: Reading) -> Hazards:
        if (bits := self._sizes.width(node) or reading.bits) < reading.bits:
            # Packing may put a negative number into part of a word.
            reading = Reading(bits, Sign.EITHER if reading.sign is Sign.LOW else Sign.UNSIGNED)
        found = self._inputs(node, reading)
        if not self._sizes.may_not_fit(node, reading):
            return found
        fits = self._limits.holds(node, reading, reading.span)
        return self._merge(found, {Hazard(node, reading): fits})

    def field(self, node: Node, field: Field) -> Hazards:
        """For a value that a descriptor holds, whatever it came from."""
        if field.limits is None or (field.inline and idioms.is_ragged_stride(node)):
            return self.read(node, Reading(field.bits, Sign.LOW))
        reading = Reading(field.bits, Sign.SIGNED)
        fits = self._limits.holds(node, reading, field.limits)
        return self._merge(self._term(node, reading), {Hazard(node, field): fits})

    def _merge(self, *parts: Hazards) -> Hazards:
        merged: Hazards = {}
        for part in parts:
            for hazard, safe in part.items():
                if safe is not self._true:
                    merged[hazard] = self._graph.both(merged.get(hazard, self._true), safe)
        return merged

    def _term(self, node: Node, reading: Reading) -> Hazards:
        term = self._sizes.as_term(node, reading)
        return self.read(node, term) if term else self._inputs(node, reading)

    def _inputs(self, node: Node, reading: Reading) -> Hazards:
        if (key := (node, reading)) not in self._in_terms:
            self._in_terms[key] = self._merge(*self._trace(node, reading))
        return self._in_terms[key]

    def _trace(self, node: Node, reading: Reading) -> list[Hazards]:
        name, operands = node.operation, node.operands
        if node in self._sizes.sources:
            return [self._tracer.flags_of(node, reading)]
        if name == PACKED:
            return [self.field(value, field) for field, value in self._graph.fields[node]]
        if not operands or (idioms.is_mixing(node) and self._sizes.is_pattern(node)):
            return []
        if name == "select":
            return self._select(node, reading)
        if name in ("and", "or", "xor"):
            return self._bitwise(node, reading)
        if name in idioms.RING:
            return self._ring(node, reading)
        return self._numeric(node)

    def _select(self, node: Node, reading: Reading) -> list[Hazards]:
        """An overflow in the arm that is not taken does no harm."""
        if quotient := idioms.rounded_quotient(node):
            return [self.read(quotient, reading)]
        (condition, *arms), order = node.operands, order_in(node.operands[0], True)
        is_extreme = order and set(arms) == set(condition.operands)  # a minimum or a maximum
        if order and is_extreme and inside(self._ranges.read(node, order.reading), reading.span):
            return [self.read(condition, Reading(1, Sign.LOW))]
        a, b = (self.read(arm, reading) for arm in arms)
        chosen = {
            hazard: self._graph.apply(
                "select", "i64", condition, a.get(hazard, self._true), b.get(hazard, self._true)
            )
            for hazard in a | b
        }
        return [self.read(condition, Reading(1, Sign.LOW)), chosen]

    def _ring(self, node: Node, reading: Reading) -> list[Hazards]:
        inner, sizes = within(node, reading), self._sizes
        low = Reading(min(reading.bits, bits_of(node.kind)), Sign.LOW)
        wraps = reading.sign is Sign.LOW or sizes.is_pattern(node)
        found = []
        for term in node.operands[: 1 if node.operation == "shl" else None]:
            if not wraps and sizes.is_size(node):
                found.append(self._term(term, inner))
            elif wraps or idioms.has_hash_factor(term):
                found.append(self.read(term, low))
            else:
                found.append(self.read(term, sizes.natural(term, inner.bits)))
        return [*found, self._count(node, wraps)] if node.operation == "shl" else found

    def _count(self, shift: Node, wraps: bool = False) -> Hazards:
        count, reading = shift.operands[1], Reading(bits_of(shift.kind), Sign.UNSIGNED)
        if wraps or not self._sizes.is_size(shift):
            return self.read(count, reading._replace(sign=Sign.LOW))
        fits = self._limits.holds(count, reading, (0, reading.bits - 1))
        return self._merge(self._term(count, reading), {Hazard(shift, SHIFT_COUNT): fits})

    def _bitwise(self, node: Node, reading: Reading) -> list[Hazards]:
        """An overflow loses only high bits, so a mask of the low ones shows that it is meant."""
        bits, sizes = bits_of(node.kind), self._sizes
        kept = 0 if node in sizes.geometry else idioms.low_mask(node)
        if kept or reading.sign is Sign.LOW or sizes.is_pattern(node):
            reading = Reading(min(kept or bits, reading.bits), Sign.LOW)
        elif bits > reading.bits or not node.most >> bits - 1:  # The reader's sign says nothing.
            reading = sizes.natural(node, bits)
        elif node.operation == "or" and node not in sizes.geometry and bits == 64:
            reading = Reading(bits, Sign.EITHER)  # A negative word may be packed into the top.
        return [
            self.read(x, Reading(bits, Sign.LOW) if idioms.is_one_bit(x) else reading)
            for x in node.operands
        ]

    def _numeric(self, node: Node) -> list[Hazards]:
        graph, name, (first, *rest) = self._graph, node.operation, node.operands
        converts = name.endswith("tofp") or name.startswith("fpto")
        bits = 64 if converts or node.kind in FLOAT_FORMATS else bits_of(node.kind)
        reading = Reading(bits, sign_of(name))
        if name.endswith("shr"):
            return [self.read(first, reading), self._count(node)]
        if name.startswith("fpto") and self._sizes.is_size(node):
            result = Reading(bits_of(node.kind), Sign.SIGNED if "s" in name else Sign.UNSIGNED)
            unsaturated = graph.apply("ne", "i64", node, graph.constant(result.span[1]))
            return [self.read(first, reading), {Hazard(node, result): unsaturated}]
        signs = {self._sizes.natural(operand, bits).sign for operand in node.operands}
        if name in ("eq", "ne") and bits >= 32 and signs == {Sign.SIGNED}:
            reading = Reading(bits, Sign.SIGNED)  # So it shares a check with their other readers.
        wraps = idioms.is_reciprocal(node) and self._sizes.is_pattern(node)
        dividend = self.read(first, reading._replace(sign=Sign.LOW) if wraps else reading)
        return [dividend, *(self.read(operand, reading) for operand in rest)]
