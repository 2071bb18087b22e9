"""Reads axes, whose values are literals and never expressions."""

import keyword
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from runtime._errors import did_you_mean
from runtime._formats.dtypes import SPELLINGS, DType, find_dtype
from runtime._formats.schema import NOT_IN_TEXT

from .expressions import MAX_LENGTH
from .formulas import read_text
from .model import AxisSpec
from .numerals import caret_power, grouped_number
from .values import as_stored
from .yaml_nodes import Node

_MAX_NESTING = 4
_BUILT_IN = ("target", "sm", "true", "false", "null", "_")
# These name dtypes only on an axis that holds nothing else.
_ALSO_ENGLISH = ("half", "float", "double", "short", "int", "long", "boolean")
_OLD_BOOLEANS = ("yes", "no", "on", "off")
_NOTHING = ("none", "nil")
_DIGITS_AND_SIGNS = re.compile(r"[\d\s,^*+()-]+")
_ARITHMETIC = re.compile(r"\d[\d. ]*(_|\*\*?|<<|\+|//?)[\d_.*<+/ ]+")


def check_name(name: str, node: Node, in_expressions: bool = True) -> None:
    if not name.isidentifier() or name != unicodedata.normalize("NFKC", name):
        raise node.location.error(
            f"expected a name of letters, digits and underscores, got '{name}'."
        )
    if in_expressions and (keyword.iskeyword(name) or name in _BUILT_IN):
        raise node.location.error(f"'{name}' already has a meaning in expressions. Rename it.")


def _is_none(node: Node) -> bool:
    """Python's spelling of null."""
    return node.value == "None" and not node.quoted


def _check_not_a_number(node: Node) -> None:
    if _DIGITS_AND_SIGNS.fullmatch(text := node.text[:MAX_LENGTH]):
        if problem := grouped_number(text):
            raise node.location.error(problem)
        if caret_power(text):
            raise node.expected(
                "a number in plain digits",
                " An axis value is never computed, and `^` is no power. Use quotes for text.",
            )


def read_literal(node: Node, english_dtypes: bool, depth: int = 0) -> Any:
    value = node.as_scalar()
    if _is_none(node):
        return None
    if isinstance(value, str) and not node.quoted:
        _check_not_a_number(node)
    if isinstance(value, list) and depth < _MAX_NESTING:
        return tuple(read_literal(item, english_dtypes, depth + 1) for item in node.as_list())
    if isinstance(value, dict) and "text" in value:
        value = read_text(node.as_mapping(("text",))["text"])
    elif isinstance(value, (list, dict)):
        raise node.expected("a number, a boolean, a dtype, text, null or a short list of those")
    elif isinstance(value, str) and (english_dtypes or value.lower() not in _ALSO_ENGLISH):
        value = find_dtype(value) or value
    if isinstance(value, str) and (re.search(NOT_IN_TEXT, value) or len(value) > MAX_LENGTH):
        raise node.expected(
            f"text on one line, of at most {MAX_LENGTH} characters and with no control code"
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise node.expected("a finite number")
    return value


def _doubts(items: list[Node], values: list[Any]) -> Iterator[str]:
    """Text that was probably meant as something else."""
    texts = [i for i, v in zip(items, values, strict=True) if isinstance(v, str) and not i.quoted]
    has_dtypes = any(isinstance(value, DType) for value in values)
    only_answers = all(item.text.lower() in _OLD_BOOLEANS for item in items)
    for item in texts[:1] if only_answers else texts:
        if only_answers:
            doubt = "not a boolean. Write true and false."
        elif item.text.lower() in _NOTHING:
            doubt = "not Python's None. Write null for that."
        elif _ARITHMETIC.fullmatch(item.text):
            doubt = "since an axis value is never computed. Write the number in plain digits."
        elif has_dtypes and (hint := did_you_mean(item.text, SPELLINGS)):
            doubt = f"not a dtype.{hint}"
        else:
            continue
        yield f"{item.location}: '{item.text}' is text, {doubt} Use quotes if text is meant."


def read_axis(name: str, node: Node, tunes: bool, warnings: list[str]) -> AxisSpec:
    check_name(name, node)
    items = node.as_list()
    if not items:
        raise node.location.error("expected at least one value; with none, no variant is left.")
    if len(items) == 1 and isinstance(node.value, str) and not node.quoted and "," in node.value:
        _check_not_a_number(node)
        raise node.expected("a list in brackets", f" Write [{node.value}].")
    only_dtypes = all(
        item.value is None or find_dtype(item.text) for item in items if not _is_none(item)
    )
    values = [read_literal(item, only_dtypes) for item in items]
    seen = set()
    has_text = any(isinstance(value, str) for value in values)
    for item, value in zip(items, values, strict=True):
        if type(value) is bool and has_text:
            raise item.location.error(
                f"YAML reads {item.text} as a boolean, but this axis also holds text. Put it in "
                f'quotes ("{item.text}"), or use only true and false.'
            )
        if (key := value.name if isinstance(value, DType) else value) in seen:
            raise item.location.error(f"the value {as_stored(value)} is listed twice. Keep one.")
        seen.add(key)
    warnings += _doubts(items, values)
    texts = [item for item, value in zip(items, values, strict=True) if isinstance(value, str)]
    is_stray = len(items) > 1 == len(texts) and not texts[0].quoted
    stray = texts[0].text if is_stray and texts[0].text.lower() in _NOTHING else None
    return AxisSpec(name, tuple(values), tunes, node.location, stray)


def read_default(axis: AxisSpec, node: Node) -> Any:
    if node.value == "None" and "None" in axis.values:
        return "None"
    for english_dtypes in (False, True):
        if (value := read_literal(node, english_dtypes)) in axis.values:
            return axis.values[axis.values.index(value)]
    raise node.expected(f"one of the axis's values, {as_stored(axis.values)!s:.200}")
