"""`capture` and `replay`. Serving imports this, so it imports their machinery only on use."""

from __future__ import annotations

import os

Path = str | os.PathLike[str]


def capture(folder: Path) -> None:
    """Records every CuTe DSL compile from now on, for `cubinet build FOLDER`.

    Call it before importing the libraries, which read their cache switches as they start.
    """
    from ._jit.startup import Mode, start

    start(Mode(records=os.path.abspath(folder)))


def replay(
    bundle: Path, strict: bool = False, *, misses: Path | None = None, verify: bool = False
) -> None:
    """Answers CuTe DSL compiles from a bundle of captured specs. Call it as early as `capture`.

    With `strict` a miss raises `ReplayError`. Otherwise it compiles, and is captured in `misses`.
    With `verify` each hit is also traced, and compared.
    """
    from ._jit.startup import Mode, start

    records = None if misses is None else os.path.abspath(misses)
    start(Mode(records, os.path.abspath(bundle), strict, verify))
