"""What the kernels of one opened bundle share."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from .._arguments.binding import Call
from .._errors import Error
from .._extension import choose_evaluator
from .._formats.interpreter import MAX_CLUSTER

if TYPE_CHECKING:
    from .._arguments.recorder import CallLog

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
# Bits of `Settings.python_calls`, which native/launcher.h repeats.
ALL_CALLS, MISSES = 1, 2


def _pdl_from_environment() -> bool:
    text = os.environ.get("CUBINET_PDL") or "1"
    if text.lower() not in _SWITCH:
        raise Error(f"CUBINET_PDL: expected 0 or 1, got {text!r}.")
    return _SWITCH[text.lower()]


def cluster_cap() -> int:
    """Lets a whole GPU stand in for a slice of one."""
    text = os.environ.get("CUBINET_MAX_CLUSTER", "").strip() or str(MAX_CLUSTER)
    if text not in map(str, range(1, MAX_CLUSTER + 1)):
        raise Error(f"CUBINET_MAX_CLUSTER: expected 1 to {MAX_CLUSTER}, got {text!r}.")
    return int(text)


class Settings:
    def __init__(self, evaluator: str | None, pdl: bool | None) -> None:
        if pdl is not None and type(pdl) is not bool:
            raise Error(f"pdl: expected True or False, got {pdl!r}.")
        cluster_cap()  # A wrong value is found at load.
        self.evaluator = choose_evaluator(evaluator)
        self.pdl = _pdl_from_environment() if pdl is None else pdl
        self.call_logs: tuple[CallLog, ...] = ()
        self.python_calls = bytearray(1)  # which calls the native launcher hands to Python
        self._lock = threading.Lock()
        self._update_python_calls()

    def uses_pdl(self, call: Call) -> bool:
        return self.pdl and call.pdl

    def add_log(self, log: CallLog) -> None:
        with self._lock:
            self.call_logs += (log,)
            self._update_python_calls()

    def remove_log(self, log: CallLog) -> None:
        with self._lock:
            self.call_logs = tuple(other for other in self.call_logs if other is not log)
            self._update_python_calls()

    def _update_python_calls(self) -> None:
        logs = self.call_logs
        all_calls = self.evaluator == "python" or any(not log.misses_only for log in logs)
        self.python_calls[0] = (ALL_CALLS if all_calls else 0) | (MISSES if logs else 0)
