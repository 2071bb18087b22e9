"""The expression language: a small subset of Python, compiled to closures and never run as code."""

import ast
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from runtime._errors import did_you_mean
from runtime._formats.dtypes import SPELLINGS, find_dtype

from . import operators
from .operators import FUNCTIONS, Invalid, truth
from .values import ACTIVE_CLUSTERS, Late

MAX_LENGTH = 4000
MAX_DEPTH = 64

Scope = Mapping[str, Any]
Evaluate = Callable[[Scope], Any]

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Is: "==",
    ast.IsNot: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
    ast.NotIn: "not in",
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.Not: operators.negate,
    ast.USub: lambda value: operators.arithmetic("*", -1, value),
    ast.UAdd: lambda value: operators.arithmetic("*", 1, value),
}


def compile_expression(text: str, known: Collection[str], used: set[str]) -> Evaluate:
    """`used` receives the names from `known` that the expression mentions."""
    if len(text) > MAX_LENGTH:
        raise Invalid(f"expected an expression of at most {MAX_LENGTH} characters, got {len(text)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split("\n")).strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Invalid(
            f"expected an expression, got '{text:.80}' ({getattr(error, 'msg', 'too complex')}). "
            "For literal text, write {text: ...}"
        ) from None
    return _Compiler(known, used).compile(tree.body, 1)


class _Compiler:
    def __init__(self, known: Collection[str], used: set[str]) -> None:
        self._known = known
        self._used = used

    def compile(self, node: ast.expr, depth: int) -> Evaluate:
        if depth > MAX_DEPTH:
            raise Invalid(f"expected an expression nested at most {MAX_DEPTH} deep, got more")

        def parts(*nodes: ast.expr) -> list[Evaluate]:
            return [self.compile(part, depth + 1) for part in nodes]

        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                if isinstance(value, int) and value > operators.MAX_INTEGER:
                    raise Invalid("expected an integer below 2**127")
                return lambda scope: value
            case ast.Name(id=name):
                return self._name(name)
            case ast.Attribute(value=ast.Name(id=prefix), attr=word) if dtype := find_dtype(
                f"{prefix}.{word}"
            ):
                return lambda scope: dtype
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                items = parts(*elements)
                return lambda scope: tuple(item(scope) for item in items)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _UNARY:
                return _applying(_UNARY[type(op)], parts(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                symbol, (a, b) = _SYMBOLS[type(op)], parts(left, right)
                return lambda scope: operators.arithmetic(symbol, a(scope), b(scope))
            case ast.Subscript(value=sequence, slice=position):
                return _applying(operators.index, parts(sequence, position))
            case ast.BoolOp(op=op, values=values) if len(values) <= MAX_DEPTH:
                return _logical(isinstance(op, ast.And), parts(*values))
            case ast.Compare(left=left, ops=ops, comparators=others) if len(ops) <= MAX_DEPTH:
                return _chain([_SYMBOLS[type(op)] for op in ops], parts(left, *others))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return _conditional(*parts(test, body, otherwise))
            case ast.Call(func=ast.Name(id="active_clusters"), args=[size], keywords=[]):
                self._used.add(ACTIVE_CLUSTERS)
                return _assumed_or_served(*parts(size))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return _call(name, parts(*args))
        raise Invalid(
            f"'{ast.unparse(node):.80}' is not allowed in an expression; expected arithmetic, "
            f"comparisons, and, or, not, if-else, lists and the functions {', '.join(FUNCTIONS)}"
        )

    def _name(self, name: str) -> Evaluate:
        if name in self._known:
            self._used.add(name)
            return lambda scope: scope[name]
        constant = _WORDS.get(name, find_dtype(name))
        if constant is None and name not in _WORDS:
            hint = did_you_mean(name, [*self._known, *SPELLINGS])
            raise Invalid(
                f"unknown name '{name}'; expected a dtype or one of {', '.join(self._known)}."
                f"{hint} For literal text, write {{text: {name}}}, or '{name}' in an expression"
            )
        return lambda scope: constant


def _applying(function: Callable[..., Any], operands: list[Evaluate]) -> Evaluate:
    return lambda scope: function(*[operand(scope) for operand in operands])


def _call(name: str, operands: list[Evaluate]) -> Evaluate:
    if name not in FUNCTIONS:
        hint = did_you_mean(name, FUNCTIONS)
        raise Invalid(f"unknown function '{name}'; expected one of {', '.join(FUNCTIONS)}.{hint}")
    function, count = FUNCTIONS[name]
    if count not in (None, len(operands)):
        raise Invalid(f"{name} takes {count} argument(s), got {len(operands)}")
    return _applying(function, operands)


def _assumed_or_served(size: Evaluate) -> Evaluate:
    def evaluate(scope: Scope) -> Any:
        served = operators.active_clusters(blocks := size(scope))
        return scope[ACTIVE_CLUSTERS].get(blocks, served)

    return evaluate


def _logical(is_and: bool, operands: list[Evaluate]) -> Evaluate:
    first, *rest = operands
    if not rest:
        return first
    second = _logical(is_and, rest)

    def evaluate(scope: Scope) -> Any:
        value = first(scope)
        condition = truth(value)
        if not isinstance(condition, Late):
            return second(scope) if condition == is_and else value
        if is_and:
            return operators.choose(condition, second(scope), False)
        return operators.choose(condition, True if value.kind is bool else value, second(scope))

    return evaluate


def _chain(symbols: list[str], operands: list[Evaluate]) -> Evaluate:
    def evaluate(scope: Scope) -> Any:
        result: bool | Late = True
        left = operands[0](scope)
        for symbol, operand in zip(symbols, operands[1:], strict=True):
            right = operand(scope)
            if (result := operators.both(result, operators.compare(symbol, left, right))) is False:
                break
            left = right
        return result

    return evaluate


def _conditional(test: Evaluate, body: Evaluate, otherwise: Evaluate) -> Evaluate:
    def evaluate(scope: Scope) -> Any:
        condition = truth(test(scope))
        if isinstance(condition, Late):
            return operators.choose(condition, body(scope), otherwise(scope))
        return body(scope) if condition else otherwise(scope)

    return evaluate
