"""Runs jobs on this machine's cores, keeping each worker for as long as it can be used."""

import contextlib
import queue
import threading
from collections.abc import Generator, Sequence
from pathlib import Path

from .._spec.jobs import Job
from .job_queue import JobQueue
from .outcome import Failure, Product
from .process import WorkerProcess, worker_key

_WAKE_SECONDS = 0.2

Result = tuple[Job, Product | Failure]


class _Pool:
    def __init__(self, jobs: Sequence[Job], size: int, timeout: float, memo: Path | None) -> None:
        self._timeout = timeout
        self._memo = memo
        self._lock = threading.Lock()
        self._waiting = JobQueue(jobs)
        self._workers: set[WorkerProcess] = set()
        self._results: queue.Queue[Result | BaseException] = queue.Queue()
        self._threads = [threading.Thread(target=self._serve) for _ in range(min(size, len(jobs)))]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def _take(self, worker: WorkerProcess | None) -> tuple[Job, WorkerProcess] | None:
        with self._lock:
            if not self._waiting:
                return None
            self._workers.discard(worker)
            key = worker.key if worker and worker.usable else None
            job = self._waiting.take(key, (other.key for other in self._workers))
            if worker is None or worker_key(job) != key:
                worker = WorkerProcess(job, self._memo)
            self._workers.add(worker)
            return job, worker

    def _serve(self) -> None:
        worker = None
        try:
            while taken := self._take(worker):
                if worker and worker is not taken[1]:
                    worker.close()
                job, worker = taken
                self._results.put((job, worker.build(job, self._timeout)))
        except BaseException as error:
            self._results.put(error)
        finally:
            if worker:
                worker.close()

    def next_result(self) -> Result | BaseException:
        """A wait with no end would miss a signal that came just before it, or to another thread."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._results.get(timeout=_WAKE_SECONDS)

    def stop(self) -> None:
        with self._lock:
            self._waiting.clear()
            for worker in self._workers:
                worker.kill()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()


def run_locally(
    jobs: Sequence[Job], size: int, timeout: float, memo: Path | None
) -> Generator[Result, None, None]:
    pool = _Pool(jobs, size, timeout, memo)
    try:
        pool.start()
        for _ in jobs:
            if isinstance(result := pool.next_result(), BaseException):
                raise result
            yield result
    finally:
        pool.stop()
