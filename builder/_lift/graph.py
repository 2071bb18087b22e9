"""The values of a plan, as a graph in which equal terms are one node and constants are folded."""

import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime._errors import Refusal
from runtime._formats.operations import FLOAT_FORMATS, INTEGER_BITS, OPERATIONS, signed, unsigned

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")
COMPARISONS = ("eq", "ne", "ult", "ule", "slt", "sle", "feq", "flt", "fle")
_UNSIGNED_TWIN = {"sdiv": "udiv", "srem": "urem", "ashr": "lshr", "slt": "ult", "sle": "ule"}
_EXACT = {"add_exact": operator.add, "mul_exact": operator.mul}
_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "shl": operator.lshift}
_ALL = (1 << 64) - 1
PACKED = "packed"  # Marks its operand as a word of a TMA descriptor. It costs no instruction.


@dataclass(eq=False, slots=True)
class Node:
    """`operation` is one of the plan's, or "constant", "variable" or "result" (of a phi or encode).

    A node with a value is never above `most`, and has at least `zeros` trailing zero bits.
    """

    operation: str
    kind: str = ""
    operands: tuple["Node", ...] = field(default=(), repr=False)
    number: int = 0  # a constant's value, a variable's register, or the bits that `move` narrows
    most: int = _ALL
    zeros: int = 0

    @property
    def constant(self) -> int | None:
        return self.number if self.operation == "constant" else None


def bits_of(kind: str) -> int:
    return INTEGER_BITS.get(kind) or 1 + sum(FLOAT_FORMATS[kind])


def trailing_zeros(value: int) -> int:
    return (value & -value).bit_length() - 1 if value else 64


