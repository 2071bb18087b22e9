"""Builds a captured variant: checks its trace against the application's, and makes its guards."""

import contextlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from runtime._formats.guards import Guards
from runtime._formats.schema import to_json
from runtime._formats.signature import Fact
from runtime._jit import dsl
from runtime._jit.fingerprints import OURS, is_foundation, label_of
from runtime._jit.guards import State
from runtime._jit.inputs import Record, parts_of
from runtime._jit.places import is_installed
from runtime._jit.references import (
    MAIN,
    OWN_FOLDERS,
    file_of,
    is_dsl,
)
from runtime._jit.startup import CACHE_SWITCHES
from runtime._jit.values import Undescribable, digest_of
from runtime._jit.variables import SCAN, Read, VariableReads

from .._errors import VariantError
from .._lift.workspaces import workspace_answers
from .._spec.jobs import Job
from .._spec.signature import cluster_requirement
from .._spec.values import Reference
from .._workers.process import worker_environment
from .flattening import Slot
from .forking import copy_running
from .objects import import_module_of
from .planning import Compiled
from .questions import TraceWatch

Name = TypeVar("Name")
_ABOUT_FILES = ("file", "kind", "link", "stat", "lstat", "access", "list", "cwd")
_CODE_FILE = re.compile(r"\.(pyc?|so[.\d]*)$")


class Asked(dict[Name, int]):
    """Facts about the GPU, which note those that a kernel asks for."""

    def __init__(self, facts: dict[Name, int]) -> None:
        super().__init__(facts)
        self.asked: dict[Name, int] = {}

    def __getitem__(self, name: Name) -> int:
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
        self._watch = TraceWatch()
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
        with (
            dsl.trace_hashes(function) as self._hashes,
            self._variables.collected() as self._read,
            self._watch.watching(),
        ):
            yield

    @property
    def compile(self) -> Any:
        return dsl.compile_with(json.loads(self._captured.key)["selectors"])

    def _questions(self, main: str) -> set[str]:
        job, questions = self._job, self._watch.questions(main)
        for reference in job.references:
            name = import_module_of(reference, job.folder).__name__
            if not is_foundation(name) and not file_of(name).startswith(OWN_FOLDERS):
                label = label_of(name, main)
                if not is_dsl(name):
                    questions.add(f"source {label}")
                if reference.name != "__name__":
                    parts = (reference.name, reference.name.partition(".")[0])
                    questions |= {f"value {label}:{part}" for part in parts}
        # What an import read has become a value by now, which is asked about if the trace names it.
        read = {name for _, name in self._read} - CACHE_SWITCHES.keys()
        if SCAN in read:
            raise Undescribable("its trace goes through all the environment variables")
        own = worker_environment(job, "").keys() - job.env.keys()
        defaults = {name for name in own if name.endswith("_ARCH")}
        return questions | {f"{'default' if n in defaults else 'variable'} {n}" for n in read}

    def _why_not_comparable(self, description: dict[str, Any]) -> str:
        """Raises if the builder's trace should be the application's, and is not."""
        job, captured = self._job, self._captured
        if (captured.dsl, description["target"]) != (dsl.VERSION, str(job.target)):
            return (
                f"it was captured with the DSL {captured.dsl} for {description['target']}, and "
                f"built with {dsl.VERSION} for {job.target}"
            )
        if self._hashes != [captured.trace]:
            raise VariantError(
                "its trace differs from the one that the application made, so it would be another "
                "kernel. A source has changed since the capture, or the application changes "
                "something that the kernel reads after importing it. Capture again."
            )
        return ""

    def with_cluster_checks(self) -> Job:
        """A call by name must check the counts too. Only the trace tells which of them matter."""
        job, counts = self._job, sorted(self.clusters.asked.items())
        signature, guard = job.recipe.signature, job.recipe.guard
        facts = (*signature.facts, *(Fact("active_clusters", size) for size, _ in counts))
        checks = (cluster_requirement(*pair, "Capture it again on this GPU") for pair in counts)
        signature = signature._replace(facts=tuple(dict.fromkeys(facts)))
        return replace(
            job, recipe=replace(job.recipe, signature=signature, guard=(*guard, *checks))
        )

    def guards(
        self, compiled: Compiled, before: Record, after: Record, trace_again: Callable[[], object]
    ) -> bytes:
        job, captured, names = self._job, self._captured, self._watch.names
        description = json.loads(captured.key)
        problem = self._why_not_comparable(description)
        script = Reference(captured.script, "") if captured.script else None
        main = import_module_of(script, job.folder).__name__ if script else MAIN
        answers: dict[str, str] = {}
        cached: dict[str, str] = {}
        files, anchor = _file_answers(before, after), ("", "")
        try:
            if self._frozen:
                raise Undescribable(f"{self._frozen[0]} holds a value that each call may change")
            questions = sorted(self._questions(main) | _failed_imports(before, after))
            if masked := names.intersection(description["masked"]):
                raise Undescribable(f"its trace reads {min(masked)}, a class's hash of itself")
            if after.unfollowed != before.unfollowed:
                raise Undescribable(f"its trace {after.unfollowed[-1]}")
            answers = self._answers_before(sorted(names), main, questions)
            cached = self._check_changes(State(names, main), answers, trace_again)
            modules = [text.split()[1] for text in questions if text.startswith("source ")]
            if files and modules:
                paths = {module: file_of(main if module == MAIN else module) for module in modules}
                own = min(modules, key=lambda module: is_installed(paths[module]))
                anchor = own, os.path.relpath(job.folder, os.path.dirname(paths[own]))
        except Undescribable as reason:
            problem = problem or str(reason)
        guards = Guards(
            *(digest_of(description), captured.trace, dsl.VERSION, problem, captured.key),
            *(captured.changed, " ".join(sorted(self._watch.names)), answers, cached),
            *(anchor, files, self.facts.asked, tuple(sorted(self.clusters.asked.items()))),
            workspace_answers(compiled.host.module, compiled.python_names),
        )
        return to_json(guards)

    def _answers_before(self, *request: Any) -> dict[str, str]:
        self._copy.send_bytes(json.dumps(request).encode())
        try:
            answers = json.loads(self._copy.recv_bytes())
        except EOFError:
            raise Undescribable("what its trace names could not be read") from None
        if isinstance(answers, str):
            raise Undescribable(answers)
        return {question: answer for question, answer in answers.items() if answer != OURS}

    def _check_changes(
        self, state: State, before: dict[str, str], trace_again: Callable[[], object]
    ) -> dict[str, str]:
        """A trace may fill a memo, but not count. Gives what the `functools` caches now hold."""
        after = {text: state.answer(text) for text in before if text.startswith("value ")}
        cached = state.cached_results()
        if changed := [
            text for text, answer in after.items() if answer not in (before[text], OURS)
        ]:
            first = self._hashes
            trace_again()
            if self._hashes != first or any(state.answer(x) != after[x] for x in changed):
                name = changed[0].partition(" ")[2].replace(":", ".")
                raise Undescribable(f"its trace changes {name}, which a later trace could see")
        return cached


def _failed_imports(before: Record, after: Record) -> set[str]:
    asked = (parts_of(text) for text in after.answers.keys() - before.answers.keys())
    names = {parts[1] for parts in asked if parts[0] == "import"}
    return {f"importable {name}" for name in names if name not in sys.modules}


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
