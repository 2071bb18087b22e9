"""Reads what an entry or a struct declares about its parameters."""

import ast
import inspect
import linecache
import sys
import traceback
import types
import typing
from collections import ChainMap, defaultdict
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import cute

from .._errors import VariantError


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


def _import_for_checkers(name: str, module_names: dict[str, Any]) -> Any:
    """Runs the import of this one name that the module keeps under `if TYPE_CHECKING`."""
    tree = ast.parse("".join(linecache.getlines(module_names.get("__file__", ""), module_names)))
    blocks = [
        n
        for n in ast.walk(tree)
        if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.unparse(n.test)
    ]
    found: dict[str, Any] = {}
    for node in (node for block in blocks for line in block.body for node in ast.walk(line)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            node.names = [a for a in node.names if (a.asname or a.name.partition(".")[0]) == name]
            if node.names:
                exec(ast.unparse(node), module_names, found)
    if name not in found:
        raise ImportError("its module neither defines nor imports it at the top level")
    return found[name]


def evaluated_signature(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation decides how an argument is traced, so an unknown name is never guessed."""
    names: dict[str, Any] = {}
    while True:
        try:
            return inspect.signature(function, eval_str=True, locals=names or None)
        except NameError as error:
            # The innermost frame is the annotation's, whose globals are its module's.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            try:
                if not error.name or error.name in names:
                    raise ImportError(error)
                names[error.name] = _import_for_checkers(error.name, frame.f_globals)
            except ImportError as cause:
                label = getattr(function, "__qualname__", type(function).__qualname__)
                raise VariantError(
                    f"an annotation of {label} names '{error.name}', which cannot be evaluated: "
                    f"{cause}. The DSL needs each annotation's value. Define the name in the "
                    "module, or remove `from __future__ import annotations`."
                ) from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """With its annotations as objects, even where they are written as strings."""
    try:
        signature = evaluated_signature(function)
    except VariantError:
        if not inspect.isclass(function):  # The DSL needs none of a struct's annotations.
            raise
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