class Graph:
    def __init__(self) -> None:
        self._constants: dict[int, Node] = {}
        self._terms: dict[tuple[str, str, tuple[Node, ...]], Node] = {}
        self.fields: dict[Node, Sequence[tuple[Any, Node]]] = {}  # what each packed word holds

    def constant(self, value: int, bits: int = 64) -> Node:
        value = unsigned(value, bits)
        if value not in self._constants:
            self._constants[value] = Node("constant", "", (), value, value, trailing_zeros(value))
        return self._constants[value]

    def truncate(self, node: Node, bits: int) -> Node:
        return self.apply("and", "i64", node, self.constant(-1, bits))

    def narrow(self, node: Node, source: int, result: int) -> Node:
        """Truncates a number, which should keep its value. `truncate` is for masking bits."""
        masked = self.truncate(node, result)
        # Only a `move` tells an `or` of numbers from one that the lifter uses to pack bits.
        if masked is node and (node.operation != "or" or not node.most >> result - 1):
            return masked
        if node.constant is not None and signed(node.number, source) == signed(node.number, result):
            return masked
        if (key := (f"move from {source}", f"i{result}", (node,))) not in self._terms:
            self._terms[key] = Node("move", *key[1:], source, masked.most, masked.zeros)
        return self._terms[key]

    def compute(self, operation: str, kind: str, a: Node, b: Node) -> Node:
        """Like `apply`, but constants that overflow stay apart, for the overflow checks to see."""
        if operation in _RING and kind != "i1" and None not in (a.constant, b.constant):
            bits = bits_of(kind)
            second = b.number % bits if operation == "shl" else signed(b.number, bits)
            if (exact := _RING[operation](signed(a.number, bits), second)) != signed(exact, bits):
                key = (operation, kind, (a, b))
                return self._terms.setdefault(key, Node(*key, 0, *_known(*key)))
        return self.apply(operation, kind, a, b)

    def packed(self, word: Node, fields: Sequence[tuple[Any, Node]]) -> Node:
        if (key := (PACKED, "", (word, *(value for _, value in fields)))) not in self._terms:
            self._terms[key] = Node(PACKED, "", (word,), 0, word.most, word.zeros)
            self.fields[self._terms[key]] = fields
        return self._terms[key]

    def sign_extend(self, node: Node, source: int, result: int = 64) -> Node:
        return self.narrow(self.apply("sext", f"i{source}", node), 64, result)

    def follows(self, condition: Node, known: Container[Node], depth: int = 4) -> bool:
        """Whether a condition plainly holds, given conditions that do."""
        if condition in known or condition.constant == 1:
            return True
        parts = {"select": condition.operands[1:], "and": condition.operands}
        if not depth or condition.operation not in parts:
            return False
        return all(self.follows(part, known, depth - 1) for part in parts[condition.operation])

    def both(self, a: Node, b: Node) -> Node:
        if self.follows(b, (a,)):
            return a
        return b if self.follows(a, (b,)) else self.apply("and", "i1", a, b)

    def negate(self, condition: Node) -> Node:
        return self.apply("xor", "i1", condition, self.constant(1))

    def apply(self, operation: str, kind: str, *operands: Node) -> Node:
        if all(operand.operation == "constant" for operand in operands):
            try:
                values = [operand.number for operand in operands]
                return self.constant(OPERATIONS[operation].apply(kind, *values))
            except Refusal:
                pass  # It refuses the call, if a call ever reaches it.
        if operation in _COMMUTATIVE and operands[0].operation == "constant":
            operands = operands[::-1]
        key = (operation, kind, operands)
        if key not in self._terms:
            simpler = None if kind in FLOAT_FORMATS else self._simplify(operation, kind, *operands)
            self._terms[key] = simpler or Node(*key, 0, *_known(operation, kind, operands))
        return self._terms[key]

    def _simplify(self, operation: str, kind: str, a: Node, *rest: Node) -> Node | None:
        bits = INTEGER_BITS[kind]
        sign = 1 << bits - 1
        if operation == "sext":
            return a if a.most < sign or bits == 64 else None
        if operation == "select":
            if a.constant is not None:
                return rest[0] if a.constant else rest[1]
            if a.most <= 1 and (rest[0].constant, rest[1].constant) == (1, 0):
                return a
            return rest[0] if rest[0] is rest[1] else None
        if len(rest) != 1:
            return None
        b = rest[0]
        if operation in _UNSIGNED_TWIN and max(a.most, b.most) < sign:
            return self.apply(_UNSIGNED_TWIN[operation], kind, a, b)
        if operation in _EXACT and _EXACT[operation](a.most, b.most) < sign > max(a.most, b.most):
            return self.apply(operation.removesuffix("_exact"), kind, a, b)
        if a is b and operation in ("eq", "ule", "sle", "ne", "ult", "slt", "sub", "xor"):
            return self.constant(operation in ("eq", "ule", "sle"))
        if b.constant is None:
            return None
        return self._simplify_with_constant(operation, kind, a, b.constant)

    def _simplify_with_constant(self, operation: str, kind: str, a: Node, b: int) -> Node | None:
        bits, power = INTEGER_BITS[kind], b.bit_count() == 1
        match operation:
            case "add" | "sub" | "or" | "xor" | "shl" | "lshr" | "ashr" if b == 0:
                return a
            case "mul" | "sdiv" if b == 1 and bits > 1:
                return a
            case "mul" if b == 0:
                return self.constant(0)
            case "mul" if power:
                return self.apply("shl", kind, a, self.constant(trailing_zeros(b)))
            case "shl" | "lshr" if (
                b < bits and a.kind == kind and (merged := self._merge_shift(operation, a, b))
            ):
                return merged
            case "udiv" if power:
                return self.apply("lshr", kind, a, self.constant(trailing_zeros(b)))
            case "urem" if power:
                return self.apply("and", kind, a, self.constant(b - 1))
            case "sdiv" if power and signed(b, bits) > 0 and a.zeros >= trailing_zeros(b):
                return self.apply("ashr", kind, a, self.constant(trailing_zeros(b)))
            case "lshr" if b < bits and a.most >> b == 0:
                return self.constant(0)
            case "and":
                possible = (1 << a.most.bit_length()) - 1 >> a.zeros << a.zeros
                return a if possible & b == possible else None if possible & b else self.constant(0)
            case "ult" if b == 0 or a.most < b:
                return self.constant(b != 0)
            case "ule" if a.most <= b:
                return self.constant(1)
            case "eq" | "ne" if a.most < b:
                return self.constant(operation == "ne")
            case "eq" | "ne" if a.most <= 1 and (b == 1) == (operation == "eq"):
                return a
        return None

    def _merge_shift(self, operation: str, a: Node, count: int) -> Node | None:
        """Packing a descriptor shifts most of its fields two or three times."""
        bits = INTEGER_BITS[a.kind]
        if len(a.operands) != 2 or (number := a.operands[1].constant) is None:
            return None
        inner = a.operands[0]
        if a.operation == "and" and operation == "shl" and inner.operation == "lshr":
            mask = self.constant(number << count, bits)
            return self.apply(
                "and", a.kind, self.apply("shl", a.kind, inner, self.constant(count)), mask
            )
        if a.operation not in ("shl", "lshr") or number >= bits:
            return None
        if a.operation == operation:
            total = number + count
            return (
                self.apply(operation, a.kind, inner, self.constant(total)) if total < bits else None
            )
        if number == count and operation == "shl":
            return self.apply("and", a.kind, inner, self.constant(-1 << count, bits))
        return None


def _known(operation: str, kind: str, operands: tuple[Node, ...]) -> tuple[int, int]:
    """A bound on a result, and its trailing zeros."""
    if operation in COMPARISONS:
        return 1, 0
    top = _ALL if operation in ("sext", "fpext") else (1 << bits_of(kind)) - 1
    a, b = operands[0], operands[-1]
    shift = None if b.constant is None else b.constant % bits_of(kind)
    most, zeros = top, 0
    match operation:
        case "add":
            most, zeros = a.most + b.most, min(a.zeros, b.zeros)
        case "sub":
            zeros = min(a.zeros, b.zeros)
        case "mul":
            most, zeros = a.most * b.most, a.zeros + b.zeros
        case "and":
            most, zeros = min(a.most, b.most), max(a.zeros, b.zeros)
        case "or" | "xor":
            most, zeros = (1 << max(a.most, b.most).bit_length()) - 1, min(a.zeros, b.zeros)
        case "select":
            most, zeros = max(operands[1].most, b.most), min(operands[1].zeros, b.zeros)
        case "shl" if shift is not None:
            most, zeros = a.most << shift, a.zeros + shift
        case "lshr" | "ashr" if shift is not None:
            most, zeros = a.most >> shift if operation == "lshr" else top, max(a.zeros - shift, 0)
        case "udiv":
            most = a.most // (b.constant or 1)
        case "urem":
            most = min(a.most, b.most)
        case "sext":
            zeros = a.zeros
    return min(most, top), min(zeros, 64)
