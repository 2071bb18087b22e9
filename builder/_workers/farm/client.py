"""Runs jobs on the workers of a Dask scheduler."""

import contextlib
import logging
import pickle
import queue
import secrets
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runtime._console import say, warn
from runtime._errors import UsageError

from ..._errors import BuildError, missing_extra
from ..._inputs.hashes import FileHashes
from ..._inputs.sources import ABSENT, changed_sources, is_installed, locate
from ..._inputs.toolchain import Toolchain
from ..._spec.jobs import Job
from ..job_queue import JobQueue
from ..outcome import Failure, Product
from ..process import worker_key
from .upload import pack

_TIDY_SECONDS = 30.0
_CLOSE_SECONDS = 2.0
_SURVEY_SECONDS = 1.0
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
        self._refused: dict[str, str] = {}
        self._running: dict[Any, _Slot] = {}
        self._ended: queue.Queue[Any] = queue.Queue()
        self._surveyed = 0.0
        self._idle_since: float | None = None

    def _submit(self, slot: _Slot, job: Job, with_sources: bool = False) -> None:
        upload = self._uploads[job.folder]
        order = pickle.dumps((job, upload.digest, upload if with_sources else None, self._timeout))
        slot.job, slot.key = job, worker_key(job)
        future = self._client.submit(
            self._work,
            *(_RELAY, self._build, repr(self._local.toolchain), order),
            key=f"cubinet-{secrets.token_hex(16)}",
            workers=[slot.address],
            allow_other_workers=True,  # If that one dies, Dask moves the job.
        )
        self._running[future] = slot
        future.add_done_callback(self._ended.put)

    def _fill_slots(self) -> None:
        if self._client.status != "running":
            raise ConnectionError
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._present, self._surveyed = self._client.nthreads(), time.monotonic()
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
                "the same packages as this machine."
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
            address, verdict, content = future.result()
        except KilledWorker:
            return job, Failure("each Dask worker that it was given to died.")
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
            return job, self._verified(job, outcome, address)
        self._refuse(address, content)
        self._waiting.put(job)
        return None

    def _verified(self, job: Job, product: Product, address: str) -> Product | Failure:
        """The cache will vouch for it as if it had been built here."""
        if changed := changed_sources(product.sources, job.folder, self._local.hashes):
            return Failure(
                f"the worker {address} compiled it from other sources than this machine has: "
                f"{', '.join(changed[:3])}. Install the same packages on both."
            )
        present = [name for name, digest in product.sources.items() if digest != ABSENT]
        own = [name for name in present if not is_installed(locate(name, job.folder) or "")]
        return product._replace(own_sources=sorted(own))

    def results(self) -> Generator[Result, None, None]:
        while self._waiting or self._running:
            self._fill_slots()
            try:
                future = self._ended.get(timeout=_SURVEY_SECONDS)
            except queue.Empty:
                continue
            if result := self._collect(future):
                yield result

    def stop(self) -> None:
        """Other builds may be using the farm, so only this one's processes are ended."""
        with contextlib.suppress(Exception):  # The workers also clear up by themselves, later.
            if self._client.status == "running":
                self._client.cancel(list(self._running))
                tidy = (self._finish, _RELAY, self._build)
                self._client.run(*tidy, on_error="ignore", callback_timeout=_TIDY_SECONDS)


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise missing_extra("farm", "--scheduler needs Dask") from None
    logging.disable(logging.ERROR)  # Dask logs, with a traceback, what it also raises.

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
            client.close(timeout=_CLOSE_SECONDS)
