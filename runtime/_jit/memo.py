"""Remembers an answer for as long as all that it was read from is the very same object."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any


class Memo:
    __slots__ = ("_readers", "_seen", "answer", "is_volatile")

    def __init__(self) -> None:
        self._readers: list[Callable[[], object]] = []
        self._seen: list[object] = []
        self.answer = ""
        self.is_volatile = False  # It read something whose changes these readers would not see.

    def read(self, function: Callable[..., Any], *args: object) -> Any:
        self._readers.append(reader := functools.partial(function, *args))
        self._seen.append(value := reader())
        return value

    def read_items(self, items: Mapping[str, Any]) -> None:
        self.read(len, items)
        for name in items:
            self.read(items.get, name)

    def holds(self) -> bool:
        return all(map(operator.is_, map(operator.call, self._readers), self._seen))
