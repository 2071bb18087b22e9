"""Describes a Python value in the spec's own forms, so that a builder can make it again."""

import collections
import dataclasses
import enum
import functools
import hashlib
import json
import logging
import math
import operator
import re
import sys
import types
import typing
from typing import Any

from . import dsl
from .references import (
    attributes_of,
    closure_of,
    code_text,
    globals_named_by,
    is_classmethod,
    is_generated,
    look_up,
    module_label,
    position_of,
    reference_to,
    state_of,
)

RESTORE = "builder.restore"
# What Python itself puts in a class.
AUTOMATIC = frozenset(
    "__dict__ __weakref__ __doc__ __module__ __slotnames__ __firstlineno__ __static_attributes__ "
    "__abstractmethods__ _abc_impl __parameters__ __orig_bases__ __annotations__ __annotate__ "
    "__annotate_func__ __annotations_cache__".split()
)
_OF_A_NAMED_TUPLE = frozenset(
    "__slots__ __new__ __repr__ __getnewargs__ __match_args__ __replace__ _fields _field_defaults "
    "_make _replace _asdict".split()
)
_OF_A_DATACLASS = frozenset(
    "__dataclass_fields__ __dataclass_params__ __match_args__ __replace__ __hash__".split()
)
# A library may put a hash of its own in a class that it makes, which varies with what the process
# has traced. The builder gets the class without it, and has to arrive at the same trace.
_LIBRARYS_HASH = re.compile(r"(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{16,}(?![0-9a-z])")


def without_hashes(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(without_hashes, value))
    return _LIBRARYS_HASH.sub("hash", value) if type(value) is str else value


class Undescribable(Exception):
    """Why a compile cannot be captured or replayed."""


def digest_of(description: object) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def text(value: str) -> dict[str, str]:
    return {"text": value}


