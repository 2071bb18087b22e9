"""Hands jobs to workers, so that each worker is kept for as long as it can be used."""

import collections
from collections.abc import Hashable, Iterable

from .._spec.jobs import Job
from .process import worker_key


class JobQueue:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self._waiting: dict[Hashable, collections.deque[Job]] = {}
        for job in jobs:
            self.put(job)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, job: Job) -> None:
        self._waiting.setdefault(worker_key(job), collections.deque()).append(job)

    def take(self, key: Hashable | None, others: Iterable[Hashable]) -> Job:
        """Starting a worker costs seconds, so one stays with its key while any of it is left.

        After that it gets what the fewest of the `others` are serving.
        """
        if key not in self._waiting:
            serving = collections.Counter(others)
            key = min(self._waiting, key=lambda k: (serving[k], -len(self._waiting[k])))
        job = self._waiting[key].popleft()
        if not self._waiting[key]:
            del self._waiting[key]
        return job

    def clear(self) -> None:
        self._waiting.clear()
