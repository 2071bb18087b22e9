"""The native launcher, which a bare checkout lacks, and the choice of evaluator."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ._errors import Error

native: Any = None
_missing_because = ""
try:
    native = importlib.import_module("._native", __package__)
except ImportError as error:
    _missing_because = str(error)


def choose_evaluator(requested: str | None) -> str:
    choice = requested or os.environ.get("CUBINET_EVALUATOR") or "native"
    if choice not in ("native", "python"):
        where = "evaluator" if requested else "CUBINET_EVALUATOR"
        raise Error(f"{where}: expected 'native' or 'python', got {choice!r}.")
    if choice == "native" and native is None:
        raise Error(
            f"The native launcher is not built ({_missing_because}). Install cubinet with pip, or "
            "in a checkout run `pip install -e .`. To do without it, at some 50 times the host "
            "time for each call, set CUBINET_EVALUATOR=python."
        )
    return choice


def evaluator() -> str:
    """Which evaluator `load` uses unless told otherwise: "native" or "python"."""
    return choose_evaluator(None)
