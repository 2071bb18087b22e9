"""What a trace read besides its arguments, as questions that any process can answer again."""

import importlib
import importlib.util
import inspect
import operator
import os
import sys
import time
import types
from collections.abc import Collection, Iterator
from typing import Any

from .._formats.guards import Guards
from . import dsl
from .fingerprints import ABSENT, OURS, Fingerprints, is_foundation, origin_of, shortened
from .frameworks import setting
from .hashes import Hashes, modified_ns
from .inputs import Record, Surroundings, subject
from .memo import Memo
from .patches import UNPATCHED, additions, patch_questions, patches
from .places import Places
from .references import (
    MAIN,
    MISSING,
    cache_entries,
    file_of,
    home_of,
    is_dsl,
    members_at,
    reference_to,
)
from .values import Undescribable, digest_of

_SUBJECTS = {
    "source": "the source of {}",
    "value": "{}",
    "members": "the members of {}",
    "lineage": "the bases and fields of {}",
    "setting": "torch's {}",
    "importable": "what `import {}` finds",
    "patch": "the DSL's functions in {}",
    "added": "the methods added to the DSL's classes",
    "variable": "${}",
    "default": "${}",
}
_bases_of = operator.attrgetter("__bases__")
_UNCOMPARABLE = "a value that cannot be compared"
_hashes = Hashes()
_memos: dict[str, Memo] = {}  # by question
_started = time.time_ns()


class State:
    """Answers questions about this process. Each is `kind module:name`."""

    def __init__(self, names: Collection[str], main: str = MAIN) -> None:
        self._main = main
        self._prints = Fingerprints(frozenset(names), main)

    def _find(self, place: str, memo: Memo) -> Any:
        label, _, path = place.partition(":")
        module = self._main if label == MAIN else label
        if module not in sys.modules:
            importlib.import_module(module)  # The trace would have.
        if not path:
            return memo.read(sys.modules.get, module)
        parent, _, name = path.rpartition(".")
        members = members_at(f"{module}:{parent}", memo)
        found = memo.read(members.get, name)
        return MISSING if found is None and not memo.read(members.__contains__, name) else found

    def recall(self, question: str) -> str:
        """Hits ask much the same questions, and a first call waits for the answers."""
        memo = _memos.get(question)
        if memo is None or not memo.holds():
            answer = self.answer(question)
            memo = self._prints.memo
            memo.answer = answer
            if not memo.is_volatile:
                _memos[question] = memo
        return memo.answer

    def answer(self, question: str) -> str:
        kind, _, place = question.partition(" ")
        memo = self._prints.memo = Memo()
        memo.is_volatile = kind not in ("value", "patch", "added", "lineage", "submodule")
        if kind in ("variable", "default"):  # A hash, since it may be a secret.
            return digest_of(os.environ[place])[:32] if place in os.environ else ABSENT
        if kind == "setting":
            return setting(place)
        if kind == "importable":
            return "a module" if _can_import(place) else ABSENT
        if kind == "added":
            return additions(place, memo)
        if kind == "patch":
            return patches(place, memo, self._main)
        try:
            found = self._find(place, memo)
        except ImportError:
            memo.is_volatile = True
            return ABSENT
        if kind == "value":
            return shortened(self._prints.of(found))
        if kind == "source":
            stamp, digest = _hashes.stamped(file_of(found.__name__))
            is_edited = stamp and _started < modified_ns(stamp) <= time.time_ns()
            return "edited since the program started" if is_edited else digest
        if kind == "submodule":  # Whether it has been imported yet does not matter.
            name = place.replace(":", ".")
            return "itself" if found in (MISSING, sys.modules.get(name)) else "another object"
        if not isinstance(found, type) and not (kind == "members" and inspect.ismodule(found)):
            return ABSENT
        if kind == "members":
            members = self._prints.members(found).items()
            return shortened(
                " ".join(sorted(k for k, v in members if type(v) is not types.ModuleType))
            )
        parents = (*memo.read(_bases_of, found), type(found))
        fields = memo.read(vars(found).get, "__annotations__") or {}
        memo.read_items(fields)
        return shortened(self._prints.of((parents, *fields.items())))

    def cached_results(self) -> dict[str, str]:
        """What the `functools` caches that the answers have led to hold now."""
        results, seen = {}, set()
        while self._prints.caches:
            if (cache := self._prints.caches.pop()) not in seen:
                seen.add(cache)
                name = origin_of(inspect.unwrap(cache), self._main)
                for key, result in cache_entries(cache):
                    results[f"{name}({self._spelt(key)})"] = self._spelt(result)
        return results

    def _spelt(self, value: Any) -> str:
        self._prints.memo = Memo()
        try:
            return shortened(self._prints.of(value))
        except Undescribable:
            return _UNCOMPARABLE

    def explore(self, questions: Collection[str]) -> dict[str, str]:
        """The answers to these, and to all that they lead to through modules and classes."""
        answers: dict[str, str] = {}
        pending, seen, functions = list(questions), set(), set()
        while pending:
            if (question := pending.pop()) in answers:
                continue
            if question.startswith("function "):
                functions.add(question.partition(" ")[2])
                continue
            try:
                answers[question] = self.answer(question)
            except Undescribable as problem:
                raise Undescribable(f"its trace names {_subject(question)}, {problem}") from None
            self.cached_results()  # for the classes that they hold
            while self._prints.met:
                if id(owner := self._prints.met.pop()) not in seen:
                    seen.add(id(owner))
                    pending += self._questions_about(owner)
        answers |= {question: self.answer(question) for question in patch_questions(functions)}
        return dict(sorted(answers.items()))

    def _questions_about(self, owner: Any) -> Iterator[str]:
        is_class = isinstance(owner, type)
        module = self._prints.label(owner.__module__ if is_class else owner.__name__)
        if is_foundation(module) and not is_class and "__version__" in self._prints.members(owner):
            yield f"value {module}:__version__"
        if is_foundation(module) or (is_class and (is_dsl(module) or not reference_to(owner))):
            return
        members = self._prints.members(owner)
        start = f"{module}:{owner.__qualname__}." if is_class else f"{module}:"
        if not is_dsl(module):
            yield f"members {start[:-1]}"
        if is_class:
            yield f"lineage {start[:-1]}"
        for name, member in members.items():
            # Which submodules are imported varies, and the DSL's own state is no input.
            is_module = isinstance(member, types.ModuleType)
            if is_module and member.__name__ == f"{owner.__name__}.{name}":
                self._prints.met.append(member)
                yield f"submodule {start}{name}"
            elif is_dsl(module) and type(member) is types.FunctionType and is_dsl(home_of(member)):
                yield f"function {start}{name}"
            elif not is_dsl(module) or callable(member) or is_module or type(member) is int:
                yield f"value {start}{name}"


