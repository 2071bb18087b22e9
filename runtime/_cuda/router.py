"""Takes the calls that the native launcher hands to Python, and gives it routes for their like.

The launcher takes a call whole when it has a route for it. All else comes here: first calls,
refusals, other frameworks' arrays, and every call under the Python evaluator.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._arguments.binding import Call, UnreadableArgument
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.evaluation import first_to_accept
from .._dispatch.gpu import DescribedGpu, Gpu
from .._dispatch.selection import complete
from .._errors import CallError, DeviceError, Error, OverlapError
from .._extension import native
from .._formats.device import describe_device
from .._formats.index import Box, parse_feature
from .contexts import Context, context_for, current_context_id
from .driver import driver, raise_if_halted
from .lowering import lower
from .settings import Settings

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


@functools.cache
def _streams() -> Any:
    """Most programs never cross streams, and do not pay for this import."""
    from . import streams

    return streams


def _route_device(call: Call, context: Context) -> int:
    """The device in a route's key; -1 where the thread's context alone decides."""
    if call.ordinal() is None and (
        current_context_id(context.cuda) or context.cuda.call("cuDeviceGetCount") == 1
    ):
        return -1
    return context.ordinal


def _cell_by_position(cell: Box, leaves: list[str]) -> list[tuple[int, int, int, int]]:
    """Each range as (the leaf's position, the feature's part, low, high)."""
    ranges = ((*parse_feature(feature), low, high) for feature, (low, high) in cell.items())
    return [(leaves.index(x), part, low, high) for x, part, low, high in ranges if x in leaves]


def gpu_for(call: Call) -> Gpu:
    if not call.describes_device:
        return context_for(call)
    call.ordinal()
    return DescribedGpu(describe_device(call.device))


class Router(_Launcher):
    """`Kernel` inherits this, since delegating a call would cost a Python frame."""

    def __init__(self, dispatcher: Dispatcher, settings: Settings) -> None:
        self._dispatcher = dispatcher
        self._settings = settings
        if native:
            arguments = dispatcher.family.interface.arguments
            layout = tuple((a.name, a.kind, a.optional, a.items) for a in arguments)
            position = {leaf: n for n, leaf in enumerate(dispatcher.family.leaf_kinds)}
            pairs = (bytes((position[a], position[b], same)) for a, b, same in dispatcher.pairs)
            self._configure(layout, b"".join(pairs), settings.pdl, settings.python_calls)

    def _call_in_python(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        raise_if_halted()
        call = self._dispatcher.read(args, kwargs, defer=True)
        call.refuse_gradients()
        if call.describes_device:
            raise CallError(f"{call.kernel}: device: expected an ordinal, got {call.device!r}.")
        stream = call.required_stream()
        if call.deferred:
            _streams().export_deferred(call, stream)
        try:
            context = context_for(call)
            if call.may_cross_streams:
                arrays, given = [array.source for array in call.arrays.values()], call.given_stream
                finish = self._order_launch(arrays, given, stream, context.ordinal, call.exports)
                self._launch_in(context, call, stream)
                finish()
            else:
                self._launch_in(context, call, stream)
        except (CallError, DeviceError):
            self._record(call, covered=False)
            raise
        call.mark_written()
        self._record(call, covered=True)

    def _launch_in(self, context: Context, call: Call, stream: int) -> None:
        pdl = self._settings.uses_pdl(call)
        if self._settings.evaluator == "native":
            plain = (tuple(call.values.values()), stream, _route_device(call, context), pdl)
            if self._launch(*plain):
                return
            self._route(call, context, load=True)
            if self._launch(*plain):
                return
        with context.made_current():
            variant, launches = self._dispatcher.decide(call, context, context.encode)
            context.launch(variant, launches, stream, pdl)

    def _supports_in_python(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        dispatcher = self._dispatcher
        complete(dispatcher.family, dispatcher.selection)  # An open axis is an error, not a "no".
        try:
            call = dispatcher.read(args, kwargs)
            call.refuse_gradients()
            call.ordinal()
        except UnreadableArgument:
            return False
        try:
            if isinstance(gpu := gpu_for(call), Context):
                covered = self._route(call, gpu, load=False)
            else:
                variants = dispatcher.shortlist(call, gpu).variants
                covered = first_to_accept(variants, call.values, gpu) is not None
            if covered:
                dispatcher.check_overlap(call)
        except (DeviceError, OverlapError, UnreadableArgument):
            covered = False
        self._record(call, covered)
        return covered

    def _route(self, call: Call, context: Context, load: bool) -> bool:
        """Whether a variant takes the call. Tells the native launcher how to decide its like."""
        variants, cell = self._dispatcher.shortlist(call, context)
        choice = first_to_accept(variants, call.values, context)
        if load and choice and choice.launches:
            context.load(choice.variant)
        if self._settings.evaluator == "native":
            tried = variants[: variants.index(choice.variant) + 1] if choice else variants
            self._add_route(
                values=tuple(call.values.values()),
                stream=call.stream() or 0,
                device=_route_device(call, context),
                cell=_cell_by_position(cell, list(call.values)),
                context=int(context.handle),
                context_id=context.id,
                candidates=[lower(variant, context) for variant in tried],
                complete=len(tried) == len(variants),
            )
        return choice is not None

    def _record(self, call: Call, covered: bool) -> None:
        if logs := self._settings.call_logs:
            from .._arguments.call_file import describe_call

            family, selection = self._dispatcher.family, self._dispatcher.selection
            record = describe_call(family.name, selection, family.interface.arguments, call.values)
            for log in logs:
                log.add(record, covered, lambda: self._variant_for(call))

    def _variant_for(self, call: Call) -> object:
        gpu = gpu_for(call)
        choice = first_to_accept(self._dispatcher.shortlist(call, gpu).variants, call.values, gpu)
        return choice and choice.variant

    def _order_launch(self, *args: Any) -> Callable[[], None]:
        finish: Callable[[], None] = _streams().order_launch(*args)
        return finish

    def _launch_error(self, code: int, variant: str, done: int) -> Error:
        return driver().launch_error(code, variant, done)
