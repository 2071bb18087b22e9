"""Merges results into a tuning table, the one file that the runtime ever writes."""

import contextlib
import fcntl
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import BundleError
from .._kernel import Kernel
from .._tuning import Winner, encode_table, load_table
from .cases import computation
from .contest import Result


def _entries(path: Path) -> tuple[Winner, ...]:
    return load_table(path).entries if path.exists() and path.stat().st_size else ()


def check_table(path: str | os.PathLike[str]) -> Path:
    """Fails before the measuring, where the table could not be written after it."""
    try:
        real = Path(path).resolve()
        _entries(real)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise BundleError(f"Cannot use {path!r} as a tuning table: {error}.") from None
    if real.exists() and not real.is_file():
        raise BundleError(f"Cannot write the tuning table {path}: it is not a plain file.")
    if not (real.parent.is_dir() and os.access(real.parent, os.W_OK)):
        raise BundleError(
            f"Cannot write the tuning table {path}: {real.parent} is not a writable folder."
        )
    return real


def _merge(old: Iterable[Winner], kernel: Kernel, results: Sequence[Result]) -> list[Winner]:
    computations = {variant.hash: computation(variant) for variant in kernel._family.variants()}
    wrong = {(result.gpu, variant.hash) for result in results for variant in result.rejected}
    gpus = {result.gpu for result in results}
    new = []
    for result in results:
        if result.winner:
            times = {variant.hash: round(time, 3) for variant, time in result.microseconds.items()}
            times |= {v.hash: math.inf for v in result.variants if (result.gpu, v.hash) in wrong}
            new.append(Winner(kernel.name, result.gpu, result.winner.hash, result.sizes, times))
    others, ours = [], {}
    for entry in (*old, *new):
        if entry.kernel != kernel.name or entry.gpu not in gpus:
            others.append(entry)
        elif entry.variant in computations and (entry.gpu, entry.variant) not in wrong:
            ours[entry.gpu, computations[entry.variant], *sorted(entry.sizes.items())] = entry
    return sorted([*others, *ours.values()], key=lambda entry: (entry.kernel, entry.gpu))


def update_table(path: Path, kernel: Kernel, results: Sequence[Result]) -> None:
    """Replaces what was measured again, and drops this kernel's stale entries for this GPU."""
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with contextlib.ExitStack() as cleanup:
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            with contextlib.suppress(OSError):  # Other GPUs may be tuning into the same table.
                fcntl.flock(folder, fcntl.LOCK_EX)
            old = _entries(path)
            if (entries := _merge(old, kernel, results)) != list(old):
                cleanup.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(encode_table(entries))
                partial.replace(path)
    except OSError as error:
        raise BundleError(f"Cannot write the tuning table {path}: {error.strerror}.") from None
