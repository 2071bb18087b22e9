"""What a trace read besides its arguments, as questions that any process can answer again."""

import importlib
import os
import sys
import time
import types
from collections.abc import Collection, Iterator
from typing import Any

from .._formats.guards import Guards
from . import dsl
from .fingerprints import ABSENT, OURS, Fingerprints, is_foundation, shortened
from .hashes import Hashes
from .inputs import Record, Surroundings, subject
from .places import Places
from .references import (
    MAIN,
    MISSING,
    OWN_FOLDERS,
    file_of,
    is_dsl,
    look_up,
    reference_to,
)
from .values import Undescribable, digest_of

_SUBJECTS = {
    "source": "the source of {}",
    "value": "{}",
    "members": "the members of {}",
    "patch": "the DSL's function {}",
    "added": "the methods added to {}",
    "variable": "${}",
    "default": "${}",
}
_hashes = Hashes()
_functions: dict[str, tuple[Any, str, Any, str]] = {}  # by question: where, what, and the answer
_started = time.time()


class State:
    """Answers questions about this process. Each is `kind module:name`."""

    def __init__(self, names: Collection[str], main: str = MAIN) -> None:
        self._main = main
        self._prints = Fingerprints(frozenset(names), main)
        self.origin = self._prints.origin

    def _module(self, label: str) -> str:
        name = self._main if label == MAIN else label
        if name not in sys.modules:
            importlib.import_module(name)  # The trace would have.
        return name

    def _find(self, place: str) -> Any:
        label, _, path = place.partition(":")
        module = self._module(label)
        if not path:
            return sys.modules[module]
        parent, _, name = path.rpartition(".")
        owner = look_up(module, parent) if parent else sys.modules[module]
        return getattr(owner, "__dict__", {}).get(name, MISSING)

    def answer(self, question: str) -> str:
        kind, _, place = question.partition(" ")
        if kind in ("variable", "default"):  # A hash, since it may be a secret.
            return digest_of(os.environ[place])[:32] if place in os.environ else ABSENT
        if kind == "added":
            members = getattr(look_up(*place.split(":")), "__dict__", {})
            return " ".join(sorted(k for k, v in members.items() if _is_added(v))) or ABSENT
        try:
            found = self._find(place)
        except ImportError:
            return ABSENT
        if kind == "value":
            return shortened(self._prints.of(found))
        if kind == "source":
            path = file_of(found.__name__)
            is_edited = os.path.isfile(path) and _started < os.stat(path).st_mtime <= time.time()
            return "edited since the program started" if is_edited else _hashes.of(path)
        if kind == "patch":
            function = _function_in(found)
            return self._prints.origin(function) if function else ABSENT
        if kind == "submodule":  # Whether it has been imported yet does not matter.
            name = place.replace(":", ".")
            return "itself" if found in (MISSING, sys.modules.get(name)) else "another object"
        if isinstance(found, types.ModuleType):
            members = self._prints.members(found).items()
            return shortened(" ".join(k for k, v in members if type(v) is not types.ModuleType))
        if not isinstance(found, type):
            return ABSENT
        bases = " ".join(map(self._prints.of, (*found.__bases__, type(found))))
        fields = self._prints.of(vars(found).get("__annotations__") or None)
        return shortened(f"{bases} {' '.join(sorted(self._prints.members(found)))} {fields}")

    def explore(self, questions: Collection[str]) -> dict[str, str]:
        """The answers to these, and to all that they lead to through modules and classes."""
        answers: dict[str, str] = {}
        pending, seen = list(questions), set()
        while pending:
            if (question := pending.pop()) in answers:
                continue
            try:
                answers[question] = self.answer(question)
            except Undescribable as problem:
                raise Undescribable(f"its trace names {_subject(question)}, {problem}") from None
            while self._prints.met:
                if id(owner := self._prints.met.pop()) not in seen:
                    seen.add(id(owner))
                    pending += self._questions_about(owner)
        return dict(sorted(answers.items()))

    def _questions_about(self, owner: Any) -> Iterator[str]:
        is_class = isinstance(owner, type)
        module = self._prints.label(owner.__module__ if is_class else owner.__name__)
        if is_foundation(module) or (is_class and (is_dsl(module) or not reference_to(owner))):
            return
        members = self._prints.members(owner)
        start = f"{module}:{owner.__qualname__}." if is_class else f"{module}:"
        if not is_dsl(module):
            yield f"members {start[:-1]}"
        for name, member in members.items():
            # Which submodules are imported varies, and the DSL's own state is no input.
            is_module = isinstance(member, types.ModuleType)
            if is_module and member.__name__ == f"{owner.__name__}.{name}":
                self._prints.met.append(member)
                yield f"submodule {start}{name}"
            elif is_dsl(module) and _is_dsl_function(member):
                yield f"patch {start}{name}"
            elif not is_dsl(module) or callable(member) or is_module or type(member) is int:
                yield f"value {start}{name}"


