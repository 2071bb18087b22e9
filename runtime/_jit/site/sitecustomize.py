"""Python runs this at its start, in every process under `cubinet capture` or `cubinet run`."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _load(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if os.environ.get("CUBINET_JIT"):
        # By its path, since Cubinet need not be on the application's search path.
        root = here.rsplit("/", 3)[0]
        _load(importlib.machinery.PathFinder.find_spec("cubinet", [root]))
        importlib.import_module("cubinet._runtime._jit.startup").resume()
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this hides


_start()