def _can_import(module: str) -> bool:
    try:
        return module in sys.modules or importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _subject(question: str) -> str:
    kind, _, place = question.partition(" ")
    return _SUBJECTS.get(kind, "{}").format(place.split()[0].replace(":", ".").rstrip("."))


def answer_about_the_dsl(guards: Guards) -> None:
    """These import nothing, so they can be answered ahead of a hit, which then checks the memos."""
    state = State(())
    for question in guards.answers.keys() - _memos.keys():
        if question.startswith(("patch ", "added ")):
            state.recall(question)


def changes(guards: Guards) -> Iterator[str]:
    """Says how this process differs from the builder's."""
    if guards.problem:
        yield guards.problem
        return
    if guards.dsl != dsl.VERSION:
        yield f"the DSL: expected {guards.dsl}, found {dsl.VERSION}"
        return
    state = State(guards.names.split())
    for question, expected in guards.answers.items():
        try:
            found = state.recall(question)
        except Undescribable as problem:
            found = str(problem)
        if found == expected or (found == UNPATCHED and expected.startswith(UNPATCHED)):
            continue
        # A `default` is a variable that the builder sets to what a library would find by itself.
        if found != OURS and not (found == ABSENT and question[:7] == "default"):
            if question.startswith(("source", "variable", "default")):
                yield f"{_subject(question)} has changed"
            else:
                yield f"{_subject(question)}: expected {expected}, found {found}"
    for call, found in state.cached_results().items():
        if call in guards.cached and (found != guards.cached[call] or found == _UNCOMPARABLE):
            yield f"the cached result of {call}: expected {guards.cached[call]}, found {found}"
    if guards.files:
        module, way = guards.anchor
        folder = os.path.normpath(os.path.join(os.path.dirname(file_of(module)), way))
        places = Places(folder, [os.path.abspath(entry) for entry in sys.path])
        record = Record(dict(guards.files), [], [])
        for asked in Surroundings(places, _hashes, os.environ).changes(record):
            yield f"{subject(asked)} has changed"
