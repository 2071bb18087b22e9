"""A NamedTuple that is cheap to define. typing's would take a third of the runtime's start-up."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class _RecordType(type):
        def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
            made = super().__new__(cls, name, bases, {**body, "__slots__": ()})
            made._fields = made.__match_args__ = tuple(made.__annotations__)
            made._field_defaults = {field: body[field] for field in made._fields if field in body}
            for index, field in enumerate(made._fields):
                setattr(made, field, property(operator.itemgetter(index)))
            return made

    class Record(tuple, metaclass=_RecordType):
        def __new__(cls, /, *values: Any, **named: Any) -> Any:
            if named or len(values) != len(cls._fields):
                rest, given = cls._fields[len(values) :], cls._field_defaults | named
                if not given.keys() >= set(rest) >= named.keys() or not rest:
                    raise TypeError(f"{cls.__name__} takes {', '.join(cls._fields)}")
                values += tuple(map(given.__getitem__, rest))
            return tuple.__new__(cls, values)

        def _asdict(self) -> dict[str, Any]:
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, /, **changes: Any) -> Any:
            return type(self)(**self._asdict() | changes)

        def __getnewargs__(self) -> tuple[Any, ...]:
            return tuple(self)

        def __repr__(self) -> str:
            fields = ", ".join(f"{field}={value!r}" for field, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"


__all__ = ["Record"]
