"""Spells out a value that a trace may have read: data by value, code by where it is defined."""

import collections
import contextlib
import contextvars
import enum
import functools
import hashlib
import inspect
import logging
import marshal
import os
import pathlib
import re
import sys
import threading
import types
import typing
from collections.abc import Collection
from typing import Any

from . import dsl
from .memo import Memo
from .references import (
    MAIN,
    MISSING,
    OWN_FOLDERS,
    attributes_of,
    closure_of,
    code_text,
    globals_named_by,
    home_of,
    is_dsl,
    is_generated,
    is_standard,
    module_label,
    position_of,
    reference_to,
    state_of,
)
from .values import AUTOMATIC, Undescribable

ABSENT = "nothing"
OURS = "Cubinet's own"
_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range, type(...)))
# No kernel depends on the state of a lock, and each read of the environment is noted by itself.
_INERT = (type(os.environ), type(threading.Lock()), type(threading.RLock()))
_BY_REPR = (re.Pattern, pathlib.PurePath, slice, typing.TypeVar, typing.ForwardRef)
_UNCHANGING = (
    *(tuple, frozenset, property, functools.cached_property, types.MethodType, *_INERT, *_BY_REPR),
    *(types.BuiltinFunctionType, types.MemberDescriptorType, types.GetSetDescriptorType),
)
_EMPTY_CELL = types.CellType()
_CACHED = type(functools.cache(len))
_FRAMEWORKS = ("cuda", "numpy", "packaging", "torch", "triton", "tvm_ffi", "typing_extensions")
# The methods that Python generates for a dataclass or a named tuple.
_OF_RECORDS = frozenset(
    f"__{name}__" for name in "init new repr eq lt le gt ge hash setattr delattr".split()
)
_FUNCTION_PARTS = ["__code__", "__defaults__", "__kwdefaults__", "__annotations__"]
# Other members of a dataclass or a named tuple say the same.
_REDUNDANT = AUTOMATIC | {"__dataclass_fields__", "__dataclass_params__", "__match_args__"}
_OF_MODULES = frozenset(
    f"__{name}__" for name in "name file path doc spec loader package cached builtins all".split()
)
_ABOUT_LEVELS = ("isEnabledFor", "getEffectiveLevel", "level")
_MAX_TEXT = 100
_MAX_ITEMS_TO_SPELL = 4


@functools.cache
def is_foundation(module: str) -> bool:
    """Python's modules and the frameworks', whose insides are not followed."""
    return module.partition(".")[0] in _FRAMEWORKS or is_standard(module)


def is_followed(module: str) -> bool:
    """The application's and its libraries' modules, whose insides are compared."""
    return not is_dsl(module) and not is_foundation(module)


def shortened(text: str) -> str:
    if len(text) <= _MAX_TEXT and text.isascii() and text.isprintable():
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{ascii(text[:40])[1:-1]}... ({digest[:32]})"


def _contents(cell: types.CellType) -> object:
    return MISSING if cell == _EMPTY_CELL else cell.cell_contents


def label_of(module: object, main: str) -> str:
    """`main` is the name that the application's script has in this process."""
    return MAIN if module == main else module_label(str(module))


def origin_of(function: Any, main: str = MAIN) -> str:
    code = dsl.written_code(function)
    if code.co_filename.startswith(OWN_FOLDERS):
        return OURS
    module = label_of(home_of(function), main)
    line = "" if is_foundation(module) else f":{position_of(code)}"
    return f"{module}.{code.co_qualname}{line}"


