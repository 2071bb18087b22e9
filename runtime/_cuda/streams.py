"""Orders a launch after the streams that produce its arrays, and before the arrays' reuse.

Every wait is made by the GPU. The caller's thread never waits.
"""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import torch_tensors
from .._arguments.binding import Call
from .._arguments.dlpack import LEGACY_STREAM
from .._arguments.frameworks import announced_stream, framework_of
from .contexts import find_context
from .driver import Driver, driver

_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2
_NON_BLOCKING = 1


def _relax_capture_mode(api: Any) -> Any:
    """In any other mode, asking about work in flight would break a capture on another thread."""
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return api.cuThreadExchangeStreamCaptureMode(relaxed)[1]


def _is_capturing(stream: int) -> bool:
    if stream <= LEGACY_STREAM:
        return False
    status, state = driver().api.cuStreamIsCapturing(stream)
    return not status and bool(state)


def _is_idle(stream: int, ordinal: int) -> bool:
    """A needless wait would cost several driver calls, and the launch its overlap by PDL."""
    if _is_capturing(stream):
        return False
    context = find_context(ordinal, stream=stream)
    api = context.cuda.api
    with context.made_current():
        before = _relax_capture_mode(api)
        (status,) = api.cuStreamQuery(stream)
        api.cuThreadExchangeStreamCaptureMode(before)
    return not status


def _record_event(stream: int, ordinal: int | None, flags: int = _DISABLE_TIMING) -> Any:
    context = find_context(ordinal, stream=stream)
    with context.made_current():
        event = context.cuda.call("cuEventCreate", flags)
        if status := context.cuda.api.cuEventRecord(event, stream)[0]:
            context.cuda.api.cuEventDestroy(event)
            raise context.cuda.error(status, f"Ordering a launch with stream {stream:#x}")
    return event


def _wait(waiter: int, awaited: int, ordinal: int | None) -> None:
    event, context = _record_event(awaited, ordinal), find_context(ordinal, stream=waiter)
    try:
        with context.made_current():
            context.cuda.call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        context.cuda.api.cuEventDestroy(event)


def _follow(stream: int, producer: int, ordinal: int) -> bool:
    """Orders `stream` after the work on `producer`. False in a graph that `producer` is outside of.

    Whoever replays a graph orders it with what is outside.
    """
    if _is_capturing(stream) and not _is_capturing(producer):
        return False
    if not _is_idle(producer, ordinal):
        _wait(stream, producer, ordinal)
    return True


class Turns:
    """Keeps calls that share a workspace from overlapping, whichever streams they are on."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._stream: int | None = None
        self._owner: object = None  # what keeps that stream from being destroyed
        self._end: Any = None  # with no owner, an event after the last call

    def begin(self, stream: int) -> None:
        if self._stream in (None, stream):
            return
        if self._owner is not None:
            _follow(stream, self._stream or 0, self._ordinal)
        elif self._end and not _is_capturing(stream):
            context = find_context(self._ordinal, stream=stream)
            with context.made_current():
                context.cuda.call("cuStreamWaitEvent", stream, self._end, 0)

    def end(self, stream: int, owner: object) -> None:
        self.close()
        self._stream, self._owner = stream, owner
        if owner is None and not _is_capturing(stream):
            self._end = _record_event(stream, self._ordinal)

    def close(self) -> None:
        if self._end:
            driver().api.cuEventDestroy(self._end)
        self._stream = self._end = None


def export_deferred(call: Call, stream: int) -> None:
    """Reads the arrays whose producers do the ordering themselves."""
    capturing = bool(call.deferred) and _is_capturing(stream)
    for leaf in call.deferred:
        if not capturing:
            call.export(leaf, stream)
            continue
        # A wait for work outside a capture would ruin it. So a spare stream takes the producer's
        # wait, and shows whether that work is inside.
        context = find_context(call.ordinal(), stream=stream)
        with context.made_current():
            spare = int(context.cuda.call("cuStreamCreate", _NON_BLOCKING))
        try:
            call.export(leaf, spare)
        finally:
            if _is_capturing(spare):
                _wait(stream, spare, context.ordinal)
            context.cuda.api.cuStreamDestroy(spare)


class _Holder:
    """Keeps objects alive until an event has passed, so that no allocator reuses their memory."""

    def __init__(self, cuda: Driver) -> None:
        self._api = cuda.api
        self._held: queue.SimpleQueue[tuple[Any, list[object]]] = queue.SimpleQueue()
        threading.Thread(target=self._release, name="cubinet-holder", daemon=True).start()

    def hold(self, objects: list[object], event: Any) -> None:
        self._held.put((event, objects))

    def _release(self) -> None:
        _relax_capture_mode(self._api)
        while True:
            event, objects = self._held.get()
            self._api.cuEventSynchronize(event)
            self._api.cuEventDestroy(event)
            objects.clear()


_holder = functools.cache(_Holder)


def order_launch(
    arrays: Sequence[Any], given: Any, stream: int, ordinal: int, exports: Sequence[object] = ()
) -> Callable[[], None]:
    """Makes `stream` wait for the arrays' data. Returns what to call once the launch is made.

    `given` is the stream as the caller passed it.
    """
    own = stream or LEGACY_STREAM
    producers: dict[int, bool] = {}  # For each, whether it must then wait for the launch.
    foreign = []
    for array in arrays:
        ask = framework_of(array).current_stream
        producer = ask(ordinal) if ask else announced_stream(array)
        if producer is not None:
            if (producer := producer or LEGACY_STREAM) == own:
                continue
            producers[producer] = producers.get(producer) or not ask
        foreign.append(array)
    producers = {key: waits for key, waits in producers.items() if _follow(stream, key, ordinal)}

    def after_launch() -> None:
        capturing = bool(foreign) and _is_capturing(stream)  # A wait may have drawn it into one.
        for producer, waits in producers.items():
            if waits:  # The array interface asks this of a consumer on another stream.
                _wait(producer, stream, ordinal)
        held: list[object] = []
        for array in foreign:
            if not framework_of(array).is_torch:
                held.append(array)
            elif not torch_tensors.record_use(array, given, stream, capturing):
                held.append(array.untyped_storage())
        if held and not capturing:
            event = _record_event(stream, ordinal, _BLOCKING_SYNC | _DISABLE_TIMING)
            _holder(driver()).hold([*held, *exports], event)

    return after_launch
