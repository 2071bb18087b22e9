"""Runs jobs on this machine's cores, keeping each worker for as long as it can be used."""

import collections
import queue
import threading
from collections.abc import Generator, Hashable, Sequence
from pathlib import Path

from .._spec.jobs import Job
from .outcome import Failure, Product
from .process import WorkerProcess, worker_key

Result = tuple[Job, Product | Failure]


class _Pool:
    def __init__(self, jobs: Sequence[Job], size: int, timeout: float, memo: Path | None) -> None:
        self._timeout = timeout
        self._memo = memo
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, collections.deque[Job]] = {}
        for job in jobs:
            self._waiting.setdefault(worker_key(job), collections.deque()).append(job)
        self._workers: set[WorkerProcess] = set()
        self.results: queue.Queue[Result | BaseException] = queue.Queue()
        self._threads = [threading.Thread(target=self._serve) for _ in range(min(size, len(jobs)))]
        for thread in self._threads:
            thread.start()

    def _take(self, worker: WorkerProcess | None) -> tuple[Job, WorkerProcess] | None:
        """Starting a worker costs seconds, so a thread stays with its kind while any is left."""
        with self._lock:
            if not self._waiting:
                return None
            if worker is None or not worker.usable or worker.key not in self._waiting:
                self._workers.discard(worker)
                serving = collections.Counter(other.key for other in self._workers)
                key = min(self._waiting, key=lambda k: (serving[k], -len(self._waiting[k])))
                worker = WorkerProcess(self._waiting[key][0], self._memo)
                self._workers.add(worker)
            job = self._waiting[worker.key].popleft()
            if not self._waiting[worker.key]:
                del self._waiting[worker.key]
            return job, worker

    def _serve(self) -> None:
        worker = None
        try:
            while taken := self._take(worker):
                if worker and worker is not taken[1]:
                    worker.close()
                job, worker = taken
                self.results.put((job, worker.build(job, self._timeout)))
        except BaseException as error:
            self.results.put(error)
        finally:
            if worker:
                worker.close()

    def stop(self) -> None:
        with self._lock:
            self._waiting.clear()
            for worker in self._workers:
                worker.kill()
        for thread in self._threads:
            thread.join()


def run_locally(
    jobs: Sequence[Job], size: int, timeout: float, memo: Path | None
) -> Generator[Result, None, None]:
    pool = _Pool(jobs, size, timeout, memo)
    try:
        for _ in jobs:
            if isinstance(result := pool.results.get(), BaseException):
                raise result
            yield result
    finally:
        pool.stop()
