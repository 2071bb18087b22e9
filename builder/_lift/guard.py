"""Compiles a spec's run-time expressions into the guard: the program that runs before the plan."""

import math
from typing import Any

from runtime._formats.dtypes import DTYPES, DType
from runtime._formats.operations import bits_to_float, float_to_bits
from runtime._formats.plan import Program
from runtime._formats.schema import INT64_MAX, INT64_MIN

from .._errors import VariantError
from .._spec.jobs import Computed, Recipe
from .._spec.values import Late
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
    """Integers are i64 and floats f64. `active` is whether Python would evaluate a term at all."""

    def __init__(self, recipe: Recipe) -> None:
        self.graph = Graph()
        self.block = Block()
        self.always = self.graph.constant(1)
        self._variables = variable_nodes(recipe.signature)
        self._dtypes = {f"{s.name}.value": DTYPES[s.dtype] for s in recipe.signature.scalars}

    def require(self, condition: Node, subject: str, text: str, *values: Node) -> None:
        if condition.constant != 1:
            self.block.effects.append(Require(condition, subject, text, values))

    def value(self, value: Any, active: Node, as_float: bool = False) -> Node:
        if isinstance(value, Late):
            node = self._late(value, active)
        elif isinstance(value, float):
            node = self.graph.constant(float_to_bits("f64", value))
        elif INT64_MIN <= value <= INT64_MAX:
            node = self.graph.constant(value)
        else:
            raise VariantError(f"at run time, integers have 64 bits, and {value} does not fit.")
        widen = as_float and _kind(value) is not float
        return self.graph.apply("sitofp", "f64", node) if widen else node

    def _variable(self, name: str) -> Node:
        node, dtype = self._variables[name], self._dtypes.get(name)
        if dtype and dtype.is_float:
            return self.graph.apply("fpext", dtype.name, node)
        if dtype and dtype.name == "u64":
            small = self.graph.apply("ule", "i64", node, self.graph.constant(INT64_MAX))
            argument = name.removesuffix(".value")
            self.require(small, argument, f"{argument}: expected a value below 2**63")
        return self.graph.sign_extend(node, dtype.bits) if dtype and dtype.name[0] == "i" else node

    def _late(self, late: Late, active: Node) -> Node:
        graph, symbol, operands = self.graph, late.operation, late.operands
        if symbol == "variable":
            return self._variable(operands[0])
        if symbol == "not":
            return graph.negate(self.value(operands[0], active))
        if symbol == "if":
            condition = self.value(operands[0], active)
            arms = [
                self.value(arm, graph.apply("and", "i1", active, taken), late.kind is float)
                for arm, taken in zip(
                    operands[1:], (condition, graph.negate(condition)), strict=True
                )
            ]
            return graph.apply("select", "i64", condition, *arms)
        if symbol == "!=":
            return graph.negate(self._late(Late("==", bool, operands), active))
        if late.kind is bool:
            operands = self._rounded_alike(*operands), self._rounded_alike(*operands[::-1])
        floats = late.kind is float or float in map(_kind, operands)
        a, b = (self.value(operand, active, floats) for operand in operands)
        if floats:
            if symbol == "/":
                zero = graph.apply("feq", "f64", b, graph.constant(0))
                fault = graph.apply("and", "i1", active, zero)
                self.require(graph.negate(fault), "", "an expression in the spec divides by zero")
            return graph.apply(_ON_FLOATS[symbol], "f64", a, b)
        if symbol in ("min", "max"):
            less = graph.apply("slt", "i64", a, b)
            return graph.apply("select", "i64", less, *((a, b) if symbol == "min" else (b, a)))
        if symbol in ("//", "%"):
            return self._floor_divide(
                a, graph.apply("select", "i64", active, b, self.always), symbol
            )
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
        if isinstance(step, Computed):
            guard.assign(step)
        else:
            condition, *values = (
                guard.value(v, guard.always) for v in (step.condition, *step.values)
            )
            guard.require(condition, step.subject, step.text, *values)
    return emit_program(guard.block, len(recipe.signature.variables), [])
