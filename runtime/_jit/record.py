"""Writes down compiles as JSON, from which the builder makes specs."""

import contextlib
import ctypes
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from .._cuda.contexts import find_context
from .._errors import Error
from .._formats.device import FACTS
from .._formats.interpreter import MAX_CLUSTER
from . import dsl
from .homes import find_homes
from .key import KEY_DIGITS, Key
from .patches import dsl_functions, is_foreign
from .references import (
    MAIN,
    OWN_FOLDERS,
    code_text,
    codes_in,
    file_of,
    home_of,
    is_dsl,
    module_label,
    state_of,
)
from .startup import RECORDS
from .values import Undescribable, digest_of
from .variables import SCAN, Read, VariableReads

_REFERENCE = re.compile(r'"(?:import|call|struct)": "([\w.]+):')
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)


def call_site() -> str:
    """The module and the line that asked the DSL."""
    frame: Any = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith(OWN_FOLDERS)
        or is_dsl(str(frame.f_globals.get("__name__")))
    ):
        frame = frame.f_back
    module = module_label(str(frame.f_globals.get("__name__")))
    name = os.path.basename(frame.f_code.co_filename) if module == MAIN else module
    return f"{name}:{frame.f_lineno}"


def device_facts() -> dict[str, int]:
    try:
        device = find_context(None).device
    except Error:
        return {}
    return {name: value for name in FACTS if (value := getattr(device, name))}


def _cuda_has_started() -> bool:
    """Starting it would keep a program that forks from using the GPU in its children."""
    try:
        library = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not library.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))


def _active_clusters() -> list[int]:
    """For each size from 2. A library may cache these, so a trace does not show which it needs."""
    counts: list[int] = []
    # It fails for a size that this GPU lacks, or with no context, and the program must run on.
    with contextlib.suppress(Exception):
        info = dsl.hardware_info(find_context(None).ordinal)
        for size in range(2, MAX_CLUSTER + 1):
            counts.append(int(info.get_max_active_clusters(size)))
    return counts


def _parts(value: Any) -> list[Any]:
    """What an object holds directly."""
    if isinstance(value, list | set):
        return list(value)
    items = value if isinstance(value, dict) else state_of(value) or {}
    return [part for pair in items.items() for part in pair]


def _patching_modules() -> list[str]:
    """Those whose import changes the DSL, so that the builder must import them too."""
    homes = {module_label(home_of(each)) for _, each in dsl_functions() if is_foreign(each)}
    return sorted(name for name in homes if name != MAIN and file_of(name))


class Recorder:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.realpath(folder)
        self._variables = VariableReads()
        self._written: set[str] = set()
        self._traces: dict[str, str] = {}  # by key
        self._sources: dict[str, set[str]] = {}  # what `exec` was given, by its made-up file name
        os.makedirs(f"{self._folder}/{RECORDS}", exist_ok=True)
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "compile" and isinstance(args[0], str | bytes) and str(args[1])[:1] == "<":
            self._sources.setdefault(args[1], set()).add(os.fsdecode(args[0]))

    def _source_of(self, code: Any) -> str:
        for source in sorted(self._sources.get(code.co_filename, ())):
            with contextlib.suppress(SyntaxError):
                found = codes_in(compile(source, "source", "exec", dont_inherit=True))
                if code_text(code) in map(code_text, found):
                    return source
        raise Undescribable(f"{code.co_name} was made by `exec` before the capture began")

    def _write(self, record: dict[str, Any]) -> None:
        """Each has a file of its own, so that processes need no lock."""
        if (name := digest_of(record)[:32]) in self._written:
            return
        self._written.add(name)
        os.makedirs(folder := f"{self._folder}/{RECORDS}", exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".tmp", delete=False) as file:
            json.dump(record, file)
        os.chmod(file.name, 0o644)
        os.replace(file.name, f"{folder}/{name}.json")

    def refuse(self, label: str, reason: object) -> None:
        self._write({"site": call_site(), "label": label, "reason": str(reason)})

    def record(self, key: Key, function: Any, run: Callable[[], Any]) -> Any:
        """Gives what `run`, the real compile or call, gives."""
        before = list(map(_parts, key.values.mutable))
        is_direct, result = key.description["direct"], None
        with dsl.trace_hashes(function) as hashes, self._variables.collected() as read:
            try:
                result = run()
            finally:
                # A direct call also launches, which fails where there is no GPU.
                if hashes and (is_direct or result is not None):
                    after = map(_parts, key.values.mutable)
                    pairs = enumerate(zip(before, after, strict=True))
                    changed = [n for n, (a, b) in pairs if list(map(id, a)) != list(map(id, b))]
                    if is_direct and (changed or result is not None):
                        reason = "it is called directly, and returns a value or changes its object"
                        self.refuse(key.label, reason)
                    else:
                        self._keep(key, hashes[-1], changed, set(read))
        return result

    def _keep(self, key: Key, trace: str, changed: list[int], read: set[Read]) -> None:
        try:
            if key.digest not in self._traces:
                self._traces[key.digest] = trace
                self._write(self._record(key, trace, changed, read))
            elif self._traces[key.digest] != trace:
                raise Undescribable("an earlier compile with equal arguments had another trace")
        except Undescribable as reason:
            self.refuse(key.label, reason)

    def _record(self, key: Key, trace: str, changed: list[int], read: set[Read]) -> dict[str, Any]:
        patching = _patching_modules()
        modules = sorted({*_REFERENCE.findall(json.dumps(key.description)), *patching})
        packages = {module.partition(".")[0] for module in modules} - {MAIN}
        for module, reads in list(self._variables.on_import.items()):
            if module.partition(".")[0] in packages:
                read |= reads
        # A spec is shared, so it gets only what the kernel's own packages ask for by name.
        readers = {r for r, _ in read if r.partition(".")[0] in {MAIN, *packages}}
        readers -= {reader for reader, name in read if name == SCAN}
        names = {name for reader, name in read if reader in readers and name in os.environ}
        label = re.sub(r"\W", "_", key.label, flags=re.ASCII).strip("_")[:60] or "kernel"
        return {
            "site": "the DSL's HardwareInfo" if key.is_probe else call_site(),
            "label": key.label,
            "name": f"{label}_{key.digest[:KEY_DIGITS]}",
            "description": key.description,
            "trace": trace,
            "dsl": dsl.VERSION,
            "changed": changed,
            "imports": patching,
            **find_homes(modules, self._folder)._asdict(),
            "sources": {name: self._source_of(c) for name, c in key.values.generated.items()},
            "env": {name: os.environ[name] for name in sorted(names) if not _SECRET.search(name)},
            "device": (facts := device_facts() if _cuda_has_started() else {}),
            "clusters": _active_clusters() if facts and not key.is_probe else [],
        }
