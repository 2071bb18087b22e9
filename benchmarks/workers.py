"""Processes that compile many peers at once, and then take turns to time them on a quiet GPU."""

import gc
import multiprocessing
import os
import queue
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

Case = TypeVar("Case", bound=Hashable)
Found = TypeVar("Found")
JOBS = min(os.cpu_count() or 1, 12)  # Each takes some of the GPU's memory.

_prepared: dict[Hashable, Callable[[], Any]] = {}


def _prepare(prepare: Callable[[Case], Callable[[], Any]], case: Case) -> None:
    torch._dynamo.config.recompile_limit = 1 << 16
    torch._dynamo.config.accumulated_recompile_limit = 1 << 16
    _prepared[case] = prepare(case)
    gc.collect()
    gc.freeze()  # The compiler leaves so many objects that each later collection would be slow.
    torch.cuda.empty_cache()


def _measure(case: Hashable) -> Any:
    found = _prepared.pop(case)()
    gc.collect()
    torch.cuda.empty_cache()
    return found


class Workers(ExitStack):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
        for _ in range(count):
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._idle.put(self.enter_context(worker))
        self._threads = self.enter_context(ThreadPoolExecutor(count))

    def prepare(
        self, prepare: Callable[[Case], Callable[[], Found]], cases: Sequence[Case]
    ) -> dict[Case, Callable[[], Found]]:
        """`prepare` compiles a case, and gives what measures it. That can then be called once."""

        def on_a_worker(case: Case) -> Callable[[], Found]:
            worker = self._idle.get()
            try:
                worker.submit(_prepare, prepare, case).result()
            finally:
                self._idle.put(worker)
            return lambda: worker.submit(_measure, case).result()

        return dict(zip(cases, self._threads.map(on_a_worker, cases), strict=True))
