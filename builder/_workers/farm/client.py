"""Runs jobs on the workers of a Dask scheduler."""

import contextlib
import logging
import pickle
import queue
import secrets
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runtime._console import say, warn
from runtime._errors import UsageError
from runtime._jit.inputs import UNSETTLED, Record, question, subject
from runtime._jit.places import is_installed

from ..._errors import BuildError, missing_extra
from ..._inputs.hashes import FileHashes
from ..._inputs.sources import surroundings_of
from ..._inputs.toolchain import Toolchain
from ..._spec.jobs import Job
from ..job_queue import JobQueue
from ..outcome import Failure, Product, Runner
from ..process import worker_key
from .inquiries import bounded, python_mismatch, scheduler_python, worker_pythons
from .upload import pack

_CLOSE_SECONDS = 2.0
_SURVEY_SECONDS = 1.0
_ANSWER_SECONDS = 20.0  # for anything but compiling
_MAX_LOSSES = 3
_RELAY = f"{__package__}.relay"
_MISSING_MODULE = (
    "\nThe farm is sent the spec's folder, and the files that `import` statements lead to. "
    "Install any other module on its workers."
)

Result = tuple[Job, Product | Failure]


class LocalMachine(NamedTuple):
    """What the farm's workers must match, since their results are cached as if built here."""

    toolchain: Toolchain
    hashes: FileHashes
    cache_folder: Path  # is never sent
    run: Runner  # for variants that depend on something that only this machine has


