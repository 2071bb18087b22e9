"""A worker process. It builds jobs of one target and entry, one at a time, for its parent."""

import contextlib
import functools
import gc
import re
import resource
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

from runtime._formats.schema import to_json
from runtime._jit import dsl

from .._errors import VariantError
from .._inputs.hashes import FileHashes
from .._inputs.toolchain import dsl_folder
from .._spec.jobs import Job
from .._workers.outcome import Failure, Product, Reply
from .annotations import evaluated_signature
from .captured import CapturedBuild
from .device_queries import DeviceAnswers, advice_for
from .forking import die_with_parent, in_a_copy
from .objects import import_module_of
from .planning import make_plan
from .top_level_names import TopLevelNames
from .tracking import InputTracker
from .variant import compile_variant

_MAX_GROWTH_KIB = 1 << 20
_BUILDER = str(Path(__file__).parent.parent / "_")
# When the entry's arguments are at fault, the DSL quotes the builder's call to it.
_OWN_EXCERPT = re.compile(rf"(?m)^ *--> {re.escape(_BUILDER)}.*\n(?:[ \d]*\|.*\n)*")


def _describe(error: BaseException) -> str:
    if isinstance(error, VariantError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    hidden = (_BUILDER, str(Path(dsl.__file__).parent), "<frozen", str(dsl_folder()))
    own = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    text = re.sub(r"\x1b\[[0-9;]*m", "", "".join(report.format_exception_only()))
    text, quoted = _OWN_EXCERPT.subn("", text)
    frames = own[-6:] or ([] if quoted else report.stack[-2:])
    return "".join([text, *traceback.format_list(frames)]).rstrip()


class _Worker:
    def __init__(
        self,
        first: Job,
        memo: Path | None,
        started_ns: int | None = None,
        scratch: str | None = None,
    ) -> None:
        self._captured = CapturedBuild(first) if first.captured else None
        facts, clusters = first.device, first.active_clusters
        if self._captured:
            facts, clusters = self._captured.facts, self._captured.clusters
        self._answers = DeviceAnswers(first.target, facts, clusters)
        self._answers.install()
        dsl.read_signatures_with(evaluated_signature)
        dsl.set_carveouts_without_a_gpu()
        self._hashes = FileHashes(memo)
        self._tracker = InputTracker(first, self._hashes, started_ns or time.time_ns(), scratch)
        self._first_peak = 0
        sys.path[:0] = [str(first.folder), *first.import_folders]
        self._names = TopLevelNames()
        with self._names.left_to_kernels():
            self._import_failure = self._import(first)

    def _import(self, job: Job) -> Failure | None:
        """Every job of this worker names the same modules, so a failure here holds for all."""
        try:
            with self._tracker.listening():
                for reference in job.references:
                    import_module_of(reference, job.folder)
            self._tracker.has_grown(self._tracker.record())
        except (Exception, SystemExit) as error:
            return self._failure(error)
        gc.freeze()  # Collections would otherwise walk all of torch, again and again.
        gc.enable()
        return None

    def _failure(self, error: BaseException) -> Failure:
        text = self._answers.unanswered or _describe(error)
        return Failure(text + advice_for(text))

    def _product(self, job: Job) -> Product:
        self._tracker.note_spec(job)
        captured, guards = self._captured, b""
        with captured.prepared(job) if captured else contextlib.nullcontext():
            before = self._tracker.record() if captured else None
            with self._tracker.listening():
                compiled = compile_variant(job, captured)
            if captured and before:
                again = functools.partial(compile_variant, job, captured)
                guards = captured.guards(compiled, before, self._tracker.record(), again)
                job = captured.with_cluster_checks()
        if self._answers.unanswered:
            raise VariantError(self._answers.unanswered)
        plan = make_plan(job, compiled)
        record = self._tracker.record()
        used = self._tracker.used(record)
        return Product(compiled.cubin, to_json(plan), compiled.ptx, record, used, guards)

    def build(self, job: Job) -> Reply:
        with self._names.left_to_kernels():
            if not job.captured:
                return self._build(job)
            return in_a_copy(lambda: self._build(job))._replace(needs_restart=False)

    def _build(self, job: Job) -> Reply:
        if self._import_failure:
            return Reply(self._import_failure, needs_restart=False)
        outcome: Product | Failure
        try:
            outcome = self._product(job)
            needs_restart = self._tracker.has_grown(outcome.inputs)
            self._hashes.save()
        except (Exception, SystemExit) as error:
            # A trace that was cut short leaves the DSL's state unknown.
            outcome, needs_restart = self._failure(error), True
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._first_peak = self._first_peak or peak
        return Reply(outcome, needs_restart or peak - self._first_peak > _MAX_GROWTH_KIB)


def serve(descriptor: int, memo: str, started_ns: int, scratch: str) -> None:
    die_with_parent()
    # Libraries cause many of these, which would bury the output that explains a failure.
    warnings.filterwarnings("ignore", r"cutlass\.\S+ is deprecated")
    connection, worker = Connection(descriptor), None
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        worker = worker or _Worker(job, Path(memo) if memo else None, started_ns, scratch)
        reply = worker.build(job)
        sys.stdout.flush()
        connection.send(reply)
