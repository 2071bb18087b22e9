"""A value in a spec, ready to be evaluated for each variant and checked for its type."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from runtime._errors import did_you_mean
from runtime._formats.dtypes import DTYPES, SPELLINGS, DType, find_dtype

from .._errors import SpecError
from .expressions import MAX_LENGTH, Evaluate, Scope, compile_expression
from .numerals import caret_power, grouped_number
from .operators import Invalid, truth
from .values import Invocation, Late, Reference, shown, variables_in, whole
from .yaml_nodes import Location, Node

MAX_VALUE_SIZE = 20_000  # `let` names that double each other must not fill the memory
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(.+\.py|{_DOTTED}) *: *({_DOTTED})")
_ATOMS = frozenset((int, bool, float, str, DType))
FORMS = {
    "text": ("text",),
    "list": ("list",),
    "import": ("import", "attribute"),
    "call": ("call", "args", "kwargs"),
    "dict": ("dict",),
}


@dataclass(frozen=True)
class Formula:
    location: Location
    text: str
    names: frozenset[str]
    evaluate: Evaluate
    items: tuple[str, ...] = ()  # for a list, the text of each item

    def __call__(self, scope: Scope) -> Any:
        try:
            value = self.evaluate(scope)
            if type(value) not in _ATOMS:
                _measure(value, MAX_VALUE_SIZE, 200)
        except Invalid as problem:
            raise self.error(str(problem), scope) from None
        except RecursionError:
            raise self.error("with the names it uses, this is nested too deeply", scope) from None
        return value

    def error(self, problem: str, scope: Scope) -> SpecError:
        context = getattr(scope, "context", "") if self.names else ""
        return self.location.error(_sentence(problem) + context)

    def expect(self, scope: Scope, what: str, test: Callable[[Any], bool]) -> Any:
        value = self(scope)
        if not test(value):
            raise self.error(f"expected {what}, got {shown(value)}", scope)
        return value

    def fixed(self, scope: Scope) -> Any:
        value = self(scope)
        if not (names := variables_in(value)):
            return value
        problem = f"expected a value known at build time, got {shown(value)}"
        if all(name.startswith("device.") for name in names):
            fact, _, size = names[0].removeprefix("device.").removesuffix(")").partition("(")
            count = "N" if size == "0" else f"{{{size}: N}}"
            problem += f". Say what to assume, with `device: {{{fact}: {count}}}`"
        raise self.error(problem, scope)

    def condition(self, scope: Scope) -> bool | Late:
        value = self(scope)
        if type(value) is tuple and any(type(item) in (bool, Late) for item in value):
            raise self.error(
                "expected one condition, got several with commas between them, which is always "
                "true. Join them with `and`, and write numbers with no commas",
                scope,
            )
        try:
            return truth(value)
        except Invalid as problem:
            raise self.error(str(problem), scope) from None

    def holds(self, scope: Scope) -> bool:
        result = self.condition(scope)
        if isinstance(result, Late):
            raise self.error(
                f"expected a condition known at build time, got {shown(result)}", scope
            )
        return result

    def integer(self, scope: Scope, low: int, high: int) -> int:
        what = f"an integer from {low} to {high}"
        return self.integer_that(scope, what, lambda number: low <= number <= high)

    def integer_that(self, scope: Scope, what: str, test: Callable[[int], bool]) -> int:
        return int(self.expect(scope, what, lambda v: type(whole(v)) is int and test(int(v))))

    def dtype(self, scope: Scope, allowed: Collection[str] = DTYPES) -> DType:
        value = self(scope)
        dtype = find_dtype(value) if isinstance(value, (str, DType)) else None
        if dtype is None or dtype.name not in allowed:
            spellings = [word for word, known in SPELLINGS.items() if known.name in allowed]
            hint = did_you_mean(value, spellings) if isinstance(value, str) else ""
            expected = f"expected a dtype ({', '.join(allowed)})"
            raise self.error(f"{expected}, got {shown(value)}.{hint}", scope)
        return dtype


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else text + "."


def _measure(value: Any, budget: int, depth: int) -> int:
    if isinstance(value, Late):
        value = value.operands
    elif isinstance(value, Invocation):
        value = (value.args, value.kwargs)
    if type(value) in (tuple, list, dict):
        for item in value.values() if isinstance(value, dict) else value:
            if depth == 0:
                budget = 0
            else:
                budget = budget - 1 if type(item) in _ATOMS else _measure(item, budget, depth - 1)
    if budget <= 0:
        raise Invalid(f"the value has more than {MAX_VALUE_SIZE} parts, or is nested too deeply")
    return budget - 1


def read_reference(node: Node) -> Reference:
    what = "`file.py:Name` or `package.module:Name`"
    match = _REFERENCE.fullmatch(node.as_text(what))
    if match is None:
        raise node.expected(what)
    module = match[1].strip().replace("\\", "/")
    folder = node.location.path.parent
    if module.endswith(".py") and not os.path.isfile(folder / module):
        files = [path.name for path in folder.glob("*.py")]
        raise node.location.error(
            f"expected the file {module} beside the spec, but there is none."
            + did_you_mean(module, files)
        )
    if os.path.isabs(module):  # A farm's workers have the files under another root.
        module = os.path.relpath(module, folder.resolve())
    return Reference(module, match[2])


def read_formula(node: Node, known: Collection[str]) -> Formula:
    used: set[str] = set()
    evaluate = _compile(node, known, used)
    text = "".join(c for c in " ".join(node.text.split()) if c.isprintable())
    items = tuple(item.text for item in node.as_list())
    return Formula(node.location, text, frozenset(used), evaluate, items)


def _compile(node: Node, known: Collection[str], used: set[str]) -> Evaluate:
    def sequence(items: Node | None) -> Evaluate:
        parts = [_compile(item, known, used) for item in items.as_list()] if items else []
        return lambda scope: tuple(part(scope) for part in parts)

    def mapping(items: Node | None) -> Evaluate:
        children = items.as_mapping() if items else {}
        parts = {key: _compile(item, known, used) for key, item in children.items()}
        return lambda scope: {key: part(scope) for key, part in parts.items()}

    if isinstance(node.value, str):
        if doubt := grouped_number(start := node.value[:MAX_LENGTH]) or caret_power(start):
            raise node.location.error(doubt)
        try:
            return compile_expression(node.value, known, used)
        except Invalid as problem:
            raise node.location.error(_sentence(str(problem))) from None
    if isinstance(node.value, list):
        return sequence(node)
    if not isinstance(node.value, dict):
        constant = node.as_scalar()
        return lambda scope: constant
    form = next((form for form in FORMS if form in node.value), None)
    if form is None:
        return mapping(node)
    keys = node.as_mapping(FORMS[form])
    if form == "text":
        text = read_text(keys["text"])
        return lambda scope: text
    if form == "list":
        items = sequence(keys["list"])
        return lambda scope: list(items(scope))
    if form == "dict":
        return mapping(keys["dict"])
    reference = read_reference(keys[form])
    if form == "call":
        args, kwargs = sequence(keys.get("args")), mapping(keys.get("kwargs"))
        return lambda scope: Invocation(reference, args(scope), kwargs(scope))
    if "attribute" not in keys:
        return lambda scope: reference
    attribute = _compile(keys["attribute"], known, used)
    return lambda scope: _member(reference, attribute(scope))


def read_text(node: Node) -> str:
    if isinstance(node.value, (list, dict)):
        raise node.expected("text")
    return node.text


def _member(reference: Reference, attribute: Any) -> Reference:
    if not isinstance(attribute, str) or not attribute.isidentifier():
        raise Invalid(f"expected `attribute` to be a name as text, got {shown(attribute)}")
    return Reference(reference.module, f"{reference.name}.{attribute}")
