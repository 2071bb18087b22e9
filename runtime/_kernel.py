"""A callable kernel.

The native base class takes a call whole when it has a route for it. All else comes here: first
calls, refusals, other frameworks' arrays, and every call under the Python evaluator.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ._call import Call, UnreadableArgument, usage
from ._calls import describe_call
from ._contexts import Context, current_context_id, device_holding, find_context
from ._device import describe_device
from ._dispatch import (
    Choice,
    DescribedPlace,
    Place,
    Shortlist,
    features_of,
    first_to_accept,
    shortlist,
)
from ._driver import driver, raise_if_halted
from ._errors import CallError, DeviceError, Error
from ._extension import native
from ._family import Family, Variant
from ._index import parse_feature
from ._interpreter import Encoder, Launch, encode_nothing
from ._loading import preload, runnable_targets
from ._lowering import lower
from ._miss import explain_miss
from ._selection import Selection, complete, is_selected, narrow
from ._settings import Settings

_SHORTLISTS_TO_KEEP = 256

if TYPE_CHECKING or native is None:

    class _Launcher:
        def __call__(self, /, *args: Any, **kwargs: Any) -> None:
            """Launches the kernel, or raises `runtime.Error` having launched nothing."""
            self._call_in_python(args, kwargs)

        def supports(self, /, *args: Any, **kwargs: Any) -> bool:
            """Whether a variant takes this call. It needs no stream, and launches nothing."""
            return bool(self._supports_in_python(args, kwargs))

        _configure: Callable[..., None]
        _launch: Callable[..., bool]
        _add_route: Callable[..., None]
        _call_in_python: Any
        _supports_in_python: Any

else:
    _Launcher = native.Launcher


class Explanation(NamedTuple):
    """What a call would do."""

    variant: Variant
    launches: list[Launch]


def _find_context(call: Call) -> Context:
    call.locate_arrays(device_holding)
    return find_context(call.ordinal(), call.first_address())


class Kernel(_Launcher):
    """One kernel of a bundle. Call it as a function; get one with `bundle[name]`."""

    def __init__(self, family: Family, settings: Settings, selection: Selection) -> None:
        self._family = family
        self._settings = settings
        self._selection = selection
        self._narrowed: dict[str, Kernel] = {}
        self._shortlists: dict[tuple[object, ...], Shortlist] = {}
        if native:
            arguments = family.interface.arguments
            layout = tuple((a.name, a.kind, a.optional, a.items) for a in arguments)
            self._configure(layout, settings.pdl, settings.detours)

    @property
    def name(self) -> str:
        return self._family.name

    @property
    def variants(self) -> list[Variant]:
        return [v for v in self._family.variants() if is_selected(self._selection, v)]

    def select(self, /, **axes: Any) -> "Kernel":
        """The same kernel, narrowed to the variants with these axis values."""
        key = repr(axes)
        if key not in self._narrowed:
            selection = narrow(self._family, self._selection, axes)
            self._narrowed.setdefault(key, Kernel(self._family, self._settings, selection))
        return self._narrowed[key]

    def preload(self, device: int | None = None) -> None:
        """Loads every selected variant that runs on the device, by default the current one."""
        preload([(self._family, self.variants)], device, all_required=True)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Makes a call's checks and evaluates its plan. With `device=` described, needs no GPU."""
        call = self._read(args, kwargs)
        variant, launches = self._decide(call, self._place(call))
        if not self._uses_pdl(call):
            for launch in launches:
                launch.attributes.pop("pdl", None)
        return Explanation(variant, launches)

    def __copy__(self) -> "Kernel":
        return self

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self  # It has no state of a caller's, and a model that holds one may be copied.

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error(f"{self.name}: a kernel cannot be pickled. Load the bundle in each process.")

    def __repr__(self) -> str:
        chosen = "".join(f" {axis}={value}" for axis, value in self._selection.items())
        return f"<Kernel {usage(self.name, self._family.interface.arguments)}{chosen}>"

    def _read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return Call(self.name, self._family.interface.arguments, args, kwargs)

    def _uses_pdl(self, call: Call) -> bool:
        return self._settings.pdl and call.pdl is not False

    def _place(self, call: Call) -> Place:
        if call.device is None or type(call.device) is int:
            return self._context(call)
        call.ordinal()
        return DescribedPlace(describe_device(call.device))

    def _context(self, call: Call) -> Context:
        call.ordinal()
        if not self._family.screened:
            self._screen(call)
        return _find_context(call)

    def _screen(self, call: Call) -> None:
        """Finds a bad call or a damaged file before the first driver call is made."""
        family, selection = self._family, complete(self._family, self._selection)
        choices = [
            first_to_accept(
                shortlist(family, selection, call.values, [t]).variants, call.values, None
            )
            for t in family.indexes
        ]
        if not any(choices):
            raise explain_miss(family, selection, call.values, list(family.indexes), None)
        for choice in filter(None, choices):
            _ = choice.variant._cubin
        family.screened = True

    def _shortlist(self, call: Call, place: Place) -> Shortlist:
        family, device = self._family, place.device
        key = (place, *map(features_of, call.values.values()))
        if (found := self._shortlists.get(key)) is None:
            selection = complete(family, self._selection)
            preferences = self._settings.preferences(family.name, device.name)
            targets = runnable_targets(family, place)
            found = shortlist(family, selection, call.values, targets, device, preferences)
            if len(self._shortlists) >= _SHORTLISTS_TO_KEEP:
                self._shortlists.clear()
            self._shortlists[key] = found
        return found

    def _decide(self, call: Call, place: Place, encode: Encoder = encode_nothing) -> Choice:
        variants = self._shortlist(call, place).variants
        if choice := first_to_accept(variants, call.values, place, encode):
            return choice
        family, selection = self._family, complete(self._family, self._selection)
        targets = runnable_targets(family, place)
        untuned = shortlist(family, selection, call.values, targets, place.device).variants
        if rejected := first_to_accept(untuned, call.values, place, encode):
            raise CallError(
                f"{self.name}: {rejected.variant} would take this call, but the tuning table "
                "records that it gave a wrong result. Fix it or add another, and tune again."
            )
        raise explain_miss(family, selection, call.values, targets, place, encode)

    def _call_in_python(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        raise_if_halted()
        call = self._read(args, kwargs)
        if call.device is not None and type(call.device) is not int:
            raise CallError(f"{self.name}: device: expected an ordinal, got {call.device!r}.")
        try:
            call.check_stream()
        except CallError:
            self._screen(call)  # What is wrong with the arguments matters more.
            raise
        try:
            self._launch_in(self._context(call), call)
        except (CallError, DeviceError):
            self._note(call, covered=False)
            raise
        self._note(call, covered=True)

    def _launch_in(self, context: Context, call: Call) -> None:
        stream, pdl = call.stream(context.ordinal), self._uses_pdl(call)
        if self._settings.evaluator == "native":
            plain = (tuple(call.values.values()), stream, self._route_device(call, context), pdl)
            if self._launch(*plain):
                return
            self._route(call, context, load=True)
            if self._launch(*plain):
                return
        with context.made_current():
            variant, launches = self._decide(call, context, context.encode)
            context.launch(variant, launches, stream, pdl)

    def _supports_in_python(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        complete(self._family, self._selection)
        try:
            call = self._read(args, kwargs)
            call.ordinal()
        except UnreadableArgument:
            return False
        try:
            if call.device is None or type(call.device) is int:
                covered = self._route(call, _find_context(call), load=False)
            else:
                place = DescribedPlace(describe_device(call.device))
                variants = self._shortlist(call, place).variants
                covered = first_to_accept(variants, call.values, place) is not None
        except (DeviceError, UnreadableArgument):
            covered = False
        self._note(call, covered)
        return covered

    def _route_device(self, call: Call, context: Context) -> int:
        """The device in a route's key; -1 where the thread's context alone decides."""
        ordinal = call.ordinal()
        if ordinal is None and (
            current_context_id(context.cuda) or context.cuda.call("cuDeviceGetCount") == 1
        ):
            return -1
        return context.ordinal

    def _route(self, call: Call, context: Context, load: bool) -> bool:
        """Whether a variant takes the call. Tells the native launcher how to decide its like."""
        variants, cell = self._shortlist(call, context)
        choice = first_to_accept(variants, call.values, context)
        if load and choice and choice.launches:
            context.load(choice.variant)
        if self._settings.evaluator == "native":
            tried = variants[: variants.index(choice.variant) + 1] if choice else variants
            leaves = list(call.values)
            features = {parse_feature(feature): bounds for feature, bounds in cell.items()}
            self._add_route(
                tuple(call.values.values()),
                self._route_device(call, context),
                [
                    (leaves.index(x), part, *ends)
                    for (x, part), ends in features.items()
                    if x in leaves
                ],
                int(context.handle),
                context.id,
                [lower(variant, context) for variant in tried],
                len(tried) == len(variants),
            )
        return choice is not None

    def _note(self, call: Call, covered: bool) -> None:
        if recorders := self._settings.recorders:
            arguments = self._family.interface.arguments
            record = describe_call(self.name, self._selection, arguments, call.values)
            for recorder in recorders:
                recorder._note(record, covered)

    def _launch_error(self, code: int, variant: str, done: int) -> Error:
        return driver().launch_error(code, variant, done)