def _function_in(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod, property):
        member = member.fget if type(member) is property else member.__func__
    return member if type(member) is types.FunctionType else None


def _is_added(member: Any) -> bool:
    if type(member) is not types.FunctionType:
        return False
    module = str(member.__globals__.get("__name__"))
    if is_dsl(module) or is_foundation(module):
        return False
    return not member.__code__.co_filename.startswith(OWN_FOLDERS)


def _is_dsl_function(member: Any) -> bool:
    return type(member) is types.FunctionType and is_dsl(str(member.__globals__.get("__name__")))


def dsl_functions() -> Iterator[tuple[str, Any]]:
    """Each function and method of the DSL's modules, by its place."""
    for label, module in list(sys.modules.items()):
        if not is_dsl(label) or ".dialects." in label:
            continue
        for name, member in list(getattr(module, "__dict__", {}).items()):
            if type(member) is types.FunctionType:
                yield f"{label}:{name}", member
            elif issubclass(type(member), type) and member.__module__ == label:
                for inner, method in list(vars(member).items()):
                    if function := _function_in(method):
                        yield f"{label}:{name}.{inner}", function


def _subject(question: str) -> str:
    kind, _, place = question.partition(" ")
    return _SUBJECTS.get(kind, "{}").format(place.replace(":", "."))


def _is_unpatched(state: State, question: str, expected: str) -> bool:
    """A quick yes, for the hundreds of the DSL's functions that every trace runs."""
    if known := _functions.get(question):
        members, name, function, answer = known
        if members.get(name) is function:
            return answer == expected
    module, _, path = question.partition(" ")[2].partition(":")
    if module not in sys.modules:  # Nothing has patched what nothing has imported.
        return is_dsl(expected)
    parent, _, name = path.rpartition(".")
    members = getattr(look_up(module, parent) if parent else sys.modules[module], "__dict__", {})
    function = _function_in(members.get(name))
    answer = state.origin(function) if function else ABSENT
    _functions[question] = members, name, members.get(name), answer
    return answer == expected


def changes(guards: Guards) -> Iterator[str]:
    """Says how this process differs from the builder's."""
    if guards.problem:
        yield guards.problem
        return
    if guards.dsl != dsl.VERSION:
        yield f"the DSL: expected {guards.dsl}, found {dsl.VERSION}"
        return
    state = State(guards.names)
    for question, expected in guards.answers.items():
        if question[0] == "p" and _is_unpatched(state, question, expected):
            continue
        try:
            found = state.answer(question)
        except Undescribable as problem:
            found = str(problem)
        # A `default` is a variable that the builder sets to what a library would find by itself.
        if found not in (expected, OURS) and not (found == ABSENT and question[:7] == "default"):
            if question.startswith(("source", "variable", "default")):
                yield f"{_subject(question)} has changed"
            else:
                yield f"{_subject(question)}: expected {expected}, found {found}"
    if guards.files:
        module, way = guards.anchor
        folder = os.path.normpath(os.path.join(os.path.dirname(file_of(module)), way))
        places = Places(folder, [os.path.abspath(entry) for entry in sys.path])
        record = Record(dict(guards.files), [], [])
        for asked in Surroundings(places, _hashes, os.environ).changes(record):
            yield f"{subject(asked)} has changed"