def _remote_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Nested functions travel by value, so a scheduler needs no builder, and a worker that lacks
    one can say so."""

    def work(module: str, *arguments: Any) -> tuple[str, str, Any]:
        import importlib

        import distributed

        worker = distributed.get_worker()
        try:
            relay = importlib.import_module(module)
        except ImportError as error:
            return worker.address, "refused", f"it cannot import the builder ({error})"
        return worker.address, *relay.work(worker.local_directory, *arguments)

    def finish(module: str, build: str) -> None:
        import sys

        if module in sys.modules:
            sys.modules[module].finish(build)

    return work, finish


@dataclass(eq=False)
class _Slot:
    """One thread of one Dask worker. Feeding it one kind of job keeps its process alive."""

    address: str
    key: Hashable | None = None
    job: Job | None = None
    deadline: float = 0.0


class _Farm:
    def __init__(
        self, client: Any, jobs: Sequence[Job], local: LocalMachine, timeout: float
    ) -> None:
        self._client = client
        self._local = local
        self._timeout = timeout
        self._build = secrets.token_hex(8)
        self._work, self._finish = _remote_functions()
        self._waiting = JobQueue(jobs)
        self._uploads = {
            folder: pack((job for job in jobs if job.folder == folder), local.cache_folder)
            for folder in {job.folder for job in jobs}
        }
        self._slots: dict[tuple[str, int], _Slot] = {}
        self._present: dict[str, int] = {}  # each worker's threads
        self._accepted: set[str] = set()  # those that run this Python
        self._refused: dict[str, str] = {}
        self._losses: Counter[int] = Counter()  # by job
        self._surroundings = {f: surroundings_of(f, local.hashes) for f in self._uploads}
        self.left_over: list[Job] = []
        self._running: dict[Any, _Slot] = {}
        self._ended: queue.Queue[Any] = queue.Queue()
        self._surveyed = 0.0
        self._idle_since: float | None = None

    def _submit(self, slot: _Slot, job: Job, with_sources: bool = False) -> None:
        upload = self._uploads[job.folder]
        order = pickle.dumps((job, upload.digest, upload if with_sources else None, self._timeout))
        slot.job, slot.key = job, worker_key(job)
        # It may have to wait for a variant of another build.
        slot.deadline = time.monotonic() + 2 * self._timeout + _ANSWER_SECONDS
        future = self._client.submit(
            self._work,
            *(_RELAY, self._build, repr(self._local.toolchain), order),
            key=f"cubinet-{secrets.token_hex(16)}",
            workers=[slot.address],  # Dask must never move it to one that was refused.
        )
        self._running[future] = slot
        future.add_done_callback(self._ended.put)

    def _survey(self) -> None:
        if self._client.status != "running":
            raise ConnectionError
        if time.monotonic() - self._surveyed < _SURVEY_SECONDS:
            return
        self._present = bounded(self._client.nthreads, _ANSWER_SECONDS)
        new = self._present.keys() - self._accepted - self._refused.keys()
        for address, version in worker_pythons(self._client, new, _ANSWER_SECONDS).items():
            if why := python_mismatch(version):
                self._refuse(address, why)
            else:
                self._accepted.add(address)
        self._surveyed = time.monotonic()

    def _take_back_lost_jobs(self) -> Generator[Result, None, None]:
        for future, slot in list(self._running.items()):
            late = time.monotonic() > slot.deadline
            if future.done() or (slot.address in self._present and not late):
                continue
            if late:
                self._refuse(
                    slot.address,
                    f"it gave no answer, long after the {self._timeout:g} s of --timeout",
                )
            del self._running[future]
            future.release()
            job, slot.job = slot.job, None
            assert job
            if result := self._retry(job):
                yield result

    def _retry(self, job: Job) -> Result | None:
        self._losses[id(job)] += 1
        if self._losses[id(job)] == _MAX_LOSSES:
            return job, Failure("each Dask worker that it was given to died or hung.")
        self._waiting.put(job)
        return None

    def _fill_slots(self) -> None:
        usable = {a: count for a, count in self._present.items() if a not in self._refused}
        for address, count in usable.items():
            for thread in range(count):
                slot = self._slots.setdefault((address, thread), _Slot(address))
                if slot.job is None and self._waiting:
                    others = (other.key for other in self._running.values())
                    self._submit(slot, self._waiting.take(slot.key, others))
        if usable:
            self._idle_since = None
        elif self._present and not self._running:
            raise BuildError(
                f"Every worker of the farm was refused. Give them {self._local.toolchain}, from "
                "the same Python and packages as this machine."
            )
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
            if not self._present:
                say(f"The farm has no workers. Waiting up to {self._timeout:g} s for one.")
        elif time.monotonic() - self._idle_since > self._timeout:
            raise BuildError(
                f"The farm had no usable worker for {self._timeout:g} s. Start some with "
                "`dask worker ADDRESS`. Finished variants are in the cache."
            )

    def _refuse(self, address: str, why: str) -> None:
        if address not in self._refused:
            self._refused[address] = why
            warn(f"refusing the worker {address}: {why.rstrip('.')}.")

    def _collect(self, future: Any) -> Result | None:
        from distributed import KilledWorker

        slot = self._running.pop(future)
        job, slot.job = slot.job, None
        assert job
        try:
            address, verdict, content = bounded(future.result, _ANSWER_SECONDS)
        except (KilledWorker, TimeoutError):  # The result is lost if its worker dies now.
            return self._retry(job)
        except (OSError, CancelledError):
            raise
        except Exception as error:
            return job, Failure(f"Dask could not run it: {error!r}.")
        finally:
            future.release()
        if verdict == "needs sources":
            self._submit(slot, job, with_sources=True)
            return None
        if verdict == "done":
            outcome: Product | Failure = pickle.loads(content)
            if isinstance(outcome, Failure):
                advice = _MISSING_MODULE * ("ModuleNotFoundError" in outcome.message)
                return job, Failure(f"on {address}, {outcome.message}{advice}")
            return self._verified(job, outcome, address)
        self._refuse(address, content)
        self._waiting.put(job)
        return None

    def _verified(self, job: Job, product: Product, address: str) -> Result | None:
        """The cache will vouch for it as if it had been built here."""
        here, inputs = self._surroundings[job.folder], product.inputs
        settled = {asked: said for asked, said in inputs.answers.items() if said != UNSETTLED}
        changed = here.changes(Record(settled, [], []))
        libraries = [
            subject(asked)
            for name in inputs.files()
            if name[0] == "@" and (asked := question("file", name)) in changed
            if is_installed(here.places.locate(name) or "")
        ]
        if libraries:
            return job, Failure(
                f"the worker {address} compiled it from other sources than this machine has: "
                f"{', '.join(libraries[:3])}. Install the same packages on both."
            )
        if changed:
            why = f"{subject(changed[0])} differs on {address}"
        elif inputs.unfollowed and job.inputs is None:
            why = f"it {inputs.unfollowed[0]}, and its spec declares no `inputs` to send"
        else:
            return job, product
        if not any(other.kernel == job.kernel for other in self.left_over):
            warn(f"{job} will be compiled on this machine, since {why}.")
        self.left_over.append(job)
        return None

    def results(self) -> Generator[Result, None, None]:
        while self._waiting or self._running:
            self._survey()
            yield from self._take_back_lost_jobs()
            self._fill_slots()
            try:
                future = self._ended.get(timeout=_SURVEY_SECONDS)
            except queue.Empty:
                continue
            if future in self._running and (result := self._collect(future)):
                yield result

    def _tidy(self) -> None:
        self._client.cancel(list(self._running))
        if workers := list((self._accepted & self._present.keys()) - self._refused.keys()):
            self._client.run(self._finish, _RELAY, self._build, workers=workers, on_error="ignore")

    def stop(self) -> None:
        """Other builds may be using the farm, so only this one's processes are ended."""
        with contextlib.suppress(Exception):  # The workers also clear up by themselves, later.
            if self._client.status == "running":
                bounded(self._tidy, _ANSWER_SECONDS)


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise missing_extra("farm", "--scheduler needs Dask") from None
    logging.disable(logging.ERROR)  # Dask logs, with a traceback, what it also raises.
    warnings.filterwarnings("ignore", "Mismatched versions")  # Those that matter are refused.

    class Client(distributed.Client):  # type: ignore[misc]
        def __del__(self) -> None:
            """Dask's own waits for ever, at exit, on a client that could not connect or close."""

    try:
        return Client(address, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"--scheduler {address}: expected an address such as tcp://HOST:8786 ({error})."
        ) from None
    except (OSError, RuntimeError) as error:
        raise BuildError(
            f"--scheduler {address}: cannot reach a Dask scheduler there ({error})."
        ) from None


def run_on_farm(
    jobs: Sequence[Job], address: str, timeout: float, local: LocalMachine
) -> Generator[Result, None, None]:
    client = _connect(address)
    try:
        farm = _Farm(client, jobs, local, timeout)
        try:
            if why := python_mismatch(scheduler_python(client, _ANSWER_SECONDS)):
                raise BuildError(f"--scheduler {address}: {why}. Start it with the same Python.")
            yield from farm.results()
        except Exception as error:
            if isinstance(error, (OSError, CancelledError)) or client.status != "running":
                raise BuildError(
                    f"--scheduler {address}: the connection was lost. Finished variants are in "
                    "the cache; build again to go on."
                ) from None
            raise
        finally:
            farm.stop()
    finally:
        with contextlib.suppress(Exception):
            bounded(lambda: client.close(timeout=_CLOSE_SECONDS), 2 * _CLOSE_SECONDS)
    yield from local.run(farm.left_over)
