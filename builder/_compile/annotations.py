"""Reads what an entry or a struct declares about its parameters."""

import inspect
import sys
import types
import typing
from collections import ChainMap, defaultdict
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import cute


def classes(annotation: Any) -> list[Any]:
    """The classes that an annotation allows."""
    return [typing.get_origin(choice) or choice for choice in _choices(annotation)]


def _choices(annotation: Any) -> list[Any]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [choice for member in members for choice in _choices(member)]
    return _choices(members[0]) if origin is typing.Annotated else [annotation]


def item_annotation(annotation: Any, index: int) -> Any:
    """What a list's or a tuple's annotation says of one item."""
    for choice in _choices(annotation):
        if items := [item for item in typing.get_args(choice) if item is not ...]:
            return items[min(index, len(items) - 1)]
    return None


def wants_array(annotation: Any) -> bool:
    allowed = classes(annotation)
    return cutlass.Array in allowed and cute.Tensor not in allowed


def _evaluated(annotation: Any, module_names: dict[str, Any]) -> Any:
    """A name that only a type checker imports is taken as the DSL's own, or else as unknown."""
    usual = defaultdict[str, Any](lambda: Any, cutlass=cutlass, cute=cute, Array=cutlass.Array)
    names = ChainMap(module_names, module_names.get("__builtins__", {}), usual)
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, {}, names, include_extras=True)["value"]
    except (AttributeError, SyntaxError, TypeError):
        return annotation


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """With its annotations as objects, even where they are written as strings."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # A struct may name types that only a type checker imports.
        signature = inspect.signature(function)
    if not inspect.isclass(function) or function.__module__ not in sys.modules:
        return signature
    names = vars(sys.modules[function.__module__])
    return signature.replace(
        parameters=[
            parameter.replace(annotation=_evaluated(parameter.annotation, names))
            for parameter in signature.parameters.values()
        ]
    )
