"""Merges results into a tuning table, the one file that the runtime ever writes."""

import contextlib
import fcntl
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import BundleError
from .._formats.family import Family
from .._formats.tuning_table import Winner, encode_table, fresh_and_stale, load_table
from .measure import Measurement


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


def _merge(old: Iterable[Winner], family: Family, results: Sequence[Measurement]) -> list[Winner]:
    variants = family.variants()
    rival_keys = {variant.hash: variant.rival_key for variant in variants}
    wrong = {(result.gpu, variant.hash) for result in results for variant in result.rejected}
    gpus = {result.gpu for result in results}
    new = []
    for result in results:
        if result.winner:
            times = {variant.hash: round(time, 3) for variant, time in result.microseconds.items()}
            times |= {v.hash: math.inf for v in result.variants if (result.gpu, v.hash) in wrong}
            new.append(Winner(family.name, result.gpu, result.winner.hash, result.sizes, times))
    others: list[Winner] = []
    remeasured: list[Winner] = []
    ours = {}
    for entry in old:
        (remeasured if entry.kernel == family.name and entry.gpu in gpus else others).append(entry)
    fresh, _ = fresh_and_stale(remeasured, ((family.name, v.entry) for v in variants))
    for entry in (*fresh, *new):
        if (entry.gpu, entry.variant) not in wrong:
            ours[entry.gpu, rival_keys[entry.variant], *sorted(entry.sizes.items())] = entry
    return sorted([*others, *ours.values()], key=lambda entry: (entry.kernel, entry.gpu))


def update_table(path: Path, family: Family, results: Sequence[Measurement]) -> None:
    """Replaces what was measured again, and drops this kernel's stale entries for this GPU."""
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with contextlib.ExitStack() as cleanup:
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            with contextlib.suppress(OSError):  # Other GPUs may be tuning into the same table.
                fcntl.flock(folder, fcntl.LOCK_EX)
            old = _entries(path)
            if (entries := _merge(old, family, results)) != list(old):
                cleanup.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(encode_table(entries))
                partial.replace(path)
    except OSError as error:
        raise BundleError(f"Cannot write the tuning table {path}: {error.strerror}.") from None