def _call(function: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Keywords that are empty are left out."""
    kwargs = {name: value for name, value in kwargs.items() if value not in ([], {"dict": {}})}
    parts = {"call": function, "args": list(args), "kwargs": kwargs}
    return {name: part for name, part in parts.items() if part}


def _is_made_by_dataclass(member: Any) -> bool:
    function = getattr(member, "__wrapped__", member)
    return type(function) is types.FunctionType and is_generated(function)


class Values:
    """One object describes all the values of one compile."""

    def __init__(self) -> None:
        self.mutable: list[Any] = []
        self.repeats: list[tuple[int, int]] = []  # A copy would hide that two places share one.
        self.generated: dict[str, types.CodeType] = {}  # by the text that stands for its source
        self.masked: set[str] = set()  # the members of classes that lost a hash
        self._positions: dict[int, int] = {}
        self._open: set[int] = set()
        self._classes: dict[type, Any] = {}

    def describe(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind is bool or (kind is int and abs(value) < 1 << 63):
            return value
        if kind is str and value.isprintable():
            return text(value)
        if kind is float and math.isfinite(value):
            return value
        if kind in (int, float, complex, str, bytes):
            if kind is float:
                return _call("builtins:float", text(repr(value)))
            return _call("ast:literal_eval", text(ascii(value)))
        if id(value) in self._open:
            raise Undescribable(f"{where} contains itself")
        self._open.add(id(value))
        try:
            return self._compound(value, where)
        finally:
            self._open.remove(id(value))

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self.describe(item, f"{where}[{n}]") for n, item in enumerate(values)]

    def _named(self, values: Any, where: str) -> dict[str, Any]:
        return {"dict": {k: self.describe(v, f"{where}.{k}") for k, v in values.items()}}

    def _note_mutable(self, value: Any) -> None:
        if (first := self._positions.get(id(value))) is not None:
            self.repeats.append((len(self.mutable), first))
        self._positions.setdefault(id(value), len(self.mutable))
        self.mutable.append(value)

    def _compound(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind is tuple:
            return self._items(value, where)
        if kind in (list, dict, set, collections.OrderedDict, types.SimpleNamespace):
            self._note_mutable(value)
        if kind is collections.OrderedDict:
            return _call("collections:OrderedDict", self._items(value.items(), where))
        if kind is types.SimpleNamespace:
            return {
                "call": "types:SimpleNamespace",
                "kwargs": self._named(vars(value), where)["dict"],
            }
        if isinstance(value, logging.Logger):
            return _call("logging:getLogger", text(value.name))
        if kind.__module__ == "numpy" and isinstance(value, sys.modules["numpy"].generic):
            return _call(f"numpy:{kind.__name__}", self.describe(value.item(), where))
        if kind is list:
            return {"list": self._items(value, where)}
        if kind is dict:
            if all(type(key) is str and key.isidentifier() for key in value):
                return self._named(value, where)
            return _call("builtins:dict", self._items(value.items(), where))
        if kind in (set, frozenset):
            items = sorted(self._items(value, where), key=json.dumps)
            return _call(f"builtins:{kind.__name__}", items)
        if kind in (range, slice):
            bounds = self._items((value.start, value.stop, value.step), where)
            return _call(f"builtins:{kind.__name__}", *bounds)
        if value is type(None) or value is ...:
            return {"import": "builtins:Ellipsis" if value is ... else "types:NoneType"}
        if kind is types.ModuleType and id(sys.modules.get(value.__name__)) == id(value):
            return _call("importlib:import_module", text(value.__name__))
        if origin := typing.get_origin(value):
            members = self._items(typing.get_args(value), where)
            if origin in (typing.Union, types.UnionType):
                return _call(f"{RESTORE}:union", *members)
            return _call("operator:getitem", self.describe(origin, where), members)
        if reference := reference_to(value):
            unbound = ".__func__" if is_classmethod(reference) else ""
            return {"import": reference.replace("_operator:", f"{operator.__name__}:") + unbound}
        if isinstance(value, type):
            if value not in self._classes:
                self._classes[value] = self._class(value, where)
            return self._classes[value]
        return self._callable(value, where) or self._instance(value, where)

    def _callable(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value, where)
        if kind is types.MethodType:
            parts = self._items((value.__func__, value.__self__), where)
            return _call("types:MethodType", *parts)
        if kind is functools.partial:
            keywords = self._named(value.keywords, where)["dict"]
            parts = self._items((value.func, *value.args), where)
            return {"call": "functools:partial", "args": parts, "kwargs": {**keywords}}
        if kind in (staticmethod, classmethod):
            return _call(f"builtins:{kind.__name__}", self.describe(value.__func__, where))
        if kind is property:
            return _call("builtins:property", *self._items((value.fget, value.fset), where))
        return None

    def _instance(self, value: Any, where: str) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum):
            if (owner := reference_to(kind)) and vars(kind)["_member_map_"].get(
                value.name
            ) is value:
                return {"import": f"{owner}.{value.name}"}
        elif isinstance(value, dsl.Numeric):
            if type(value.value) in (bool, int, float) and (owner := reference_to(kind)):
                return _call(owner, self.describe(value.value, where))
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            if not getattr(value, "__dict__", None):
                items = self._items(value, where)
                return _call(f"{RESTORE}:record", self.describe(kind, where), items)
        elif kind not in (dsl.FakeTensor, dsl.Tensor, dsl.Pointer, dsl.SymInt, dsl.FakeStream):
            state = state_of(value)
            if not state and (constant := _constant_of_a_module(value)):
                return {"import": constant}
            if state is not None and kind is not object:
                self._note_mutable(value)
                attributes = self._named(state, where)
                return _call(f"{RESTORE}:instance", self.describe(kind, where), attributes)
        raise Undescribable(f"{where} is a {kind.__qualname__}, which a spec cannot describe")

    def _function(self, function: Any, where: str) -> Any:
        if dsl.is_decorator_wrapper(function):
            function = function.__wrapped__
        code, module = dsl.written_code(function), function.__globals__.get("__name__")
        if is_generated(function):
            source = "sha256:" + digest_of(code_text(code))
            self.generated[source] = code
            names = self._named(globals_named_by(function), where)
            found = _call(f"{RESTORE}:generated_code", text(source), text(code.co_qualname), names)
        elif getattr(sys.modules.get(module), "__dict__", None) is function.__globals__:
            home = {"import": f"{module_label(module)}:__name__"}
            place = text(code.co_qualname), text(position_of(code))
            found = _call(f"{RESTORE}:written_code", home, *place)
        else:
            raise Undescribable(f"{where} is a function of no imported module")
        named = {"__name__": function.__name__, "__qualname__": function.__qualname__}
        decorator = dsl.decorator_of(function) if "__wrapped__" not in vars(function) else None
        return _call(
            f"{RESTORE}:function",
            found,
            closure=self._named(closure_of(function), where),
            defaults=self._items(function.__defaults__ or (), where),
            keywords=self._named(function.__kwdefaults__ or {}, where),
            annotations=self._named(function.__annotations__, where),
            attributes=self._named(named | attributes_of(function), where),
            decorator=[text(decorator), dsl.is_preprocessed(function)] if decorator else [],
        )

    def _class(self, cls: Any, where: str) -> Any:
        members = {k: v for k, v in vars(cls).items() if k not in AUTOMATIC}
        annotations = self._named(vars(cls).get("__annotations__", {}), where)
        extras: dict[str, Any] = {}
        if cls.__bases__ == (tuple,) and "_fields" in members:
            skipped = {*_OF_A_NAMED_TUPLE, *cls._fields}
            members = {k: v for k, v in members.items() if k not in skipped}
            extras["fields"] = self._items(cls._fields, where)
            extras["defaults"] = self._items(cls.__new__.__defaults__ or (), where)
        else:
            extras["bases"] = self._items(cls.__bases__, where)
            if type(cls) is not type:
                extras["metaclass"] = self.describe(type(cls), where)
        if "__dataclass_fields__" in members:
            members = {
                name: member
                for name, member in members.items()
                if name not in _OF_A_DATACLASS and not _is_made_by_dataclass(member)
            }
            fields = dataclasses.fields(cls)
            if any(f.default_factory is not dataclasses.MISSING or not f.init for f in fields):
                raise Undescribable(f"{where} is a local dataclass with computed fields")
            settings = {k: getattr(cls.__dataclass_params__, k) for k in ("init", "eq", "frozen")}
            extras["dataclass"] = self._named(settings, where)
        for key, member in members.items():
            if type(member) in (str, tuple) and repr(masked := without_hashes(member)) != repr(
                member
            ):
                members[key] = masked
                self.masked.add(key)
        name, described = text(without_hashes(cls.__name__)), self._named(members, where)
        identity = text(digest_of([name, described, annotations, extras])[:16])
        return _call(
            f"{RESTORE}:local_class",
            name,
            identity,
            members=described,
            annotations=annotations,
            **extras,
        )


def _constant_of_a_module(value: Any) -> str | None:
    """Such as `torch.bfloat16` and `dataclasses.MISSING`, which are told apart by identity."""
    module = type(value).__module__
    name = repr(value).rpartition(".")[2] if module == "torch" else ""
    if look_up(module, name) is not value:
        names = list(getattr(sys.modules.get(module), "__dict__", {}).items())
        name = next((name for name, other in names if other is value), "")
    return f"{module_label(module)}:{name}" if name else None
