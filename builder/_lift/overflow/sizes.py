"""Tells sizes from other values, and says how each operation reads its operands as numbers."""

import enum
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from runtime._formats.operations import FLOAT_FORMATS

from ..flow import Block
from ..graph import COMPARISONS, PACKED, Node, bits_of
from . import idioms
from .variables import Variable

Span = tuple[int, int]  # the least and the most
Sources = Mapping[Node, list[tuple[Block, Node]]]  # what each block moves into a phi


class Sign(enum.Enum):
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    EITHER = "signed or unsigned"
    LOW = "wrapping"  # Only these low bits matter.


class Reading(NamedTuple):
    """How a register is taken as a number."""

    bits: int
    sign: Sign

    @property
    def span(self) -> Span:
        half = 1 << self.bits - 1
        low = 0 if self.sign is Sign.UNSIGNED else -half
        return low, half - 1 if self.sign is Sign.SIGNED else 2 * half - 1


class Role(enum.IntEnum):
    """A result has the highest role among its operands."""

    SIZE = 0  # must not overflow
    NUMBER = (
        1  # a signed scalar, or a sum with one. It may be a seed, so only its terms are checked
    )
    PATTERN = 2  # an address, a hash or packed bits: it may wrap


def sign_of(operation: str) -> Sign:
    """How a division, a comparison, a right shift or a conversion reads its operands."""
    if operation in ("sdiv", "srem", "ashr", "slt", "sle", "sext", "sitofp"):
        return Sign.SIGNED
    unsigned = operation in ("udiv", "urem", "lshr", "ult", "ule", "uitofp")
    return Sign.UNSIGNED if unsigned else Sign.EITHER


def terms_of(node: Node, sources: Sources) -> list[Node]:
    """What a value is made of, without the conditions that choose among those."""
    if node in sources:
        return [value for _, value in sources[node]]
    return list(node.operands[1:] if node.operation == "select" else node.operands)


def _feeding(roots: Iterable[Node], sources: Sources) -> set[Node]:
    """The values that the roots are computed from, other than by hashing or masking."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if not idioms.is_pattern(node) and not idioms.low_mask(node):
                pending += terms_of(node, sources)
    return found


class Sizes:
    def __init__(
        self,
        nodes: Collection[Node],
        sources: Sources,
        variables: Mapping[Node, Variable],
        geometry: Iterable[Node],
    ) -> None:
        """Any scalar that `geometry` is computed from is a size."""
        self.sources = sources
        self.variables = variables
        self._counted = _feeding(geometry, sources)
        self._measured = _feeding((n for n in nodes if idioms.measures(n)), sources)
        self._hashed = {x for n in nodes if idioms.hashes(n) for x in n.operands}
        self._roles: dict[Node, Role] = {}
        self._unsigned: set[Node] = set()
        users: dict[Node, list[Node]] = {}
        pending = list(nodes)
        for node in pending:
            for term in terms_of(node, sources):
                users.setdefault(term, []).append(node)
        while pending:
            node = pending.pop()
            role, unsigned = self._find_role(node), self._find_unsigned(node)
            if role > self.role(node) or unsigned > (node in self._unsigned):
                self._roles[node] = max(role, self.role(node))
                self._unsigned.update([node] if unsigned else [])
                pending += users.get(node, ())

    def role(self, node: Node) -> Role:
        return self._roles.get(node, Role.SIZE)

    def _find_role(self, node: Node) -> Role:
        if variable := self.variables.get(node):
            if variable.dtype == "ptr":
                return Role.PATTERN
            if variable.is_size or node in self._counted:
                return Role.SIZE
            is_seed = variable.dtype.startswith("u") or node in self._hashed
            return Role.PATTERN if is_seed else Role.NUMBER
        terms = terms_of(node, self.sources)
        is_descriptor = node.operation == PACKED or (node.operation == "result" and not terms)
        if is_descriptor or idioms.is_pattern(node):
            return Role.PATTERN
        role = max(map(self.role, terms), default=Role.SIZE)
        if role is not Role.NUMBER:
            return role
        if idioms.may_hash(node) or node in self._hashed:
            return Role.PATTERN
        return Role.SIZE if idioms.scales(node) or node in self._measured else role

    def _find_unsigned(self, node: Node) -> bool:
        if variable := self.variables.get(node):
            return variable.dtype.startswith(("u", "ptr"))
        if node.operation in ("udiv", "urem", "lshr"):
            # The graph also uses these for signed operands that cannot be negative.
            return node.operands[0].most >> bits_of(node.kind) - 1 != 0
        if node.operation not in (*idioms.RING, "select", "result", "and", "or", "xor"):
            return node.operation == "fptoui"
        terms, bits = terms_of(node, self.sources), self.width(node)
        return any(
            term in self._unsigned and (bits is None or (self.width(term) or bits) >= bits)
            for term in terms[: 1 if node.operation == "shl" else None]
        )

    def width(self, node: Node) -> int | None:
        """None for a constant, a choice or a float, which is as wide as whatever reads it."""
        if variable := self.variables.get(node):
            return variable.bits
        if node.operation in COMPARISONS:
            return 1
        if node.operation in ("constant", "select", "result", PACKED) or node.kind in FLOAT_FORMATS:
            return None
        return 64 if node.operation == "sext" else bits_of(node.kind)

    def natural(self, node: Node, bits: int) -> Reading:
        """The reading to use where the reader does not show a sign."""
        return Reading(bits, Sign.UNSIGNED if node in self._unsigned else Sign.SIGNED)

    def as_term(self, node: Node, reading: Reading) -> Reading | None:
        """How a sum or product takes this operand. None if it is itself a part of that sum."""
        bits = self.width(node)
        if node.constant is not None:
            return Reading(reading.bits, Sign.SIGNED)
        if bits is None:
            return self.natural(node, reading.bits) if reading.sign is Sign.EITHER else reading
        if bits < reading.bits:  # The graph has no node for zero extension.
            return Reading(bits, Sign.UNSIGNED)
        if node.operation in idioms.RING and self.role(node) is Role.SIZE:
            return None
        return self.natural(node, bits)

    def may_not_fit(self, node: Node, reading: Reading) -> bool:
        """Whether it is a size whose true value could be other than what the reading gives."""
        bits = self.width(node)
        if bits is None or reading.sign is Sign.LOW or self.role(node) is not Role.SIZE:
            return False
        return bits > reading.bits or self.as_term(node, reading) is None


def within(node: Node, reading: Reading) -> Reading:
    """The reading of a sum's, a product's or a truncation's operands."""
    return Reading(node.number if node.operation == "move" else bits_of(node.kind), reading.sign)
