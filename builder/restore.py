"""The functions that a captured spec calls to make the application's objects again."""

import collections
import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from runtime._jit import dsl
from runtime._jit.references import codes_in, file_of, position_of, source_of

from ._errors import VariantError

Code = tuple[types.CodeType, dict[str, Any]]  # with its globals
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})
_classes: dict[str, type] = {}


def entry(function: Any, owner: Any = None, after: Sequence[str] = ()) -> Any:
    """`after` has modules whose import changes the DSL. Naming them has imported them."""
    return function if owner is None else types.MethodType(function, owner)


def instance(cls: type, attributes: Mapping[str, Any]) -> Any:
    """No constructor runs, since its arguments are gone by the time of a compile."""
    value: Any = object.__new__(cls)
    for name, item in attributes.items():
        if isinstance(getattr(cls, name, None), types.MemberDescriptorType):
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item
    return value


def record(kind: Any, items: Sequence[Any]) -> Any:
    """A named tuple or a dataclass, from its fields in order."""
    return tuple.__new__(kind, items) if issubclass(kind, tuple) else kind(*items)


def union(*members: Any) -> Any:
    return typing.Union[members]  # noqa: UP007


def written_code(module: str, name: str, line: str) -> Code:
    whole = compile(source_of(module), file_of(module), "exec", dont_inherit=True)
    found = [c for c in codes_in(whole) if (c.co_qualname, position_of(c)) == (name, line)]
    if len(found) != 1:
        raise VariantError(
            f"expected one {name} on line {line} of {file_of(module)}, found {len(found)}. "
            "Capture the program again."
        )
    return found[0], vars(sys.modules[module])


def generated_code(source: str, name: str, names: Mapping[str, Any]) -> Code:
    whole = compile(source, "<captured>", "exec", dont_inherit=True)
    return next(code for code in codes_in(whole) if code.co_qualname == name), dict(names)


def function(
    code: Code,
    closure: Mapping[str, Any] = _NOTHING,
    defaults: Sequence[Any] = (),
    keywords: Mapping[str, Any] = _NOTHING,
    annotations: Mapping[str, Any] = _NOTHING,
    attributes: Mapping[str, Any] = _NOTHING,
    decorator: tuple[str, bool] | None = None,
) -> Any:
    cells = (types.CellType(*[closure[n]] if n in closure else []) for n in code[0].co_freevars)
    made = types.FunctionType(*code, None, tuple(defaults) or None, tuple(cells))
    made.__kwdefaults__, made.__annotations__ = dict(keywords) or None, dict(annotations)
    for name, value in attributes.items():
        setattr(made, name, value)
    return dsl.decorate(made, *decorator) if decorator else made


def _fill_class_cell(member: Any, cls: type) -> None:
    """So that `super()` works in it."""
    inner = getattr(member, "__wrapped__", None) or getattr(member, "fget", None)
    if inner:
        _fill_class_cell(inner, cls)
    elif isinstance(member, types.FunctionType) and "__class__" in member.__code__.co_freevars:
        cell = (member.__closure__ or ())[member.__code__.co_freevars.index("__class__")]
        if cell == types.CellType():
            cell.cell_contents = cls


def local_class(
    name: str,
    identity: str,
    members: Mapping[str, Any] = _NOTHING,
    annotations: Mapping[str, Any] = _NOTHING,
    bases: Sequence[type] = (),
    metaclass: Any = type,
    fields: Sequence[str] = (),
    defaults: Sequence[Any] = (),
    dataclass: Mapping[str, bool] | None = None,
) -> type:
    """With no `bases` it is a named tuple. One `identity` always gives the same class."""
    if identity not in _classes:
        if bases:
            cls = metaclass(name, tuple(bases), {**members, "__annotations__": dict(annotations)})
        else:
            cls = functools.partial(collections.namedtuple, defaults=defaults)(name, fields)
            cls.__annotations__ = dict(annotations)
        if dataclass:
            cls = dataclasses.dataclass(**dataclass)(cls)
        for key, member in members.items():  # A base's `__init_subclass__` may have changed it.
            setattr(cls, key, member)
            _fill_class_cell(member, cls)
        _classes[identity] = cls
    return _classes[identity]
