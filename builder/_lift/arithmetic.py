"""LLVM's arithmetic, comparisons, casts and intrinsics, in terms of a plan's operations."""

from runtime._formats.operations import C_LIBRARY

from .graph import Graph, Node
from .llvm_types import Type

INTEGER_OPERATIONS = "add sub mul udiv sdiv urem srem and or xor shl lshr ashr".split()
BINARY = {
    **{name: name for name in (*INTEGER_OPERATIONS, "fadd", "fsub", "fmul", "fdiv")},
    "frem": "fmod",
}
CASTS = "trunc zext sext fptrunc fpext fptosi fptoui sitofp uitofp".split()
_FLOAT_NAMES = {"minnum": "fmin", "maxnum": "fmax", "roundeven": "rint", "nearbyint": "rint"}
_SWAPPED = {"gt": "lt", "ge": "le"}


def compare_integers(graph: Graph, predicate: str, kind: str, a: Node, b: Node) -> Node:
    if predicate[1:] in _SWAPPED:
        return graph.apply(predicate[0] + _SWAPPED[predicate[1:]], kind, b, a)
    return graph.apply(predicate, kind, a, b)


def compare_floats(graph: Graph, predicate: str, kind: str, a: Node, b: Node) -> Node:
    if predicate in ("true", "false"):
        return graph.constant(predicate == "true")
    if predicate[0] == "u":  # True for a NaN: the opposite of an ordered comparison.
        opposites = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
        ordered = "ord" if predicate == "uno" else "o" + opposites[predicate[1:]]
        return graph.negate(compare_floats(graph, ordered, kind, a, b))
    if predicate == "ord":
        return graph.apply("and", "i1", *(graph.apply("feq", kind, x, x) for x in (a, b)))
    if predicate == "one":
        return graph.apply(
            "or", "i1", graph.apply("flt", kind, a, b), graph.apply("flt", kind, b, a)
        )
    if predicate[1:] in _SWAPPED:
        return graph.apply("f" + _SWAPPED[predicate[1:]], kind, b, a)
    return graph.apply("f" + predicate[1:], kind, a, b)


def cast(graph: Graph, operation: str, source: Type, result: Type, value: Node) -> Node:
    if operation in ("trunc", "zext"):
        return graph.narrow(value, source.bits, result.bits)
    if operation == "sext":
        return graph.sign_extend(value, source.bits, result.bits)
    if operation in ("sitofp", "uitofp"):
        wide = graph.sign_extend(value, source.bits) if operation == "sitofp" else value
        return graph.apply(operation, result.kind, wide)
    double = value if source.kind == "f64" else graph.apply("fpext", source.kind, value)
    if operation in ("fptosi", "fptoui"):
        return graph.apply(operation, result.kind, double)
    return double if result.kind == "f64" else graph.apply("fptrunc", result.kind, double)


def negate_float(graph: Graph, kind: Type, value: Node) -> Node:
    return graph.apply("xor", "i64", value, graph.constant(1 << kind.bits - 1))


def math_function(graph: Graph, callee: str, kind: Type, operands: list[Node]) -> Node | None:
    """An intrinsic, or a function of the C library; None if a plan has no such operation."""
    intrinsic = callee.startswith("llvm.")
    name = callee.split(".")[1] if intrinsic else callee
    if kind.form == "float":
        name = name if intrinsic or kind.kind == "f64" else name.removesuffix("f")
        return _float_function(graph, _FLOAT_NAMES.get(name, name), kind, operands)
    if not intrinsic or kind.form != "integer":
        return None
    a, zero = operands[0], graph.constant(0)
    if name in ("ctlz", "cttz", "ctpop"):
        return graph.apply(name, kind.kind, a)
    if name == "abs":
        negative = graph.apply("slt", kind.kind, a, zero)
        return graph.apply("select", kind.kind, negative, graph.apply("sub", kind.kind, zero, a), a)
    if name in ("smin", "smax", "umin", "umax"):
        predicate = name[0] + ("lt" if name.endswith("min") else "gt")
        first = compare_integers(graph, predicate, kind.kind, a, operands[1])
        return graph.apply("select", kind.kind, first, a, operands[1])
    return None


def _float_function(graph: Graph, name: str, kind: Type, operands: list[Node]) -> Node | None:
    if C_LIBRARY.get(name) == len(operands):
        return graph.apply(name, kind.kind, *operands)
    if name == "fabs":
        return graph.truncate(operands[0], kind.bits - 1)
    if name == "copysign":
        sign = graph.apply("and", "i64", operands[1], graph.constant(1 << kind.bits - 1))
        return graph.apply("or", "i64", graph.truncate(operands[0], kind.bits - 1), sign)
    if name not in ("minimum", "maximum"):
        return None
    # These give NaN for a NaN, and count -0 below +0.
    a, b = operands
    of_equals = graph.apply("or" if name == "minimum" else "and", "i64", a, b)
    of_others = graph.apply("f" + name[:3], kind.kind, a, b)
    chosen = graph.apply("select", "i64", graph.apply("feq", kind.kind, a, b), of_equals, of_others)
    ordered = compare_floats(graph, "ord", kind.kind, a, b)
    return graph.apply("select", "i64", ordered, chosen, graph.apply("fadd", kind.kind, a, b))
