"""Takes the calls that the native launcher hands to Python, and gives it routes for their like.

The launcher takes a call whole when it has a route for it. All else comes here: first calls,
refusals, other frameworks' arrays, and every call under the Python evaluator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._arguments.binding import Call, UnreadableArgument
from .._arguments.folding import trailing_axes
from .._arguments.frameworks import framework_of
from .._arguments.tensor import Values
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.evaluation import first_to_accept
from .._dispatch.gpu import DescribedGpu, Gpu
from .._dispatch.search import intersection
from .._dispatch.selection import complete
from .._errors import CallError, DeviceError, Error, OverlapError, UnknownOutput
from .._extension import native
from .._formats.device import describe_device
from .._formats.dtypes import BY_NUMBER
from .._formats.index import Box, parse_feature
from .contexts import Context, context_for, current_context_id
from .driver import driver, raise_if_halted
from .lowering import lower, lower_outputs
from .settings import Settings

if TYPE_CHECKING or native is None:

    class _Launcher:
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            """Launches and returns what it allocated, or raises having launched nothing."""
            return self._call_in_python(args, kwargs)

        def supports(self, /, *args: Any, **kwargs: Any) -> bool:
            """Whether a variant takes this call. It needs no stream, and launches nothing."""
            return bool(self._supports_in_python(args, kwargs))

        def _as_operator(self, shortcut: Any, /, *args: Any, **kwargs: Any) -> Any:
            return shortcut.otherwise(*args, **kwargs)

        _launch: Callable[..., bool]
        _configure: Callable[..., None]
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
            leading = (
                bytes((position[leaf], trailing, number))
                for number, group in enumerate(trailing_axes(dispatcher.family.interface))
                for leaf, trailing in group.items()
            )
            tables = b"".join(pairs), b"".join(leading)
            self._configure(layout, *tables, settings.pdl, settings.python_calls)

    def _call_in_python(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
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
            self._supply_outputs(call, context)
            if call.to_allocate:  # A call that is refused allocates nothing.
                self._dispatcher.decide(call, context)
            finish = None
            if call.may_cross_streams:
                arrays, given = [array.source for array in call.arrays.values()], call.given_stream
                finish = self._order_launch(arrays, given, stream, context.ordinal, call.exports)
            # Only now is the stream in any graph that it will join, whose memory the outputs need.
            result = call.allocate(context.ordinal, stream) if call.to_allocate else None
            self._launch_in(context, call, stream)
            if finish:
                finish()
        except (CallError, DeviceError):
            self._record(call, covered=False)
            raise
        call.mark_written()
        self._record(call, covered=True)
        return result

    def _supply_outputs(self, call: Call, context: Context) -> None:
        """Also tells the native launcher what to allocate for such calls, unless that is a list."""
        values, allocation = call.values, self._dispatcher.supply_outputs(call, context)
        outputs = allocation.outputs if allocation else []
        if allocation and outputs and not any("[" in output.leaf for output in outputs):
            # A route that adds a feature clears the others, so the whole call's comes first.
            self._route(call, context, load=False)
            lowered = lower_outputs(outputs, list(values))
            self._teach(call, values, context, allocation.cell, outputs=lowered)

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
                self._supply_outputs(call, gpu)
                covered = self._route(call, gpu, load=False)
            else:
                covered = dispatcher.choose(call, gpu) is not None
            if covered:
                dispatcher.check_overlap(call)
        except (DeviceError, OverlapError, UnreadableArgument, UnknownOutput):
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
            if needs_no_outputs := not choice and bool(call.omitted_outputs):
                cell = intersection(cell, self._dispatcher.cell_of_a_miss(call, context))
            self._teach(
                call,
                call.values,
                context,
                cell,
                candidates=[lower(variant, context) for variant in tried],
                complete=len(tried) == len(variants),
                needs_no_outputs=needs_no_outputs,
            )
        return choice is not None

    def _teach(self, call: Call, values: Values, context: Context, cell: Box, **route: Any) -> None:
        if self._settings.evaluator == "native":
            self._add_route(
                values=tuple(values.values()),
                stream=call.stream() or 0,
                device=_route_device(call, context),
                cell=_cell_by_position(cell, list(values)),
                context=int(context.handle),
                context_id=context.id,
                **route,
            )

    def _record(self, call: Call, covered: bool) -> None:
        if logs := self._settings.call_logs:
            from .._arguments.call_file import describe_call

            family, selection = self._dispatcher.family, self._dispatcher.selection
            record = describe_call(family.name, selection, family.interface.arguments, call.given)
            if covered and (choice := self._dispatcher.choose(call, gpu_for(call))):
                record["variant"] = str(choice.variant)
            for log in logs:
                log.add(record, covered)

    def _allocate(self, like: Any, dtype: int, *layout_and_place: Any) -> Any:
        allocate: Any = framework_of(like).allocate
        return allocate(BY_NUMBER[dtype], *layout_and_place)

    def _order_launch(self, *args: Any) -> Callable[[], None]:
        finish: Callable[[], None] = _streams().order_launch(*args)
        return finish

    def _launch_error(self, code: int, variant: str, done: int) -> Error:
        return driver().launch_error(code, variant, done)
