"""Words a hazard's refusal in terms of the caller's sizes."""

from runtime._formats.operations import FLOAT_FORMATS

from ..flow import OVERFLOW, Require
from ..graph import Graph, Node, bits_of
from ..tma import Field
from . import idioms
from .hazards import Hazard
from .sizes import Reading, Sizes, terms_of

_MAX_VALUES = 8
_MAX_DEPTH = 4
_TO_WRAP = ("start it from a u64 scalar", "compute it as Int64 and mask it, as in `& 0xFFFFFFFF`")
_OPERATIONS = {
    "+": "add fadd",
    "-": "sub fsub",
    "*": "mul fmul",
    "/": "fdiv",
    "//": "sdiv udiv",
    "%": "srem urem",
    "<<": "shl",
    ">>": "lshr ashr",
    "&": "and",
    "|": "or",
    "^": "xor",
}
_SYMBOLS = {name: symbol for symbol, names in _OPERATIONS.items() for name in names.split()}
_CONVERSIONS = ("move", "sext", "sitofp", "uitofp", "fpext", "fptrunc", "fptosi", "fptoui")


def _formula(node: Node, sizes: Sizes, depth: int = 0, after: str = "") -> str:
    """`after` is the operator of which this is the first operand."""
    if variable := sizes.variables.get(node):
        return variable.name
    if node.operation in _CONVERSIONS:
        return _formula(node.operands[0], sizes, depth, after)
    if (quotient := idioms.rounded_quotient(node)) and depth < _MAX_DEPTH:
        if node.operands[1].operands[1].constant != 1:
            return _formula(quotient, sizes, depth, after)
        dividend, _, divisor = _parts(quotient, sizes, depth)
        return f"ceil_div({dividend}, {divisor})"
    if node.operation not in _SYMBOLS or depth >= _MAX_DEPTH:
        return "..."
    parts = _parts(node, sizes, depth)
    bare = depth == 0 or parts[1] == after or {parts[1], after} == {"+", "-"}
    return " ".join(parts) if bare else f"({' '.join(parts)})"


def _parts(node: Node, sizes: Sizes, depth: int) -> tuple[str, str, str]:
    symbol, bits = _SYMBOLS[node.operation], bits_of(node.kind)
    a, b = (
        None if node.kind in FLOAT_FORMATS else idioms.signed_constant(operand, bits)
        for operand in node.operands
    )
    if b is not None and symbol in ("<<", ">>"):  # The graph made it from a power of two.
        symbol, b = "*" if symbol == "<<" else "//", 1 << b % bits
    elif b is not None and b < 0 and symbol == "+":
        symbol, b = "-", -b
    first = _formula(node.operands[0], sizes, depth + 1, symbol) if a is None else str(a)
    return first, symbol, _formula(node.operands[1], sizes, depth + 1) if b is None else str(b)


def _integers_in(root: Node, sizes: Sizes) -> list[Node]:
    seen: dict[Node, None] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending += terms_of(node, sizes.sources)[::-1]
    return [n for n in seen if n in sizes.variables and sizes.variables[n].dtype[0] in "iu"]


def refusal(graph: Graph, sizes: Sizes, hazard: Hazard, safe: Node, place: str) -> Require:
    nodes = _integers_in(hazard.node, sizes)[:_MAX_VALUES]
    known = [sizes.variables[node] for node in nodes]
    given = ", ".join(f"{variable.name} = {{}}" for variable in known)
    given = given and f", with {given}"
    formula = _formula(hazard.node, sizes)
    formula = "a size" if formula == "..." else f"`{formula}`"
    if isinstance(limit := hazard.limit, Field):
        text = f"a TMA descriptor cannot hold {formula} as {limit.name}{given}. {limit.remedy}"
    elif isinstance(limit, Reading):
        low, high = limit.span
        remedy = "Split the call"
        if limit.bits < 64:
            remedy += ", or have the host function compute it as Int64"
        if hazard.node not in sizes.geometry:
            remedy += ". If it is meant to wrap, " + _TO_WRAP[limit.bits < 64]
        text = (
            f"{formula} overflows {limit.bits} bits on its way to {place}{given}: expected at most "
            f"{high}, and at least {low}. {remedy}"
        )
    else:
        text = (
            f"{formula} overflows on its way to {place}{given}: expected a {limit} from 0 to "
            f"{bits_of(hazard.node.kind) - 1}. Split the call"
        )
    values = (
        graph.sign_extend(node, variable.bits) if variable.low < 0 else node
        for node, variable in zip(nodes, known, strict=True)
    )
    return Require(safe, OVERFLOW, text, tuple(values))
