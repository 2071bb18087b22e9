"""What the kernels of one opened bundle share."""

import os
import threading
from collections.abc import Sequence

from ._errors import Error
from ._extension import choose_evaluator
from ._recorder import Recorder
from ._tuning import Preferences, Winner

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
# Bits of `Settings.detours`, which native/launcher.h repeats.
ALL_CALLS, MISSES = 1, 2


def _pdl_from_environment() -> bool:
    text = os.environ.get("CUBINET_PDL") or "1"
    if text.lower() not in _SWITCH:
        raise Error(f"CUBINET_PDL: expected 0 or 1, got {text!r}.")
    return _SWITCH[text.lower()]


class Settings:
    def __init__(self, evaluator: str | None, pdl: bool | None) -> None:
        if pdl is not None and type(pdl) is not bool:
            raise Error(f"pdl: expected True or False, got {pdl!r}.")
        self.evaluator = choose_evaluator(evaluator)
        self.pdl = _pdl_from_environment() if pdl is None else pdl
        self.recorders: tuple[Recorder, ...] = ()
        self.detours = bytearray(1)  # which calls the native launcher must hand to Python
        self._lock = threading.Lock()
        self._preferences: dict[tuple[str, str | None], Preferences] = {}
        self._update_detours()

    def follow(self, fresh: Sequence[Winner], stale: Sequence[Winner] = ()) -> None:
        groups: dict[tuple[str, str], tuple[list[Winner], list[Winner]]] = {}
        for side, winners in enumerate((fresh, stale)):
            for winner in winners:
                groups.setdefault((winner.kernel, winner.gpu), ([], []))[side].append(winner)
        self._preferences = {key: Preferences(*group) for key, group in groups.items()}

    def preferences(self, kernel: str, gpu: str | None) -> Preferences | None:
        return self._preferences.get((kernel, gpu))

    def add_recorder(self, recorder: Recorder) -> None:
        with self._lock:
            self.recorders += (recorder,)
            self._update_detours()

    def remove_recorder(self, recorder: Recorder) -> None:
        with self._lock:
            self.recorders = tuple(other for other in self.recorders if other is not recorder)
            self._update_detours()

    def _update_detours(self) -> None:
        all_calls = self.evaluator == "python" or any(not r._misses_only for r in self.recorders)
        self.detours[0] = (ALL_CALLS if all_calls else 0) | (MISSES if self.recorders else 0)
