"""Collects the distinct calls that a bundle sees."""

import json
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

CallRecord = dict[str, Any]
MAX_DISTINCT_CALLS = 100_000
LOST_KEY = "calls_lost"  # of the last line of a file that is not whole
_VALUES_TO_KEEP = 64  # of one scalar in one kind of call, beside its least and its greatest


def _without_numbers(value: Any, numbers: list[float]) -> Any:
    if isinstance(value, list):
        return [_without_numbers(item, numbers) for item in value]
    if type(value) not in (int, float):
        return value
    numbers.append(value)
    return 0


class _Kind:
    """Stands for all the calls that differ only in scalars, and that one variant takes."""

    def __init__(self, line: str, numbers: list[float]) -> None:
        self._first = line
        self._early = [{number: line} for number in numbers]
        self._least = [(number, line) for number in numbers]
        self._greatest = self._least.copy()

    def add(self, line: str, numbers: list[float], has_room: bool) -> int:
        """How many more values it now keeps."""
        added = 0
        for index, number in enumerate(numbers):
            self._least[index] = min(self._least[index], (number, line))
            self._greatest[index] = max(self._greatest[index], (number, line))
            early = self._early[index]
            if has_room and len(early) < _VALUES_TO_KEEP and number not in early:
                early[number] = line
                added += 1
        return added

    def lines(self) -> Iterator[str]:
        yield self._first
        for early in self._early:
            yield from early.values()
        yield from (line for _, line in self._least + self._greatest)


class CallLog:
    """The distinct calls so far, which kernels add to from any thread.

    Once it is full it keeps kinds of call, so that a scalar that always changes crowds out nothing.
    """

    def __init__(
        self, callback: Callable[[CallRecord, bool], object] | None, misses_only: bool
    ) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._seen: dict[tuple[str, bool], None] = {}
        self._kinds: dict[bool, dict[str, _Kind]] = {True: {}, False: {}}  # by whether covered
        self._values = 0
        self.misses_only = misses_only
        self.lost = {True: 0, False: 0}

    def add(self, call: CallRecord, covered: bool) -> None:
        key = (json.dumps(call), covered)
        with self._lock:
            if key in self._seen or (covered and self.misses_only):
                return
            if not (is_full := len(self._seen) >= MAX_DISTINCT_CALLS):
                self._seen[key] = None
        if is_full:
            self._add_by_kind(call, *key)
        if self._callback:
            try:
                self._callback(call, covered)
            except Exception as error:  # The kernel is launched: a retry would run it twice.
                warnings.warn(f"A recorder's callback raised {error!r}.", RuntimeWarning, 2)

    def _add_by_kind(self, call: CallRecord, line: str, covered: bool) -> None:
        numbers: list[float] = []
        args = {name: _without_numbers(value, numbers) for name, value in call["args"].items()}
        outline, kinds = json.dumps({**call, "args": args}), self._kinds[covered]
        with self._lock:
            if outline in kinds:
                self._values += kinds[outline].add(line, numbers, self._values < MAX_DISTINCT_CALLS)
            elif len(kinds) < MAX_DISTINCT_CALLS:
                kinds[outline] = _Kind(line, numbers)
            else:
                self.lost[covered] += 1

    def lines(self, misses_only: bool) -> list[str]:
        with self._lock:
            lines = [line for line, covered in self._seen if not (covered and misses_only)]
            for covered in (False,) if misses_only else (True, False):
                lines += (line for kind in self._kinds[covered].values() for line in kind.lines())
        return list(dict.fromkeys(lines))


class Recorder:
    """Made by `Bundle.record`. As a context manager, it stops on leaving."""

    def __init__(self, log: CallLog, on_stop: Callable[[CallLog], None]) -> None:
        self._log = log
        self._on_stop = on_stop

    @property
    def overflowed(self) -> bool:
        """Whether calls were lost that no kept call stands for."""
        return any(self._log.lost.values())

    @property
    def calls(self) -> list[CallRecord]:
        """Each distinct call so far, misses included."""
        return [json.loads(line) for line in self._log.lines(misses_only=False)]

    @property
    def misses(self) -> list[CallRecord]:
        return [json.loads(line) for line in self._log.lines(misses_only=True)]

    def dumps(self, *, misses_only: bool = False) -> str:
        """The text of a file of calls. If any were lost, its last line says so."""
        lines, lost = self._log.lines(misses_only), self._log.lost
        if count := lost[False] + (0 if misses_only else lost[True]):
            warnings.warn(f"The recorder was full, and lost {count} calls.", RuntimeWarning, 2)
            lines.append(json.dumps({LOST_KEY: count}))
        return "".join(f"{line}\n" for line in lines)

    def stop(self) -> None:
        self._on_stop(self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
