"""A callable kernel."""

from __future__ import annotations

from typing import Any, NoReturn

from ._arguments.binding import usage
from ._cuda.router import Router, gpu_for
from ._cuda.settings import Settings
from ._dispatch.dispatcher import Dispatcher
from ._errors import Error
from ._formats.interpreter import Launch
from ._records import Record
from ._variant import Variant, public_variant


class Explanation(Record):
    """What a call would do."""

    variant: Variant
    launches: list[Launch]


class Kernel(Router):
    """One kernel of a bundle. Call it as a function; get one with `bundle[name]`."""

    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        super().__init__(dispatcher, settings)
        self._narrowed: dict[str, Kernel] = {}

    @property
    def name(self) -> str:
        return self._dispatcher.family.name

    @property
    def variants(self) -> list[Variant]:
        return list(map(public_variant, self._dispatcher.variants()))

    def select(self, /, **axes: Any) -> Kernel:
        """The same kernel, narrowed to the variants with these axis values."""
        key = repr(axes)
        if key not in self._narrowed:
            self._narrowed.setdefault(key, Kernel(self._dispatcher.narrowed(axes), self._settings))
        return self._narrowed[key]

    def preload(self, device: int | None = None) -> None:
        """Loads every selected variant that runs on the device, by default the current one."""
        from ._cuda.loading import preload

        preload([self._dispatcher], device, all_required=True)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Makes a call's checks and evaluates its plan. With `device=` described, needs no GPU."""
        call = self._dispatcher.read(args, kwargs)
        call.refuse_gradients()
        variant, launches = self._dispatcher.decide(call, gpu_for(call))
        if not self._settings.uses_pdl(call):
            for launch in launches:
                launch.attributes.pop("pdl", None)
        return Explanation(public_variant(variant), launches)

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self  # It has no state of a caller's, and a model that holds one may be copied.

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error(f"{self.name}: a kernel cannot be pickled. Load the bundle in each process.")

    def __repr__(self) -> str:
        family, selection = self._dispatcher.family, self._dispatcher.selection
        chosen = "".join(f" {axis}={value}" for axis, value in selection.items())
        return f"<Kernel {usage(self.name, family.interface.arguments)}{chosen}>"


def dispatcher_of(kernel: Kernel) -> Dispatcher:
    """How the front ends and the commands get at what is behind a kernel."""
    return kernel._dispatcher


def settings_of(kernel: Kernel) -> Settings:
    return kernel._settings
