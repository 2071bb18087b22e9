"""Collects the distinct calls that a bundle sees."""

import json
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

CallRecord = dict[str, Any]
MAX_DISTINCT_CALLS = 100_000


class CallLog:
    """The distinct calls so far, which kernels add to from any thread."""

    def __init__(
        self, callback: Callable[[CallRecord, bool], object] | None, misses_only: bool
    ) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._seen: dict[tuple[str, bool], None] = {}
        self.misses_only = misses_only
        self.overflowed = False

    def add(self, call: CallRecord, covered: bool) -> None:
        key = (json.dumps(call), covered)
        with self._lock:
            if key in self._seen or (covered and self.misses_only):
                return
            if len(self._seen) < MAX_DISTINCT_CALLS:
                self._seen[key] = None
            else:
                self.overflowed = True
        if self._callback:
            try:
                self._callback(call, covered)
            except Exception as error:  # The kernel is launched: a retry would run it twice.
                warnings.warn(f"A recorder's callback raised {error!r}.", RuntimeWarning, 2)

    def lines(self, misses_only: bool) -> list[str]:
        with self._lock:
            lines = [line for line, covered in self._seen if not (covered and misses_only)]
        return list(dict.fromkeys(lines))


class Recorder:
    """Made by `Bundle.record`. As a context manager, it stops on leaving."""

    def __init__(self, log: CallLog, on_stop: Callable[[CallLog], None]) -> None:
        self._log = log
        self._on_stop = on_stop

    @property
    def overflowed(self) -> bool:
        return self._log.overflowed

    @property
    def calls(self) -> list[CallRecord]:
        """Each distinct call so far, misses included."""
        return [json.loads(line) for line in self._log.lines(misses_only=False)]

    @property
    def misses(self) -> list[CallRecord]:
        return [json.loads(line) for line in self._log.lines(misses_only=True)]

    def dumps(self, *, misses_only: bool = False) -> str:
        """The text of a file of calls."""
        return "".join(f"{line}\n" for line in self._log.lines(misses_only))

    def stop(self) -> None:
        self._on_stop(self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
