"""Recognises the shapes of arithmetic that wrap on purpose, or that only seem able to overflow."""

from runtime._formats.operations import signed

from ..graph import Node, bits_of

RING = ("add", "sub", "mul", "shl", "move")  # A wrap in these leaves the low bits right.
DIVISIONS = ("sdiv", "udiv")
ORDERS = ("ult", "ule", "slt", "sle")
_LEAST_HASH_FACTOR = 1 << 29  # Four rows of that many elements would already overflow.
# Well-known generators and FNV use smaller ones, which only their values tell from extents.
_SMALL_HASH_FACTORS = (69069, 214013, 1664525, 16777619, 22695477, 134775813)
_RAGGED_OFFSET = 1 << 34


def signed_constant(node: Node, bits: int) -> int | None:
    return None if node.constant is None else signed(node.constant, bits)


def factor_of(node: Node) -> int | None:
    """The constant that a product or a left shift multiplies its first operand by."""
    if node.operation not in ("mul", "shl") or (number := node.operands[1].constant) is None:
        return None
    bits = bits_of(node.kind)
    return signed(number, bits) if node.operation == "mul" else 1 << number % bits


def is_one_bit(node: Node) -> bool:
    return node.operation == "shl" and node.operands[0].constant == 1


def low_mask(node: Node) -> int:
    """How many bits an `and` keeps, if they are exactly the low ones. Otherwise 0."""
    mask = node.operands[1].constant if node.operation == "and" else None
    return mask.bit_length() if mask and not mask & mask + 1 else 0


def is_mixing(node: Node) -> bool:
    """An xor, unless it only flips every bit, or one, such as a float's sign."""
    is_xor = node.operation == "xor" and node.kind != "i1"
    return is_xor and (node.operands[1].constant or 0).bit_count() not in (1, bits_of(node.kind))


def has_hash_factor(node: Node) -> bool:
    factor = factor_of(node) or 0
    is_huge = not -(1 << 24) < factor < _LEAST_HASH_FACTOR  # Below zero, its top bit is set.
    return factor % 2 == 1 and (is_huge or factor in _SMALL_HASH_FACTORS)


def is_reciprocal(node: Node) -> bool:
    """A fast divider's multiplier: about 2**32 or more, over a run-time divisor."""
    if node.operation not in (*DIVISIONS, "urem") or node.operands[1].constant is not None:
        return False
    if node.operation != "sdiv" and node.operands[0].operation == "sub":
        minuend = signed_constant(node.operands[0].operands[0], bits_of(node.kind))
        if minuend is not None and minuend <= 0:  # 2**32 - d, as 32 bits write it
            return True
    if node.operation == "urem":
        return False
    if (dividend := node.operands[0].constant) is not None:
        is_negative = node.operation == "sdiv" and signed(dividend, bits_of(node.kind)) < 0
        return dividend >= 1 << 31 and not is_negative
    pending, seen = [node.operands[0]] if node.kind == "i64" else [], set()
    while pending:
        term = pending.pop()
        if is_one_bit(term) or (factor_of(term) or signed_constant(term, 64) or 0) >= (1 << 31) - 1:
            return True
        if term.operation in RING and term not in seen:
            seen.add(term)
            pending += term.operands
    return False


def is_multiplier(node: Node) -> bool:
    """A reciprocal that is rounded, and cut to the word that a fast divider keeps."""
    whole = node
    while whole.operation in ("move", "add", "sub"):
        whole = whole.operands[0]
    return node.operation == "move" and is_reciprocal(whole)


def rounded_quotient(node: Node) -> Node | None:
    """The division, if `node` moves its result by one where it leaves a remainder."""
    if node.operation != "select":
        return None
    condition, moved, quotient = node.operands
    if moved.operation != "add" or moved.operands[0] is not quotient:
        return None
    if quotient.operation not in (*DIVISIONS, "lshr"):
        return None
    tests = condition.operands if condition.operation == "and" else (condition,)
    inexact = any(
        test.operation == "ne"
        and quotient.operands[0] in test.operands
        and any(_multiplies_back(side, quotient) for side in test.operands)
        for test in tests
    )
    step = signed_constant(moved.operands[1], bits_of(moved.kind))
    return quotient if inexact and step in (1, -1) else None


def _multiplies_back(node: Node, quotient: Node) -> bool:
    if quotient.operation != "lshr":
        return undone_quotient(node) is quotient
    # The graph has turned `a >> k << k` into a mask.
    dividend, count = quotient.operands
    mask = signed_constant(node.operands[1], bits_of(node.kind)) if node.operation == "and" else 0
    return bool(count.constant) and mask == -1 << count.number and node.operands[0] is dividend


def undone_quotient(node: Node) -> Node | None:
    """The division, if `node` is `a / b * b`, which lies between 0 and a."""
    if node.operation == "mul":
        for quotient, divisor in (node.operands, node.operands[::-1]):
            if quotient.operation in DIVISIONS and quotient.operands[1] is divisor:
                return quotient if quotient.kind == node.kind else None
    return None


def is_ragged_stride(stride: Node) -> bool:
    """Ragged TMA's 2**34 - pitch. It is multiplied by 2**30, so its high bits never matter."""
    while factor_of(stride):
        stride = stride.operands[0]
    return stride.operation == "sub" and stride.operands[0].constant == _RAGGED_OFFSET
