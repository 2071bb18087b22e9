"""Compiles a spec's run-time expressions into the guard: the program that runs before the plan."""

import math
from typing import Any

from runtime._formats.dtypes import DTYPES, DType
from runtime._formats.operations import bits_to_float, float_to_bits
from runtime._formats.plan import Program
from runtime._formats.schema import INT64_MAX, INT64_MIN

from .._errors import VariantError
from .._spec.jobs import Computed, Recipe
from .._spec.values import Late, variables_in
from .emit import emit_program
from .flow import Assign, Block, Require
from .graph import Graph, Node
from .variables import variable_nodes

_ON_INTEGERS = {
    "+": "add_exact",
    "-": "sub_exact",
    "*": "mul_exact",
    "gcd": "gcd",
    "&": "and",
    "|": "or",
    "^": "xor",
    "<": "slt",
    "<=": "sle",
    "==": "eq",
}
_ON_U64 = {"<": "ult", "<=": "ule", "==": "eq", "//": "udiv", "%": "urem"}
_KEEP_U64 = ("if", "&", "|", "^", "//", "%", "min", "max")  # These cannot overflow.
_ON_FLOATS = {
    "+": "fadd",
    "-": "fsub",
    "*": "fmul",
    "/": "fdiv",
    "**": "pow",
    "min": "fmin",
    "max": "fmax",
    "<": "flt",
    "<=": "fle",
    "==": "feq",
}


def _kind(value: Any) -> type:
    return value.kind if isinstance(value, Late) else type(value)


