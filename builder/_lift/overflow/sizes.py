"""Tells sizes from seeds and hashes, and says how each operation reads its operands as numbers."""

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


class Origin(enum.Flag):
    """What went into a value."""

    NONE = 0
    SIZE = enum.auto()  # a dim, a device fact or a signed scalar
    SCALAR = enum.auto()
    SEED = enum.auto()  # an unsigned scalar
    SCALED = enum.auto()  # a seed that was used with a size as only a count would be
    PATTERN = enum.auto()  # an address, a u64, a hash or a divider's multiplier


_SCALING = ("mul", "shl", "sitofp", "uitofp", *idioms.DIVISIONS, *idioms.ORDERS)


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
    """The values that the roots are computed from, but for a fast divider's multiplier."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            is_wide_product = (node.operation, node.kind) == ("mul", "i64")
            terms = (*node.operands, *terms_of(node, sources))
            pending += (x for x in terms if not (is_wide_product and idioms.is_multiplier(x)))
    return found


class Sizes:
    """Every value is a size, unless something shows that it is meant to wrap."""

    def __init__(
        self,
        nodes: Collection[Node],
        sources: Sources,
        variables: Mapping[Node, Variable],
        geometry: Iterable[Node],
    ) -> None:
        self.sources = sources
        self.variables = variables
        self._split = {
            n.operands[0] for n in nodes if "shr" in n.operation and n.operands[1].constant == 32
        }
        self._origins = dict.fromkeys(nodes, Origin.NONE)
        self._unsigned: set[Node] = set()
        users: dict[Node, list[Node]] = {}
        pending = list(nodes)
        for node in pending:
            for term in terms_of(node, sources):
                users.setdefault(term, []).append(node)
        while pending:
            node = pending.pop()
            origin, unsigned = self._find_origin(node), self._find_unsigned(node)
            if origin not in self._origins[node] or unsigned > (node in self._unsigned):
                self._origins[node] |= origin
                self._unsigned.update([node] if unsigned else [])
                pending += users.get(node, ())
        counts = [n for n in nodes if self._has(n, Origin.SCALED) > self._has(n, Origin.PATTERN)]
        self.geometry = _feeding(geometry, sources)  # Nothing excuses these.
        self._counted = self.geometry | _feeding(counts, sources)
        # The kernel may take such a count as signed.
        self._unsigned -= {n for n in self._counted if self._has(n, Origin.SCALED)}

    def _has(self, node: Node, origins: Origin) -> bool:
        return bool(self._origins.get(node, Origin.NONE) & origins)

    def is_size(self, node: Node) -> bool:
        return node in self._counted or not self._has(node, Origin.SEED | Origin.PATTERN)

    def is_pattern(self, node: Node) -> bool:
        """Whether its terms may wrap too. The sizes that are added to a mere seed may not."""
        return node not in self._counted and self._has(node, Origin.PATTERN)

    def _find_origin(self, node: Node) -> Origin:
        if variable := self.variables.get(node):
            if variable.is_size:
                return Origin.SIZE
            if variable.dtype in ("ptr", "u64") or node in self._split:
                return Origin.PATTERN
            return Origin.SCALAR | (Origin.SEED if variable.dtype[0] == "u" else Origin.SIZE)
        terms = terms_of(node, self.sources)
        origin = Origin.NONE
        for term in terms:
            origin |= Origin.NONE if term.operation in COMPARISONS else self._origins[term]
        if (
            node.operation == PACKED
            or (node.operation == "result" and not terms)  # a word that the driver encoded
            or (node.kind == "i1" and node.operation in ("add", "sub", "mul"))
            or (node in self._split and node.constant is None)
            or (idioms.has_hash_factor(node) and (Origin.SCALAR in origin or terms[0].constant))
            or idioms.is_mixing(node)
            or idioms.is_reciprocal(node)
            or idioms.low_mask(node) >= 32
        ):
            return origin | Origin.PATTERN
        scales = node.operation in _SCALING and Origin.SEED | Origin.SIZE in origin
        return origin | Origin.SCALED if scales else origin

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
        if node.operation in idioms.RING and self.is_size(node):
            return None
        return self.natural(node, bits)

    def may_not_fit(self, node: Node, reading: Reading) -> bool:
        """Whether it is a size whose true value could be other than what the reading gives."""
        bits = self.width(node)
        if bits is None or reading.sign is Sign.LOW or not self.is_size(node):
            return False
        is_mask = node.operation == "and" and node.operands[1].constant is not None
        if node.operation in ("and", "or", "xor") and not is_mask and node not in self.geometry:
            return False  # The lifter sets a float's sign, and packs short fields, in 64 bits.
        return bits > reading.bits or self.as_term(node, reading) is None


def within(node: Node, reading: Reading) -> Reading:
    """The reading of a sum's, a product's or a truncation's operands."""
    return Reading(node.number if node.operation == "move" else bits_of(node.kind), reading.sign)
