"""The values that spec expressions yield, beyond Python's own numbers, text and tuples."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from runtime._formats.dtypes import DType


@dataclass(frozen=True)
class Late:
    """A value known only at run time: an operation on other values, or a variable."""

    operation: str  # "variable" has one operand, its name in the signature
    kind: type  # int, float or bool
    operands: tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """A Python object by name. Only a worker imports it."""

    module: str  # a dotted name, or a path to a file relative to the spec
    name: str

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


@dataclass(frozen=True)
class Invocation:
    function: Reference
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Free:
    def __repr__(self) -> str:
        return "_"


FREE = _Free()  # a stride that the caller chooses
ACTIVE_CLUSTERS = "active_clusters()"  # a scope's name for the counts that a spec assumes, by size


def variable(name: str, kind: type = int) -> Late:
    return Late("variable", kind, (name,))


def is_dim(value: Any) -> bool:
    """The names of scalars and of device facts have a dot."""
    is_variable = isinstance(value, Late) and value.operation == "variable"
    return is_variable and "." not in value.operands[0]


def variables_in(value: Any) -> list[str]:
    """The run-time variables that a value depends on, in order of first use."""
    names: dict[str, None] = {}
    pending = [value]
    while pending:
        kind = type(item := pending.pop())
        if kind is Late and item.operation == "variable":
            names[item.operands[0]] = None
        elif kind is Late:
            pending += item.operands[::-1]
        elif kind is Invocation:
            pending += (item.kwargs, item.args)
        elif kind in (tuple, list, dict):
            pending += reversed(item.values() if kind is dict else item)
    return list(names)


def whole(value: Any) -> Any:
    """A float such as 1e5 as an integer, unless typing it as a float may have rounded it."""
    if type(value) is float and value.is_integer() and Decimal(repr(value)) == int(value):
        return int(value)
    return value


def as_stored(value: Any) -> Any:
    """An axis value as a bundle holds it."""
    if isinstance(value, DType):
        return value.name
    return [as_stored(item) for item in value] if isinstance(value, tuple) else value


def shown(value: Any) -> str:
    if isinstance(value, DType):
        return f"the dtype {value.name}"
    if isinstance(value, Late):
        return "a value known only at run time"
    if isinstance(value, (Reference, Invocation)):
        return "an imported object"
    if isinstance(value, bool):
        return f"the boolean {str(value).lower()}"
    if isinstance(value, str):
        return f"the text '{value}'"
    return f"{as_stored(value)!r:.80}"