class _Guard:
    """Integers are i64 or u64, and floats f64. `active` is whether Python would evaluate a term."""

    def __init__(self, recipe: Recipe) -> None:
        self.graph = Graph()
        self.block = Block()
        self.always = self.graph.constant(1)
        self.subject = ""  # of the step that is being compiled
        self._variables = variable_nodes(recipe.signature)
        self._dtypes = {f"{s.name}.value": DTYPES[s.dtype] for s in recipe.signature.scalars}
        self._signed = {dim.name for dim in recipe.signature.dims if dim.min < 0} | {
            f"{rule.name}.value"
            for rule in recipe.signature.scalars
            if rule.dtype.startswith("i") and (rule.min is None or rule.min < 0)
        }

    def require(self, condition: Node, subject: str, text: str, *values: Node) -> None:
        if condition.constant != 1:
            self.block.effects.append(Require(condition, subject, text, values))

    def value(self, value: Any, active: Node, as_float: bool = False) -> Node:
        if isinstance(value, Late):
            node = self._late(value, active)
        elif isinstance(value, float):
            node = self.graph.constant(float_to_bits("f64", value))
        elif INT64_MIN <= value < 1 << 64:
            node = self.graph.constant(value)
        else:
            raise VariantError(f"at run time, integers have 64 bits, and {value} does not fit.")
        if not as_float or _kind(value) is float:
            return node
        return self.graph.apply("uitofp" if self._is_u64(value) else "sitofp", "f64", node)

    def _is_natural(self, value: Any) -> bool:
        """Whether it is plainly never negative."""
        if not isinstance(value, Late):
            return bool(value >= 0)
        if value.operation == "variable":
            return value.operands[0] not in self._signed
        keeps = value.operation != "-" and all(map(self._is_natural, value.operands))
        return value.kind is bool or keeps

    def _is_u64(self, value: Any) -> bool:
        if not isinstance(value, Late):
            return isinstance(value, int) and value > INT64_MAX
        if value.operation == "variable":
            return self._dtypes.get(value.operands[0]) is DTYPES["u64"]
        keeps = value.kind is int and value.operation in _KEEP_U64
        if not keeps or not any(map(self._is_u64, value.operands)):
            return False
        return value.operation == "&" or self._is_natural(value)

    def _top_bit(self, node: Node) -> Node:
        return self.graph.apply("lshr", "i64", node, self.graph.constant(63))

    def _is_negative(self, value: Any, node: Node) -> Node:
        return self.graph.constant(0) if self._is_u64(value) else self._top_bit(node)

    def _operand(self, value: Any, user: Late, active: Node, as_float: bool) -> Node:
        node = self.value(value, active, as_float)
        if user.kind is int and self._is_u64(value) and not self._is_u64(user):
            names = [name.removesuffix(".value") for name in variables_in(value)]
            source = " and ".join(names) or value
            text = (
                f"{self.subject}: expected a value below 2**63 from {source}, "
                f"since the spec's `{user.operation}` on it is signed. Pass a smaller one, or have "
                "the spec reduce it first with `%`, `&` or `>>`"
            )
            fault = self.graph.apply("and", "i1", active, self._top_bit(node))
            self.require(self.graph.negate(fault), self.subject, text)
        return node

    def _compare_with_u64(self, symbol: str, operands: tuple[Any, ...], a: Node, b: Node) -> Node:
        graph = self.graph
        first, second = map(self._is_negative, operands, (a, b))
        of_others = graph.constant(0) if symbol == "==" else first
        by_bits = graph.apply(_ON_U64[symbol], "i64", a, b)
        return graph.apply(
            "select", "i64", graph.apply("or", "i1", first, second), of_others, by_bits
        )

    def _variable(self, name: str) -> Node:
        node, dtype = self._variables[name], self._dtypes.get(name)
        if dtype and dtype.is_float:
            return self.graph.apply("fpext", dtype.name, node)
        return self.graph.sign_extend(node, dtype.bits) if dtype and dtype.name[0] == "i" else node

    def _late(self, late: Late, active: Node) -> Node:
        graph, symbol, operands = self.graph, late.operation, late.operands
        if symbol == "variable":
            return self._variable(operands[0])
        if symbol == "not":
            return graph.negate(self.value(operands[0], active))
        if symbol == "if":
            condition = self.value(operands[0], active)
            arms = []
            for arm, taken in zip(operands[1:], (condition, graph.negate(condition)), strict=True):
                reached = graph.apply("and", "i1", active, taken)
                arms.append(self._operand(arm, late, reached, late.kind is float))
            return graph.apply("select", "i64", condition, *arms)
        if symbol == "!=":
            return graph.negate(self._late(Late("==", bool, operands), active))
        if late.kind is bool:
            operands = self._rounded_alike(*operands), self._rounded_alike(*operands[::-1])
        floats = late.kind is float or float in map(_kind, operands)
        a, b = (self._operand(operand, late, active, floats) for operand in operands)
        if floats:
            if symbol == "/":
                zero = graph.apply("feq", "f64", b, graph.constant(0))
                fault = graph.apply("and", "i1", active, zero)
                self.require(graph.negate(fault), "", "an expression in the spec divides by zero")
            return graph.apply(_ON_FLOATS[symbol], "f64", a, b)
        u64 = self._is_u64(late)
        if late.kind is bool and any(map(self._is_u64, operands)):
            return self._compare_with_u64(symbol, operands, a, b)
        if symbol in ("min", "max"):
            less = graph.apply("ult" if u64 else "slt", "i64", a, b)
            return graph.apply("select", "i64", less, *((a, b) if symbol == "min" else (b, a)))
        if symbol in ("//", "%"):
            b = graph.apply("select", "i64", active, b, self.always)
            if u64:
                return graph.apply(_ON_U64[symbol], "i64", a, b)
            return self._floor_divide(a, b, symbol)
        if symbol in ("+", "-", "*"):
            b = graph.apply("select", "i64", active, b, graph.constant(0))
        return graph.apply(_ON_INTEGERS[symbol], "i64", a, b)

    def _rounded_alike(self, value: Any, other: Any) -> Any:
        """A float scalar arrives rounded, so `eps >= 1e-6` must round its constant too."""
        is_variable = isinstance(other, Late) and other.operation == "variable"
        dtype = self._dtypes.get(other.operands[0]) if is_variable else None
        if isinstance(value, Late) or not dtype or not dtype.is_float:
            return value
        rounded = bits_to_float(dtype.name, float_to_bits(dtype.name, float(value)))
        return value if math.isinf(rounded) else rounded

    def _floor_divide(self, a: Node, b: Node, symbol: str) -> Node:
        graph, zero = self.graph, self.graph.constant(0)
        rest = graph.apply("srem", "i64", a, b)
        opposite = graph.apply("slt", "i64", graph.apply("xor", "i64", rest, b), zero)
        adjust = graph.apply("and", "i1", opposite, graph.apply("ne", "i64", rest, zero))
        if symbol == "//":
            return graph.apply("sub", "i64", graph.apply("sdiv", "i64", a, b), adjust)
        return graph.apply("add", "i64", rest, graph.apply("select", "i64", adjust, b, zero))

    def assign(self, step: Computed) -> None:
        dtype = DTYPES[step.dtype]
        if dtype.is_float:
            node = self._narrow_float(step, dtype)
        elif not isinstance(step.value, Late):
            node = self.graph.constant(step.value, dtype.bits)
        else:
            graph, (low, high) = self.graph, dtype.integer_range
            node = self.value(step.value, self.always)
            if self._is_u64(step.value):
                above, below = self.always, graph.apply("ule", "i64", node, graph.constant(high))
            else:
                above = graph.apply("sle", "i64", graph.constant(low), node)
                below = graph.apply("sle", "i64", node, graph.constant(min(high, INT64_MAX)))
            text = f"{step.name}: expected a value that {dtype.name} can hold, got {{}}"
            self.require(graph.apply("and", "i1", above, below), step.name, text, node)
            node = graph.truncate(node, dtype.bits)
        self.block.effects.append(Assign(self._variables[f"{step.name}.computed"].number, node))

    def _narrow_float(self, step: Computed, dtype: DType) -> Node:
        graph = self.graph
        wide = self.value(step.value, self.always, as_float=True)
        node = graph.apply("fptrunc", dtype.name, wide)
        infinity = graph.constant(float_to_bits("f64", float("inf")))
        infinite = [
            graph.apply("eq", "i64", graph.truncate(value, 63), infinity)
            for value in (wide, graph.apply("fpext", dtype.name, node))
        ]
        text = f"{step.name}: expected a value that {dtype.name} can hold"
        self.require(graph.apply("eq", "i1", *infinite), step.name, text)
        return node


def compile_guard(recipe: Recipe) -> Program:
    guard = _Guard(recipe)
    for step in recipe.guard:
        guard.subject = step.name if isinstance(step, Computed) else step.subject
        if isinstance(step, Computed):
            guard.assign(step)
        else:
            condition, *values = (
                guard.value(v, guard.always) for v in (step.condition, *step.values)
            )
            guard.require(condition, step.subject, step.text, *values)
    return emit_program(guard.block, len(recipe.signature.variables), [])
