"""Names classes and functions as another process would find them."""

import functools
import gc
import inspect
import sys
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from . import dsl
from .memo import Memo
from .places import is_python

MAIN = "__main__"
MISSING = object()
_OWN_ROOT = __file__.rsplit("/", 3)[0]
OWN_FOLDERS = tuple(f"{_OWN_ROOT}/{name}/" for name in ("builder", "cubinet", "runtime"))


def module_label(name: str) -> str:
    """A spawned child runs the script under another name."""
    return MAIN if name == "__mp_main__" else name


def file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


@functools.cache
def is_standard(module: str) -> bool:
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names and (not file_of(top) or is_python(file_of(top)))


@functools.cache
def is_dsl(module: str) -> bool:
    return module.partition(".")[0] == "cutlass"


def home_of(function: Any) -> str:
    return str(function.__globals__.get("__name__"))


def look_up(module: str, qualified: str) -> Any:
    """With no `__getattr__` run, since a module's may import or warn."""
    found: Any = sys.modules.get(module, MISSING)
    for name in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(name, MISSING)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def members_at(place: str, memo: Memo) -> Any:
    """The namespace of `module:Class`, or of `module:`. It is empty if there is none."""
    module, _, path = place.partition(":")
    members = getattr(memo.read(sys.modules.get, module), "__dict__", {})
    for name in path.split(".") if path else ():
        members = getattr(memo.read(members.get, name), "__dict__", {})
    return members


@functools.cache
def source_of(module: str) -> str:
    try:
        with open(file_of(module), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


@functools.cache
def _is_written_in(module: str, name: str) -> bool:
    """A library may add a class to its module at run time, which then only looks importable."""
    if is_dsl(module) or is_standard(module) or not file_of(module).endswith(".py"):
        return True
    return name in source_of(module)


def reference_to(value: Any) -> str | None:
    """`module:Name`, if importing the module gives this class or function, perhaps decorated."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    found = look_up(module, name)
    if found is not value and not (
        type(found) is FunctionType and dsl.decorator_of(value) and inspect.unwrap(found) is value
    ):
        return None
    if isinstance(value, type) and not _is_written_in(module, name.partition(".")[0]):
        return None
    return f"{module_label(module)}:{name}"


def is_classmethod(reference: str) -> bool:
    """Importing one gives a method that is already bound, and to the class that defines it."""
    module, _, path = reference.partition(":")
    owner, _, name = path.rpartition(".")
    return type(getattr(look_up(module, owner), "__dict__", {}).get(name)) is classmethod


def codes_in(code: CodeType) -> list[CodeType]:
    """It, and all that is nested in it."""
    inner = (codes_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(each for codes in inner for each in codes)]


def position_of(code: CodeType) -> str:
    """Its line. A lambda also has a column, since a line may hold several."""
    if code.co_name != "<lambda>":
        return str(code.co_firstlineno)
    return f"{code.co_firstlineno}:{max(column or 0 for _, _, column, _ in code.co_positions())}"


def cache_entries(cache: Any) -> list[tuple[Any, Any]]:
    """The keys and results in a `functools.lru_cache`, which only the collector is shown."""
    parts = gc.get_referents(cache)
    if cache.cache_parameters()["maxsize"] is None:
        return next(list(x.items()) for x in parts if type(x) is dict and x is not vars(cache))
    links = (n for n, x in enumerate(parts) if type(x) is type and x.__name__ == "_lru_list_elem")
    return [(parts[n - 2], parts[n - 1]) for n in links]


def code_text(code: CodeType) -> str:
    """Equal for code that does the same, under one version of Python."""

    def constant(value: Any) -> object:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return code_text(value) if isinstance(value, CodeType) else value

    names = (code.co_qualname, code.co_names, code.co_varnames, code.co_freevars)
    counts = (code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0xFF)
    constants = list(map(constant, code.co_consts))
    return repr((code.co_code, code.co_exceptiontable, constants, names, counts))


def closure_of(function: Any) -> dict[str, Any]:
    """Without the cell that `super()` uses, or any that is still empty."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    values.pop("__class__", None)
    return dict(sorted(values.items()))


def is_generated(function: Any) -> bool:
    """Whether `exec` made it, so that no module's file has its source."""
    return bool(function.__code__.co_filename.startswith("<"))


def globals_named_by(function: Any) -> dict[str, Any]:
    names = (name for code in codes_in(function.__code__) for name in code.co_names)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attributes_of(function: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(function).items() if not k.startswith(dsl.FUNCTION_NOTES)}


def state_of(value: Any) -> dict[str, Any] | None:
    """An object's attributes, or None if native code may hold more of it."""
    if type(value) is SimpleNamespace:
        return dict(vars(value))
    for base in type(value).__mro__[:-1]:
        is_python_class = base.__flags__ & (1 << 9) and not base.__flags__ & (1 << 8)
        if not is_python_class or type(vars(base).get("__new__")) is type(len):
            return None
    try:
        state: Any = object.__getstate__(value)
    except TypeError:
        return None
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts for name, item in (part or {}).items()}
