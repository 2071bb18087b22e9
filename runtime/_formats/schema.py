"""Readers that turn untrusted JSON into typed records, and the writer that undoes them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from .._records import Record

T = TypeVar("T")
Reader = Callable[[Any], T]

INT64_MIN, INT64_MAX, UINT64_MAX = -(1 << 63), (1 << 63) - 1, (1 << 64) - 1
# `isprintable` alone would refuse wide spaces, and letters that are newer than the reader's Python.
NOT_IN_TEXT = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]"


class Malformed(Exception):
    """Data breaks its format. The reader of the file adds the file's name."""

    def __init__(self, expected: str, actual: object) -> None:
        super().__init__()
        self.problem = f"expected {expected}, found {actual!a:.80}"
        self.path: list[object] = []

    def __str__(self) -> str:
        where = ".".join(ascii(key).strip("'")[:60] for key in reversed(self.path))
        return f"{where}: {self.problem}" if where else self.problem


def require(condition: object, expected: str, actual: object) -> None:
    if not condition:
        raise Malformed(expected, actual)


def integer(low: int = 0, high: int = INT64_MAX) -> Reader[int]:
    def read(data: Any) -> int:
        if type(data) is not int or not low <= data <= high:
            raise Malformed(f"an integer from {low} to {high}", data)
        return data

    return read


def number(data: Any) -> int | float:
    """JSON has no infinity, so that is stored as text."""
    if data in ("inf", "-inf", "nan"):
        return float(data)
    return data if type(data) is float else integer(INT64_MIN, UINT64_MAX)(data)


def boolean(data: Any) -> bool:
    if type(data) is not bool:
        raise Malformed("true or false", data)
    return data


def _has_control_code(data: str) -> bool:
    return not data.isprintable() and bool(re.search(NOT_IN_TEXT, data))


def text(data: Any) -> str:
    if type(data) is not str or len(data) > 65536 or _has_control_code(data):
        raise Malformed("a line of text with no control code", data)
    return data


def is_hexadecimal(data: Any, digits: int) -> bool:
    return type(data) is str and len(data) == digits and not data.strip("0123456789abcdef")


def sha256(data: Any) -> str:
    if not is_hexadecimal(data, 64):
        raise Malformed("a SHA-256 hash", data)
    return str(data)


def literal(data: Any, depth: int = 0) -> Any:
    """An axis value: a number, boolean, null, text, or a short nest of lists of those."""
    if type(data) is list and depth < 8:
        return [literal(item, depth + 1) for item in data]
    return data if data is None or type(data) in (bool, int, float) else text(data)


def one_of(choices: Collection[str]) -> Reader[str]:
    def read(data: Any) -> str:
        if type(data) is not str or data not in choices:
            raise Malformed("one of " + ", ".join(choices), data)
        return data

    return read


def optional(read: Reader[T]) -> Reader[T | None]:
    return lambda data: None if data is None else read(data)


def list_of(read_item: Reader[T], most: int, least: int = 0) -> Reader[tuple[T, ...]]:
    def read(data: Any) -> tuple[T, ...]:
        if type(data) is not list or not least <= len(data) <= most:
            raise Malformed(f"a list of {least} to {most} items", data)
        items: list[T] = []
        try:
            for item in data:
                items.append(read_item(item))
        except Malformed as error:
            error.path.append(len(items))
            raise
        return tuple(items)

    return read


def mapping_of(read_item: Reader[T], read_key: Reader[str] = text) -> Reader[dict[str, T]]:
    def read(data: Any) -> dict[str, T]:
        if type(data) is not dict:
            raise Malformed("an object", data)
        items = {}
        for key, item in data.items():
            try:
                items[read_key(key)] = read_item(item)
            except Malformed as error:
                error.path.append(key)
                raise
        return items

    return read


class Added(Record):
    """Reads a key that format 1 lacks. Its field has a default, which means what format 1 meant.

    A field at its default is not written, so what does not use the key keeps its bytes and hash.
    """

    read: Reader[Any]


def record(make: Callable[..., T], **fields: Reader[Any] | Added) -> Reader[T]:
    """Unknown keys are refused: ignoring one could ignore a check that a kernel relies on."""
    required = {key for key, field in fields.items() if not isinstance(field, Added)}
    readers = {key: f.read if isinstance(f, Added) else f for key, f in fields.items()}

    def read(data: Any) -> T:
        if type(data) is not dict or not required <= data.keys() <= readers.keys():
            found = list(data) if type(data) is dict else data
            raise Malformed("an object with the keys " + ", ".join(fields), found)
        values = {}
        for key, item in data.items():
            try:
                values[key] = readers[key](item)
            except Malformed as error:
                error.path.append(key)
                raise
        return make(**values)

    return read


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Malformed("JSON", str(error)) from None


_AS_THEY_ARE = frozenset((str, int, bool, type(None)))


def to_data(value: Any) -> Any:
    """Records as the plain data that their readers take."""
    if value is None or isinstance(value, (str, int)):
        return value
    if hasattr(value, "_asdict"):
        defaults, value = value._field_defaults, value._asdict()
        for key, default in defaults.items():
            if value[key] == default:
                del value[key]
    if isinstance(value, dict):
        return {
            k: item if type(item) in _AS_THEY_ARE else to_data(item) for k, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _AS_THEY_ARE else to_data(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return value if math.isfinite(value) else str(value)


def to_json(value: Any) -> bytes:
    return json.dumps(to_data(value), separators=(",", ":"), allow_nan=False).encode()
