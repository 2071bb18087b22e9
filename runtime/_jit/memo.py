"""Remembers an answer for as long as all that it was read from is the very same object."""

import operator
from collections.abc import Callable, Mapping
from typing import Any


class Memo:
    """Flat lists, since an object for each read would bring on a full garbage collection."""

    __slots__ = ("_arguments", "_readers", "_seen", "answer", "is_volatile")

    def __init__(self) -> None:
        self._readers: list[Callable[[Any], object]] = []
        self._arguments: list[object] = []
        self._seen: list[object] = []
        self.answer = ""
        self.is_volatile = False  # It read something whose changes these readers would not see.

    def read(self, reader: Callable[[Any], Any], argument: object) -> Any:
        self._readers.append(reader)
        self._arguments.append(argument)
        self._seen.append(value := reader(argument))
        return value

    def read_each(self, reader: Callable[[Any], Any], arguments: list[str]) -> list[Any]:
        self._readers += [reader] * len(arguments)
        self._arguments += arguments
        self._seen += (values := list(map(reader, arguments)))
        return values

    def read_items(self, items: Mapping[str, Any]) -> None:
        self.read(len, items)
        self.read_each(items.get, list(items))

    def holds(self) -> bool:
        now = map(operator.call, self._readers, self._arguments)
        return all(map(operator.is_, now, self._seen))