class Fingerprints:
    def __init__(self, names: Collection[str], main: str) -> None:
        """`names` are those that the traced code uses."""
        self._names = names
        self._main = main
        self._open: list[int] = []
        self.met: list[Any] = []  # the modules and importable classes that were named
        self.caches: list[Any] = []  # the functions under `functools.cache` that were named
        self.memo = Memo()  # of the question that is being answered

    def label(self, module: object) -> str:
        return label_of(module, self._main)

    def members(self, owner: Any) -> dict[str, Any]:
        """Those of a module or a class that the traced code can have reached."""
        members, names = vars(owner), self._names
        if not isinstance(owner, type):
            return {k: members[k] for k in sorted(members.keys() & names) if k not in _OF_MODULES}
        return {
            name: member
            for name, member in members.items()
            if (name in names or name[:2] == "__") and name not in _REDUNDANT
        }

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if value is MISSING:
            return ABSENT
        if id(value) in self._open:
            return f"itself {self._open.index(id(value))}"
        self._open.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._open.pop()

    def _all(self, values: Any) -> str:
        return ", ".join(map(self.of, values))

    def _named(self, values: Any) -> str:
        return ", ".join(f"{self.of(key)}: {self.of(item)}" for key, item in list(values.items()))

    def _function(self, function: Any) -> str:
        if dsl.is_decorator_wrapper(function):
            return f"@{dsl.decorator_of(function)} {self.of(function.__wrapped__)}"
        origin = origin_of(function, self._main)
        if is_generated(function):
            if function.__name__ in _OF_RECORDS:
                return f"{function.__name__}({self._all(function.__defaults__ or ())})"
            self.memo.is_volatile = True
            origin = f"{code_text(function.__code__)} {self._named(globals_named_by(function))}"
        elif origin == OURS or not is_followed(home_of(function)):
            if registry := vars(function).get("registry"):  # of `functools.singledispatch`
                return self.of(registry)
            inner = vars(function).get("__wrapped__")
            return f"{origin} of {self.of(inner)}" if inner and origin != OURS else origin
        self._watch(function)
        parts = [origin]
        if function.__defaults__:
            parts.append(self._all(function.__defaults__))
        if function.__kwdefaults__:
            parts.append(self._named(function.__kwdefaults__))
        if function.__closure__:
            parts.append(self._named(closure_of(function)))
        if attributes := attributes_of(function):
            self.memo.is_volatile = True  # Which of them count depends on the trace.
            named = {k: v for k, v in attributes.items() if k in self._names}
            parts += [self._named(named)] if named else []
        if dsl.decorator_of(function):  # Its annotations decide how it is traced.
            parts.append(self._named(function.__annotations__))
        return " ".join(parts)

    def _watch(self, function: Any) -> None:
        memo = self.memo
        for part in memo.read_each(function.__getattribute__, _FUNCTION_PARTS):
            if type(part) is dict and part:
                memo.read_items(part)
        for cell in function.__closure__ or ():
            memo.read(_contents, cell)
        memo.read(len, vars(function))

    def _class(self, cls: type) -> str:
        module = self.label(cls.__module__)
        if not is_followed(module) or reference_to(cls):
            self.met.append(cls)
            return f"{module}.{cls.__qualname__}"
        self.memo.is_volatile = True
        annotations = self._named(vars(cls).get("__annotations__", {}))
        inside = f"{self._all(cls.__bases__)}; {self._named(self.members(cls))}; {annotations}"
        return f"class {cls.__name__}({inside})"

    def _compound(self, value: Any) -> str:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, types.ModuleType):
            self.met.append(value)
            return f"module {self.label(value.__name__)}"
        if kind is not type and (origin := typing.get_origin(value)):
            name = "Union" if origin in (typing.Union, types.UnionType) else self.of(origin)
            # typing's cache may give either order of a union's members.
            members = list(map(self.of, typing.get_args(value)))
            return f"{name}{sorted(members) if name == 'Union' else members}"
        if isinstance(value, type):
            return self._class(value)
        cached = inspect.unwrap(value) if kind is _CACHED else None
        if type(cached) is types.FunctionType and is_followed(home_of(cached)):
            self.memo.is_volatile = True
            self.caches.append(value)
        if kind in (staticmethod, classmethod, _CACHED):
            return f"{kind.__name__} {self.of(value.__wrapped__)}"
        if isinstance(value, enum.Enum):
            self.memo.read_items(vars(value))
            own = {name: item for name, item in vars(value).items() if name[0] != "_"}
            return f"{self.of(kind)}.{value.name}={self.of(value.value)}{self._named(own)}"
        if not isinstance(value, _UNCHANGING):
            self.memo.is_volatile = True
        if kind in (list, dict) and len(value) > _MAX_ITEMS_TO_SPELL:
            # For tables of plain data. Version 2 does not depend on which items are one object.
            with contextlib.suppress(ValueError):
                return f"{kind.__name__} {hashlib.sha256(marshal.dumps(value, 2)).hexdigest()}"
        if isinstance(value, tuple | list | collections.deque):
            return f"{self.of(kind)}({self._all(value)}){self._attributes(value)}"
        if isinstance(value, dict | types.MappingProxyType):
            return f"{self.of(kind)}({self._named(value)}){self._attributes(value)}"
        if isinstance(value, set | frozenset):
            return f"set{sorted(map(self.of, value))}"
        return self._object(value)

    def _attributes(self, container: Any) -> str:
        """What a subclass of a container holds besides its items."""
        own = dict(getattr(container, "__dict__", {}))
        if isinstance(container, collections.defaultdict):
            own["default_factory"] = container.default_factory
        self.memo.is_volatile |= hasattr(container, "__dict__")
        return self._named(own)

    def _object(self, value: Any) -> str:
        kind = type(value)
        if kind is property:
            return f"property({self._all((value.fget, value.fset))})"
        if kind is functools.cached_property:
            return f"property({self.of(value.func)})"
        if kind is types.MethodType:
            return f"method({self._all((value.__func__, value.__self__))})"
        if kind is functools.partial:
            return f"partial({self._all((value.func, value.args, value.keywords))})"
        if kind is contextvars.ContextVar:
            with contextlib.suppress(LookupError):
                return f"{value.name}={self.of(value.get())}"
            return str(value.name)
        if isinstance(value, logging.Logger):
            is_asked = any(name in self._names for name in _ABOUT_LEVELS)
            return f"Logger at level {value.getEffectiveLevel()}" if is_asked else "Logger"
        if isinstance(value, threading.local):
            return f"local({self._named(vars(value))})"
        if isinstance(value, _INERT) or kind is object or kind.__name__ == "_tuplegetter":
            return kind.__name__
        if isinstance(value, _BY_REPR) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
            return repr((value.pattern, value.flags) if kind is re.Pattern else value)
        if kind.__module__ in ("typing", "__future__"):
            return repr(value)
        if kind.__module__ == "dataclasses":
            return self._all(getattr(value, k, None) for k in ("name", "default", "frozen", "init"))
        if (state := state_of(value)) is not None:
            return f"{self.of(kind)}({self._named(state)})"
        if inspect.isroutine(value) or inspect.isdatadescriptor(value):
            owner = getattr(value, "__self__", None)
            bound = "" if isinstance(owner, types.ModuleType | None) else self.of(owner)
            name = getattr(value, "__qualname__", getattr(value, "__name__", ""))
            return f"native {getattr(value, '__module__', '')}.{name}{bound}"
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        raise Undescribable(f"a {kind.__qualname__}, whose value cannot be compared")
