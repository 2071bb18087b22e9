"""Tells whether a program has replaced functions of the DSL, or added methods to its classes.

A trace runs a thousand of them, so one question covers all those of a module or a class.
"""

import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from . import dsl
from .fingerprints import ABSENT, OURS, is_followed, origin_of
from .memo import Memo
from .references import OWN_FOLDERS, home_of, is_dsl, look_up, members_at

UNPATCHED = "its own"


def function_in(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod, property):
        member = member.fget if type(member) is property else member.__func__
    return member if type(member) is FunctionType else None


def is_foreign(function: Any) -> bool:
    is_ours = function.__code__.co_filename.startswith(OWN_FOLDERS)
    return is_followed(home_of(function)) and not is_ours


def dsl_functions() -> Iterator[tuple[str, Any]]:
    """Each function and method of the DSL's modules, by its place."""
    for label, module in list(sys.modules.items()):
        if not is_dsl(label) or ".dialects." in label:
            continue
        for name, member in list(getattr(module, "__dict__", {}).items()):
            if type(member) is FunctionType:
                yield f"{label}:{name}", member
            elif issubclass(type(member), type) and member.__module__ == label:
                for inner, method in list(vars(member).items()):
                    if function := function_in(method):
                        yield f"{label}:{name}.{inner}", function


def patch_questions(places: Iterable[str]) -> list[str]:
    """Each is `patch module:Class name name...`. It leaves out what Cubinet itself replaces."""
    groups: dict[str, set[str]] = {}
    for place in places:
        module, _, path = place.partition(":")
        owner, _, name = path.rpartition(".")
        function = function_in(look_up(module, path))
        if function and origin_of(function) != OURS and path not in dsl.INTERCEPTED:
            groups.setdefault(f"{module}:{owner}", set()).add(name)
    return [f"patch {owner} {' '.join(sorted(names))}" for owner, names in groups.items()]


@functools.lru_cache(maxsize=1 << 14)
def _identity(function: Any) -> tuple[str, bool]:
    """Many share one decorator's code, so the name counts too."""
    return f"{origin_of(function)} {function.__qualname__}", is_foreign(function)


def patches(subject: str, memo: Memo, main: str) -> str:
    """A hash of where the functions are from. Those from outside the DSL are also spelt out."""
    place, *names = subject.split()
    if not (members := members_at(place, memo)):
        return UNPATCHED  # Nothing has patched what nothing has imported.
    own, foreign = [], []
    for name, member in zip(names, memo.read_each(members.get, names), strict=True):
        function = member if type(member) is FunctionType else function_in(member)
        if function is None:
            foreign.append(f"{name} as no function")
        elif (found := _identity(function))[1]:
            foreign.append(f"{name} from {origin_of(function, main)}")
        else:
            own.append(found[0])
    digest = hashlib.sha256(" ".join(own).encode()).hexdigest()[:16]
    return f"{', '.join(foreign) or UNPATCHED} ({digest})"


def additions(subject: str, memo: Memo) -> str:
    """The foreign methods of these classes. One would hide an inherited method that ran."""
    found = []
    for place in subject.split():
        if members := members_at(place, memo):
            memo.read(len, members)
            functions = ((k, v) for k, v in list(members.items()) if type(v) is FunctionType)
            found += [f"{place}.{name}" for name, each in functions if _identity(each)[1]]
    return " ".join(sorted(found)) or ABSENT
