"""Builds a captured variant: checks its trace against the application's, and makes its guards."""

import builtins
import contextlib
import dis
import functools
import inspect
import itertools
import json
import os
import re
import sys
import types
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from runtime._formats.guards import Guards
from runtime._formats.schema import to_json
from runtime._jit import dsl
from runtime._jit.fingerprints import OURS, is_foundation, label_of
from runtime._jit.guards import State
from runtime._jit.inputs import Record
from runtime._jit.patches import dsl_functions, home_of
from runtime._jit.places import is_installed
from runtime._jit.references import (
    MAIN,
    OWN_FOLDERS,
    codes_in,
    file_of,
    is_dsl,
    look_up,
    reference_to,
)
from runtime._jit.startup import CACHE_SWITCHES
from runtime._jit.values import Undescribable, digest_of
from runtime._jit.variables import SCAN, Read, VariableReads

from .._errors import VariantError
from .._spec.jobs import Job
from .._spec.values import Reference
from .._workers.process import worker_environment
from .flattening import Slot
from .forking import copy_running
from .objects import import_module_of

Fact = TypeVar("Fact")
_ABOUT_FILES = ("file", "kind", "link", "stat", "lstat", "access", "list", "cwd")
_CODE_FILE = re.compile(r"\.(pyc?|so[.\d]*)$")


class Asked(dict[Fact, int]):
    """Facts about the GPU, which note those that a kernel asks for."""

    def __init__(self, facts: dict[Fact, int]) -> None:
        super().__init__(facts)
        self.asked: dict[Fact, int] = {}

    def __getitem__(self, name: Fact) -> int:
        return self.asked.setdefault(name, super().__getitem__(name))


def _explore(connection: Connection) -> None:
    names, main, questions = json.loads(connection.recv_bytes())
    try:
        answers: dict[str, str] | str = State(names, main).explore(questions)
    except Undescribable as problem:
        answers = str(problem)
    connection.send_bytes(json.dumps(answers).encode())


