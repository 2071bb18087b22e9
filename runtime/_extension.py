"""The native launcher, where it was built, and the choice of evaluator."""

import importlib
import os
from typing import Any

from ._errors import Error

native: Any = None
missing_because = ""
try:
    native = importlib.import_module("._native", __package__)
except ImportError as error:
    missing_because = str(error)


def choose_evaluator(requested: str | None) -> str:
    choice = requested or os.environ.get("CUBINET_EVALUATOR") or ("native" if native else "python")
    if choice not in ("native", "python"):
        where = "evaluator" if requested else "CUBINET_EVALUATOR"
        raise Error(f"{where}: expected 'native' or 'python', got {choice!r}.")
    if choice == "native" and native is None:
        raise Error(
            f"The native evaluator is not installed ({missing_because}). "
            "Reinstall cubinet where a C compiler and the Python headers are present."
        )
    return choice


def evaluator() -> str:
    """Which evaluator `load` uses unless told otherwise: "native" or "python"."""
    return choose_evaluator(None)
