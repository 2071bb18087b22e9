"""Opens bundles.

Imports are most of the start-up, so what a first launch can do without is imported on use.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from ._cuda.settings import Settings
from ._dispatch.dispatcher import Dispatcher
from ._errors import BundleError, UnknownKernelError, did_you_mean, listed
from ._formats.family import Family
from ._formats.store import SHARD_KEY, Store, open_store
from ._kernel import Kernel, dispatcher_of

if TYPE_CHECKING:
    from ._arguments.recorder import CallRecord, Recorder
    from ._dispatch.preferences import Tuning

Path = str | os.PathLike[str]


class Bundle(Mapping[str, Kernel]):
    """A mapping from names to kernels. Get one with `load` or `load_package`."""

    def __init__(
        self,
        store: Store,
        digest: str | None = None,
        tuning: Path | None = None,
        pdl: bool | None = None,
        evaluator: str | None = None,
    ) -> None:
        self._store = store
        if digest is not None and store.digest != _spelt_in_full(digest):
            raise BundleError(
                f"The bundle in {store.roots[0]} is not the pinned one: expected the digest "
                f"{digest}, found {store.digest}. Deploy the right bundle, or update the pin."
            )
        if SHARD_KEY in store.manifest.provenance:
            raise BundleError(
                f"{store.roots[0]}: expected a whole bundle, found one shard of a build. Join the "
                "shards with `cubinet merge`."
            )
        self._settings = Settings(evaluator, pdl)
        self._families: dict[str, Family] = {}
        self._kernels: dict[str, Kernel] = {}
        self._tuning: Tuning | None = None
        if tuning is not None or store.manifest.tuning:
            self._tuning = self._follow(tuning)

    def _family(self, name: str) -> Family:
        return self._families.get(name) or self._families.setdefault(
            name, Family(self._store, name)
        )

    def _follow(self, source: Path | None) -> Tuning:
        from ._dispatch.preferences import Tuning
        from ._formats.rejections import distinct, rejections_in
        from ._formats.shipped_table import ShippedTable
        from ._formats.timings import arrange, by_kernel_and_gpu
        from ._formats.tuning_table import fresh_and_stale, load_table

        shipped = ShippedTable(self._store)
        if source is None:
            # The builder ships no stale entry, so the variants need not all be read to check.
            return Tuning(shipped.timings, shipped.rejections)
        table = load_table(source)
        winners = table.entries
        names = filter(self.__contains__, {winner.kernel for winner in winners})
        variants = [(name, v.entry) for name in names for v in self._family(name).variants()]
        fresh, stale = fresh_and_stale(winners, variants)
        if stale:
            warnings.warn(
                f"{len(stale)} of the {len(winners)} tuning entries in {source} are stale "
                f"and not used: the bundle no longer has their variants of "
                f"{listed(dict.fromkeys(w.kernel for w in stale))}. "
                "Run `cubinet tune` again.",
                RuntimeWarning,
                stacklevel=4,
            )
        groups = by_kernel_and_gpu(fresh)
        return Tuning(
            lambda *key: arrange(groups[key]) if key in groups else None,
            distinct([*rejections_in(table), *shipped.rejections]),
        )

    @property
    def digest(self) -> str:
        """`sha256:...`, which names the whole bundle."""
        return self._store.digest

    @property
    def evaluator(self) -> str:
        """Which evaluator its kernels use: "native" or "python"."""
        return self._settings.evaluator

    def preload(self, device: int | None = None) -> None:
        """Loads every variant that runs on the device, by default the current one."""
        from ._cuda.loading import preload

        preload(list(map(dispatcher_of, self.values())), device, all_required=False)

    def record(
        self,
        callback: Callable[[CallRecord, bool], object] | None = None,
        *,
        misses_only: bool = False,
    ) -> Recorder:
        """Starts recording. `callback(call, covered)` hears of each distinct call once."""
        from ._arguments.recorder import CallLog, Recorder

        log = CallLog(callback, misses_only)
        self._settings.add_log(log)
        return Recorder(log, self._settings.remove_log)

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str) or name not in self._kernels:
            if name not in self:
                raise UnknownKernelError(
                    f"The bundle in {self._store.roots[0]} has no kernel {name!r}; it has "
                    f"{listed(self)}.{did_you_mean(name, self)}"
                )
            dispatcher = Dispatcher(self._family(name), {}, self._tuning)
            self._kernels.setdefault(name, Kernel(dispatcher, self._settings))
        return self._kernels[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._store.manifest.kernels

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.manifest.kernels)

    def __len__(self) -> int:
        return len(self._store.manifest.kernels)

    def __deepcopy__(self, memo: object) -> Bundle:
        return self

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Bundle {self._store.roots[0]}: {listed(self)}>"


def _spelt_in_full(digest: str) -> str:
    return "sha256:" + str(digest).strip().lower().removeprefix("sha256:")


def load(
    path: Path,
    *,
    digest: str | None = None,
    tuning: Path | None = None,
    pdl: bool | None = None,
    evaluator: str | None = None,
) -> Bundle:
    """Opens the bundle in a folder. It reads the manifest, and makes no driver call.

    `digest` refuses any other bundle. `tuning` is a table to follow in place of the bundle's own,
    whose rejections still hold. `pdl=False` launches without programmatic dependent launch.
    """
    return Bundle(open_store(path), digest, tuning, pdl, evaluator)


def load_package(
    name: str,
    *,
    digest: str | None = None,
    tuning: Path | None = None,
    pdl: bool | None = None,
    evaluator: str | None = None,
) -> Bundle:
    """Like `load`, for a bundle that pip installed. Its wheels for several targets load as one."""
    from ._formats.wheels import open_package

    return Bundle(open_package(name), digest, tuning, pdl, evaluator)