class CapturedBuild:
    """Each needs a process in which nothing was traced, which could fill a library's caches."""

    def __init__(self, job: Job) -> None:
        """Call it with a worker's first job, before the kernel's modules are imported."""
        assert job.captured
        self._job, self._captured = job, job.captured
        self.facts = Asked(job.captured.device | job.device)
        self.clusters = Asked(dict(enumerate(job.captured.clusters, 2)) | job.active_clusters)
        self._variables = VariableReads()
        self._read: set[Read] = set()
        self._ran: dict[types.CodeType, dict[str, Any]] = {}  # with its globals
        self._names: set[str] = set()
        self._hashes: list[str] = []
        self._frozen: list[str] = []  # parameters with a run-time value that the spec fixes
        self._copy: Connection

    @contextlib.contextmanager
    def prepared(self, job: Job) -> Iterator[None]:
        """Keeps a copy that answers for the time before the trace, which tells what to ask."""
        assert job.captured
        self._job, self._captured = job, job.captured
        with copy_running(_explore) as self._copy:
            yield

    @contextlib.contextmanager
    def tracing(self, entry: Any, slots: Sequence[Slot]) -> Iterator[None]:
        function = inspect.unwrap(getattr(entry, "__func__", entry))
        self._frozen = [slot.param for slot in slots if slot.marked is None]
        ran, real = self._ran, (getattr, hasattr)

        def note_call(frame: types.FrameType, event: str, _: object) -> None:
            ran[frame.f_code] = frame.f_globals

        def noting(look_up: Any) -> Any:
            def note_name(owner: Any, name: str, *default: Any) -> Any:
                module = str(sys._getframe(1).f_globals.get("__name__"))
                if not is_dsl(module) and not is_foundation(module):
                    self._names.add(name)  # It may be computed, and so in no code.
                return look_up(owner, name, *default)

            return note_name

        with dsl.trace_hashes(function) as self._hashes, self._variables.collected() as self._read:
            vars(builtins).update(getattr=noting(getattr), hasattr=noting(hasattr))
            sys.settrace(note_call)
            try:
                yield
            finally:
                sys.settrace(None)
                builtins.getattr, builtins.hasattr = real

    def _questions(self, main: str) -> tuple[set[str], list[str]]:
        """Also the labels of the modules whose code ran."""
        job, label = self._job, functools.partial(label_of, main=main)
        questions, modules = set(), set()
        # An import during the trace runs whatever finders this machine's installers have added.
        owners = (getattr(finder, "__module__", "") for finder in sys.meta_path)
        finders = {name for name in owners if name.startswith(("_", "pkg_resources", "six"))}
        for code, names in self._ran.items():
            name = str(names.get("__name__"))
            if is_dsl(name) or is_foundation(name) or code.co_filename.startswith(OWN_FOLDERS):
                continue
            # The DSL runs a definition again, and Python imports, in code that is no function.
            if code.co_name == "<module>" or name.partition(".")[0] in finders:
                continue
            codes = codes_in(code)
            self._names.update(n for each in codes for n in each.co_names)
            if not file_of(name) or code.co_filename.startswith("<"):
                continue
            modules.add(label(name))
            steps = (step for each in codes for step in dis.get_instructions(each))
            used = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
            if used & {"globals", "eval"}:
                used |= set(names)
            if "argv" in code.co_names and "sys" in used:
                raise Undescribable("its trace reads sys.argv")
            if "vars" in used or "__dict__" in code.co_names:
                self._names.update(c for c in code.co_consts if isinstance(c, str))
            questions |= {f"value {label(name)}:{each}" for each in used if each[:2] != "__"}
            for step in dis.get_instructions(code):
                if step.opname == "IMPORT_NAME":
                    questions |= {f"value {label(m)}" for m in _imported(step.argval, names)}
        for reference in job.references:
            name = import_module_of(reference, job.folder).__name__
            if not is_foundation(name) and not file_of(name).startswith(OWN_FOLDERS):
                if not is_dsl(name):
                    modules.add(label(name))
                if reference.name != "__name__":
                    parts = (reference.name, reference.name.partition(".")[0])
                    questions |= {f"value {label(name)}:{part}" for part in parts}
        questions |= {f"source {module}" for module in modules}
        return questions | self._dsl_questions() | self._variable_questions(modules), sorted(
            modules
        )

    def _dsl_questions(self) -> set[str]:
        named: dict[str, set[str]] = {}  # by each module's code that ran
        for code, names in self._ran.items():
            named.setdefault(str(names.get("__name__")), set()).update(code.co_names)
        questions, classes, heirs = set(), set(), set[str | None]()
        for place, function in dsl_functions():
            home, _, path = place.partition(":")
            if "." not in path and function.__module__ != home and path not in named.get(home, ()):
                continue  # It is only imported there.
            # Many share one decorator's code, so what is inside that tells which of them ran.
            is_patch = not is_dsl(home_of(function)) and not is_foundation(home_of(function))
            inner = function if is_patch else inspect.unwrap(function)
            if getattr(inner, "__code__", None) in self._ran and not is_foundation(home_of(inner)):
                questions.add(f"function {place}")
                if "." in path:
                    classes.add(look_up(home, path.partition(".")[0]))
        while classes:
            children = {child for cls in classes for child in type.__subclasses__(cls)}
            classes = {child for child in children if is_dsl(child.__module__)}
            heirs.update(map(reference_to, classes))
        # A question for each module, so that most are the same for every trace.
        places = sorted(filter(None, heirs))
        groups = itertools.groupby(places, key=lambda place: place.partition(":")[0])
        return questions | {f"added {' '.join(group)}" for _, group in groups}

    def _variable_questions(self, modules: set[str]) -> set[str]:
        on_import = self._variables.on_import
        in_trace = {name for _, name in self._read}
        if SCAN in in_trace:
            raise Undescribable("its trace goes through all the environment variables")
        read = in_trace | {name for module in modules for _, name in on_import.get(module, ())}
        read.discard(SCAN)
        own = worker_environment(self._job, "").keys() - self._job.env.keys()
        defaults = {name for name in own if name.endswith("_ARCH")}
        read -= CACHE_SWITCHES.keys() | ((own - defaults) - in_trace)
        return {f"{'default' if name in defaults else 'variable'} {name}" for name in read}

    def guards(self, before: Record, after: Record) -> bytes:
        job, captured = self._job, self._captured
        description = json.loads(captured.key)
        problem = ""
        if (captured.dsl, description["target"]) != (dsl.VERSION, str(job.target)):
            problem = (
                f"it was captured with the DSL {captured.dsl} for {description['target']}, and "
                f"built with {dsl.VERSION} for {job.target}"
            )
        elif self._hashes != [captured.trace]:
            raise VariantError(
                "its trace differs from the one that the application made, so it would be another "
                "kernel. A source has changed since the capture, or the application changes "
                "something that the kernel reads after importing it. Capture again, or delete "
                f"{job.spec_path.name} to leave this compile to the JIT."
            )
        script = Reference(captured.script, "") if captured.script else None
        main = import_module_of(script, job.folder).__name__ if script else MAIN
        answers: dict[str, str] = {}
        anchor = ("", "")
        try:
            if self._frozen:
                raise Undescribable(f"{self._frozen[0]} holds a value that each call may change")
            questions, modules = self._questions(main)
            if masked := self._names.intersection(description["masked"]):
                raise Undescribable(f"its trace reads {min(masked)}, a class's hash of itself")
            answers = self._answers(sorted(self._names), main, sorted(questions))
            if after.unfollowed != before.unfollowed:
                raise Undescribable(f"its trace {after.unfollowed[-1]}")
            if modules:
                paths = {module: file_of(main if module == MAIN else module) for module in modules}
                own = min(modules, key=lambda module: is_installed(paths[module]))
                anchor = own, os.path.relpath(job.folder, os.path.dirname(paths[own]))
        except Undescribable as reason:
            problem = problem or str(reason)
        files, facts = _file_answers(before, after), self.facts.asked
        if self.clusters.asked and "sm_count" in self.facts:  # A call by name checks only facts.
            facts = facts | {"sm_count": self.facts["sm_count"]}
        guards = Guards(
            *(digest_of(description), captured.trace, dsl.VERSION, problem, captured.key),
            *(captured.changed, " ".join(sorted(self._names)), answers),
            *(anchor if files else ("", ""), files, facts),
            tuple(sorted(self.clusters.asked.items())),
        )
        return to_json(guards)

    def _answers(self, *request: Any) -> dict[str, str]:
        self._copy.send_bytes(json.dumps(request).encode())
        try:
            answers = json.loads(self._copy.recv_bytes())
        except EOFError:
            raise Undescribable("what its trace names could not be read") from None
        if isinstance(answers, str):
            raise Undescribable(answers)
        state = State(*request[:2])
        for question, answer in answers.items():
            if question.startswith("value") and state.answer(question) not in (answer, OURS):
                raise Undescribable(
                    f"its trace changes {question.partition(' ')[2].replace(':', '.')}, which a "
                    "later trace could see"
                )
        return {question: answer for question, answer in answers.items() if answer != OURS}


def _imported(name: str, importer: dict[str, Any]) -> list[str]:
    """The modules that an import inside a function can mean."""
    parts = str(importer.get("__package__") or "").split(".")
    starts = (".".join(parts[:count]) for count in range(len(parts) + 1))
    candidates = (f"{start}.{name}".strip(".") for start in starts)
    return [
        module
        for module in (*candidates, name.partition(".")[0])
        if module in sys.modules and not is_dsl(module) and not is_foundation(module)
    ]


def _file_answers(before: Record, after: Record) -> dict[str, str]:
    """What the trace itself asked of files, and the data that the user's modules had read."""
    found = {}
    for asked, answer in after.answers.items():
        kind, _, name = asked.partition("\0")
        is_new = asked not in before.answers and kind in _ABOUT_FILES
        is_data = kind == "file" and name.startswith("./") and "-info/" not in name
        if (is_new or is_data) and not _CODE_FILE.search(name.partition("\0")[0]):
            found[asked] = answer
    return found
