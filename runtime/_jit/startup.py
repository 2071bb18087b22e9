"""Turns capture or replay on, in this process and in those that it starts.

It does not import the DSL. The hook goes in once the application has.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from .._errors import UsageError
from .._formats.store import open_store

RECORDS = ".captured"  # in a folder of specs: compiles that are not yet specs
# The libraries' own disk caches would hide a compile.
CACHE_SWITCHES = {
    "QUACK_CACHE_ENABLED": "0",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "FLASHINFER_CUTE_DSL_DISABLE_CACHE": "1",
    "B12X_COMPILE_DISK_CACHE": "0",
    "MM_SPARSE_ATTN_AOT_DISABLE": "1",
    "SGLANG_CUTE_AOT_CACHE_DIR": "",
}
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


class Mode(NamedTuple):
    records: str | None = None  # where compiles are written down
    bundle: str | None = None
    strict: bool = False
    verify: bool = False


def environment_for(mode: Mode) -> dict[str, str]:
    """The variables that give every new Python process this mode."""
    if mode.bundle:
        open_store(mode.bundle)
    if mode.records:
        try:
            os.makedirs(os.path.join(mode.records, RECORDS), exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"{mode.records}: expected a folder to write specs to: {error.strerror}."
            ) from None
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry != _SITE]
    search = ":".join([_SITE, *others]) if any(others) else _SITE
    return {**CACHE_SWITCHES, "PYTHONPATH": search, "CUBINET_JIT": json.dumps(mode)}


class _Starter:
    """Also a finder, which waits for the import of the DSL."""

    def __init__(self) -> None:
        self._mode = Mode()
        self._hook: Any = None

    def start(self, mode: Mode) -> None:
        self._mode = mode
        if "cutlass" in sys.modules:
            self._apply()
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def _apply(self) -> None:
        from .hook import Hook
        from .record import Recorder
        from .replay import Answers

        hook = self._hook = self._hook or Hook()
        records, bundle, hook.strict, hook.verify = self._mode
        hook.recorder = Recorder(records) if records else None
        hook.answers = Answers(bundle) if bundle else None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "cutlass":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:  # A program may look for the DSL long before it imports it.
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self._apply()

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


_starter = _Starter()


def start(mode: Mode) -> None:
    os.environ.update(environment_for(mode))
    _starter.start(mode)


def resume() -> None:
    """In a process that `cubinet capture`, `cubinet run` or a hooked program started."""
    if text := os.environ.get("CUBINET_JIT"):
        _starter.start(Mode(*json.loads(text)))
