"""Ranges of sizes, and the calls in a file that have one in place of a number."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._errors import BundleError, CallError, did_you_mean, listed

MAX_CALLS = 1 << 18  # that the ranges of one file may stand for

_RANGE = re.compile(
    r"([-+]?\d[\d_]{0,24})(?:\s*\.\.\s*([-+]?\d[\d_]{0,24})(?:\s*:\s*(\d{1,19}))?)?"
)
_FORMULA = re.compile(r"(?:(\d{1,19})\*)?([^\W\d]\w*)([-+]\d{1,19})?")

Sizes = Mapping[str, Sequence[int]]


def _range(text: str) -> range:
    try:
        if match := _RANGE.fullmatch(text.strip()):
            first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
            if -(1 << 63) < first <= last < 1 << 63:
                return range(first, last + 1, step)
    except ValueError:
        pass
    raise CallError(
        "expected N, FIRST..LAST or FIRST..LAST:STEP, in rising order and with commas between "
        f"them, such as 1..64,128..4096:128; got {text!r:.60}."
    )


def read_values(given: object) -> list[int]:
    """Takes text such as `1,8..64:8`, a number, or a list of those. It drops repeats."""
    items = given if isinstance(given, list) and given else [given]
    ranges = [_range(word) for item in items for word in str(item).split(",")]
    check_count(sum((each[-1] - each.start) // each.step + 1 for each in ranges))
    return list(dict.fromkeys(itertools.chain(*ranges)))


def spell_values(values: Sequence[int]) -> str:
    """The reverse of `read_values`, for rising values."""
    words, start = [], 0
    while start < len(values):
        end = start + 1
        step = values[end] - values[start] if end < len(values) else 0
        while end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        if end - start < 3 and step != 1:
            words.append(str(values[start]))
            start += 1
        else:
            words.append(f"{values[start]}..{values[end - 1]}" + f":{step}" * (step > 1))
            start = end
    return ",".join(words)


def check_count(count: int) -> None:
    if count > MAX_CALLS:
        raise CallError(
            f"expected ranges that make at most {MAX_CALLS} calls in all, got {count}. "
            "Shorten them, or give a step, as in 128..65536:128."
        )


def _with_sizes(value: Any, place: str, number: Callable[[str, str], Any], depth: int = 0) -> Any:
    """An argument with each text that may be a size replaced by `number(text, place)`."""
    if isinstance(value, str):
        return value if value in ("inf", "-inf", "nan") else number(value, place)
    if isinstance(value, list) and depth < 3:
        return [_with_sizes(x, f"{place}[{n}]", number, depth + 1) for n, x in enumerate(value)]
    if isinstance(value, dict) and depth < 2:
        lists = [key for key in ("shape", "strides") if isinstance(value.get(key), list)]
        return value | {key: _with_sizes(value[key], f"{place}.{key}", number, 2) for key in lists}
    return value


class CallRange:
    """One object of a file of calls. `sizes` is empty if it is a single call."""

    def __init__(self, data: Any, overrides: Sizes) -> None:
        self._data = data
        self._formulas: dict[str, tuple[int, str, int]] = {}  # a factor, a name and a summand
        self.sizes: dict[str, list[int]] = {}
        if not (isinstance(data, dict) and isinstance(data.get("args"), dict)):
            return  # Reading it as a call says what is wrong.
        self._data = {key: value for key, value in data.items() if key != "sizes"}
        if not isinstance(declared := data.get("sizes", {}), dict):
            raise CallError(
                f'sizes: expected an object such as {{"m": "1..64"}}, got {declared!r:.60}.'
            )
        for name, value in data["args"].items():
            place = name if name.isidentifier() else ascii(name)
            _with_sizes(value, place, functools.partial(self._note, declared, overrides))
        if unused := [name for name in declared if name not in self.sizes]:
            raise CallError(
                f"sizes: expected {unused[0]!r} in a shape, a stride or a scalar, found it in "
                "none. Write it in place of a number, or remove it."
            )

    def _note(self, declared: Mapping[str, Any], overrides: Sizes, text: str, place: str) -> None:
        if text in self._formulas:
            return
        if match := _FORMULA.fullmatch(text.replace(" ", "")):
            factor, name, summand = int(match[1] or 1), match[2], int(match[3] or 0)
            if name not in declared and name not in overrides:
                raise CallError(
                    f"{place}: expected a number or one of the call's sizes ({listed(declared)}), "
                    f'got {text!r:.60}. Give it values, as in "sizes": {{"{name}": "1..64"}}.'
                    + did_you_mean(name, declared)
                )
        elif ".." in text:  # Equal bare ranges are one size, which is named after its first place.
            factor, name, summand = 1, place, 0
        else:
            return
        self._formulas[text] = (factor, name, summand)
        if name not in self.sizes:
            try:
                values = overrides.get(name) or read_values(declared.get(name, text))
            except CallError as error:
                raise CallError(f"the size {name!r:.60}: {error}") from None
            self.sizes[name] = sorted(values)

    @property
    def count(self) -> int:
        return math.prod(map(len, self.sizes.values()))

    def points(self) -> Iterator[dict[str, int]]:
        """Every combination, with the last size changing fastest."""
        combinations = itertools.product(*self.sizes.values())
        return (dict(zip(self.sizes, values, strict=True)) for values in combinations)

    def at(self, point: Mapping[str, int]) -> Any:
        """The object of a single call."""
        if not self.sizes:
            return self._data
        numbers = {text: a * point[name] + b for text, (a, name, b) in self._formulas.items()}
        args = self._data["args"].items()
        filled = {
            name: _with_sizes(value, name, lambda s, _: numbers.get(s, s)) for name, value in args
        }
        return self._data | {"args": filled}


def read_ranges(
    objects: Sequence[tuple[Any, str]], overrides: Sizes
) -> Iterator[tuple[CallRange, str]]:
    """Each object with its place in the file. Take them all before expanding any."""
    total = 0
    for data, where in objects:
        try:
            calls = CallRange(data, overrides)
            check_count(total := total + calls.count * bool(calls.sizes))
        except CallError as error:
            raise BundleError(f"{where}: {error}") from None
        yield calls, where
