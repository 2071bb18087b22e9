"""Merges results into a tuning table, the one file that the runtime ever writes."""

import contextlib
import fcntl
import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from .._dispatch.dispatcher import Dispatcher
from .._errors import BundleError
from .._formats.family import Family, StoredVariant
from .._formats.rejections import (
    Names,
    distinct,
    lasting_names,
    lift,
    rejections_in,
    variants_to_lift,
    with_right_winners,
)
from .._formats.tuning_table import (
    Rejection,
    Table,
    Winner,
    encode_table,
    fresh_and_stale,
    load_table,
)
from .measure import Measurement, describe

_REASON_LENGTH = 400


def _read(path: Path) -> Table:
    return load_table(path) if path.exists() and path.stat().st_size else Table()


def check_table(path: str | os.PathLike[str]) -> Path:
    """Fails before the measuring, where the table could not be written after it."""
    try:
        real = Path(path).resolve()
        _read(real)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise BundleError(f"Cannot use {path!r} as a tuning table: {error}.") from None
    if real.exists() and not real.is_file():
        raise BundleError(f"Cannot write the tuning table {path}: it is not a plain file.")
    if not (real.parent.is_dir() and os.access(real.parent, os.W_OK)):
        raise BundleError(
            f"Cannot write the tuning table {path}: {real.parent} is not a writable folder."
        )
    return real


def _update(path: Path, change: Callable[[Table], Table]) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with contextlib.ExitStack() as cleanup:
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            with contextlib.suppress(OSError):  # Other GPUs may be tuning into the same table.
                fcntl.flock(folder, fcntl.LOCK_EX)
            old = _read(path)
            if (new := change(old)) != old:
                cleanup.callback(partial.unlink, missing_ok=True)
                partial.write_bytes(encode_table(*new))
                partial.replace(path)
    except OSError as error:
        raise BundleError(f"Cannot write the tuning table {path}: {error.strerror}.") from None


def _names(families: Iterable[Family]) -> Names:
    variants = (variant for family in families for variant in family.variants())
    return lasting_names((v.family.name, v.entry, v.read_files) for v in variants)


def _shipped(kernel: Dispatcher) -> list[Rejection]:
    return kernel.tuning.rejections if kernel.tuning else []


def lift_rejections(
    path: Path, kernels: Sequence[Dispatcher], prefixes: Sequence[str]
) -> set[tuple[str, str]]:
    """Takes rejections out of the table, and gives their variants as (kernel, hash)."""
    if not prefixes:
        return set()
    known = [*rejections_in(_read(path)), *_shipped(kernels[0])]
    variants = variants_to_lift(prefixes, known, _names(kernel.family for kernel in kernels))
    _update(path, lambda table: lift(table, variants))
    return variants


class Ledger:
    """One kernel's records in a table, and the rejections that it was loaded with."""

    def __init__(
        self, path: Path, kernel: Dispatcher, lifted: Collection[tuple[str, str]] = ()
    ) -> None:
        self._path, self._family = path, kernel.family
        self._names = _names([kernel.family])
        known = distinct([*rejections_in(_read(path)), *_shipped(kernel)], self._names)
        self._known = {r[:3]: r for r in known if (r.kernel, r.variant) not in lifted}

    def _key(self, variant: StoredVariant, gpu: str) -> tuple[str, str, str]:
        return self._family.name, gpu, self._names[self._family.name, variant.hash]

    def is_rejected(self, variant: StoredVariant, gpu: str) -> bool:
        return self._key(variant, gpu) in self._known

    def reject(self, result: Measurement) -> None:
        """Writes at once, so that a run which fails later loses no rejection."""
        count = len(self._known)
        for variant, why in result.rejected.items():
            words = f"{describe(result)}: {why}"[:_REASON_LENGTH]
            reason = "".join(letter if letter.isprintable() else " " for letter in words)
            key = self._key(variant, result.gpu)
            self._known.setdefault(key, Rejection(*key, reason))
        if len(self._known) > count:
            _update(self._path, lambda table: table._replace(rejected=self._rejected(table)))

    def _rejected(self, table: Table) -> tuple[Rejection, ...]:
        """All are listed, so that none goes with the entry that implied it."""
        ours = (r for r in self._known.values() if r.kernel == self._family.name)
        return tuple(distinct([*rejections_in(table), *ours], self._names))

    def _merged(self, table: Table, results: Sequence[Measurement]) -> Table:
        kernel, variants = self._family.name, self._family.variants()
        rival_keys = {variant.hash: variant.rival_key for variant in variants}
        wrong = {(result.gpu, variant.hash) for result in results for variant in result.rejected}
        gpus = {result.gpu for result in results}
        new = []
        for result in results:
            if result.winner:
                times = {v.hash: round(time, 3) for v, time in result.microseconds.items()}
                times |= {
                    v.hash: math.inf for v in result.variants if (result.gpu, v.hash) in wrong
                }
                new.append(Winner(kernel, result.gpu, result.winner.hash, result.sizes, times))
        others: list[Winner] = []
        remeasured: list[Winner] = []
        for entry in table.entries:
            (remeasured if entry.kernel == kernel and entry.gpu in gpus else others).append(entry)
        fresh, _ = fresh_and_stale(remeasured, ((kernel, v.entry) for v in variants))
        rejected = self._rejected(table)
        ours = {
            (entry.gpu, rival_keys[entry.variant], *sorted(entry.sizes.items())): entry
            for entry in with_right_winners((*fresh, *new), rejected, self._names)
            if entry.variant in rival_keys
        }
        return Table(tuple(sorted([*others, *ours.values()], key=lambda e: e[:2])), rejected)

    def record(self, results: Sequence[Measurement]) -> None:
        """Replaces what was measured again, and drops this kernel's stale entries for this GPU."""
        if results:
            _update(self._path, lambda table: self._merged(table, results))
