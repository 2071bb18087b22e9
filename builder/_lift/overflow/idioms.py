"""Recognises the shapes of arithmetic that wrap on purpose, or that only seem able to overflow."""

from runtime._formats.operations import signed

from ..graph import Node, bits_of

RING = ("add", "sub", "mul", "shl", "move")  # A wrap in these leaves the low bits right.
DIVISIONS = ("sdiv", "udiv")
ORDERS = ("ult", "ule", "slt", "sle")
_LEAST_HASH_FACTOR = 1 << 24  # FNV's prime is just above it.
_LEAST_SEED_FACTOR = 31  # as in Java's hashes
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


def is_inversion(node: Node) -> bool:
    """An xor that flips every bit, or one, such as a float's sign."""
    if node.operation != "xor" or (mask := node.operands[1].constant) is None:
        return False
    return mask.bit_count() in (1, bits_of(node.kind))


def low_mask(node: Node) -> int | None:
    """How many of its operand's low bits an `and` can see, if that is not all."""
    if node.operation != "and" or (mask := node.operands[1].constant) is None:
        return None
    return mask.bit_length() if mask.bit_length() < bits_of(node.kind) else None


def is_mixing(node: Node) -> bool:
    """Whether it is a step that hashes have, and that sums of sizes do not."""
    if node.operation == "xor":
        return node.kind != "i1" and not is_inversion(node)
    if node.operation not in ("add", "sub", "mul"):
        return False
    bits = bits_of(node.kind)
    first, second = (signed_constant(operand, bits) or 0 for operand in node.operands)
    if node.operation == "mul" and second % 2 and second > _LEAST_HASH_FACTOR:
        return True
    # A constant that is far below zero, and not round, is an unsigned pattern.
    return bits < 8 or any(c % 16 and c < -(1 << bits - 8) for c in (first, second))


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
        return dividend >= (1 << 31) - 1
    pending, seen = [node.operands[0]] if node.kind == "i64" else [], set()
    while pending:
        term = pending.pop()
        if is_one_bit(term) or (factor_of(term) or signed_constant(term, 64) or 0) >= (1 << 31) - 1:
            return True
        if term.operation in RING and term not in seen:
            seen.add(term)
            pending += term.operands
    return False


def is_pattern(node: Node) -> bool:
    """Whether its result is a pattern of bits, whatever its operands are."""
    if node.operation == "or":
        return node.kind != "i1" and node.operands[1].constant is None
    return is_mixing(node) or is_reciprocal(node) or (low_mask(node) or 0) >= 32


def hashes(node: Node) -> bool:
    """Whether it shows a scalar operand to be a seed: it mixes it, or splits it into words."""
    splits = node.operation.endswith("shr") and node.operands[1].constant == 32
    return splits or is_mixing(node) or may_hash(node)


def may_hash(node: Node) -> bool:
    """A product that sizes have too, so it counts as hashing only where there is a scalar."""
    factor = factor_of(node) or 0
    return factor % 2 == 1 and abs(factor) >= _LEAST_SEED_FACTOR


def scales(node: Node) -> bool:
    """Whether it treats a scalar as a count: it cuts it down, or multiplies it in 32 bits."""
    is_product = node.operation in ("mul", "shl") and node.operands[0] is not node.operands[1]
    return node.operation == "move" or (is_product and node.kind == "i32")


def measures(node: Node) -> bool:
    """Whether it orders or divides its operands, which makes sense only if they did not wrap."""
    return node.operation in (*ORDERS, *DIVISIONS, "ashr", "sitofp")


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
