"""The driver objects that one measurement needs, all released when it ends."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from .._cuda.contexts import Context

_NON_BLOCKING = 1
_UPLOAD_BYTES = 4 << 20
_ELAPSED_TIME = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p
)


class GpuResources:
    def __init__(self, context: Context, cleanup: contextlib.ExitStack) -> None:
        self.context = context
        self._call, self._api, self._cleanup = context.cuda.call, context.cuda.api, cleanup
        self.stream = self._own("cuStreamDestroy", self._call("cuStreamCreate", _NON_BLOCKING))
        self._events = [self._own("cuEventDestroy", self._call("cuEventCreate", 0)) for _ in "ab"]
        # cuda-bindings 13 asks for a newer form of this, which came with CUDA 12.8.
        self._elapsed_time = _ELAPSED_TIME(context.cuda.entry_point("cuEventElapsedTime", 2000))

    def _own(self, release: str, handle: Any) -> Any:
        self._cleanup.callback(getattr(self._api, release), handle)
        return handle

    def allocate(self, size: int) -> int:
        address = self._call("cuMemAlloc", max(size, 1), doing=f"Allocating {size} bytes to tune")
        return int(self._own("cuMemFree", address))

    def synchronize(self, doing: str = "") -> None:
        """Waits for every stream, since inputs come from streams that are not ours."""
        self._call("cuCtxSynchronize", doing=doing)

    def tile(self, address: int, size: int, block: bytes) -> None:
        """Repeats `block` through device memory."""
        content = block * (min(size, _UPLOAD_BYTES) // len(block) + 1)
        source = ctypes.create_string_buffer(content, len(content))
        for offset in range(0, size, len(content)):
            count = min(len(content), size - offset)
            self._call("cuMemcpyHtoD", address + offset, ctypes.addressof(source), count)

    def download(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        if size:
            self._call("cuMemcpyDtoH", ctypes.addressof(buffer), address, size)
        return buffer.raw

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, self.stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` puts on the stream, and returns what replays it."""
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self.stream, mode)
        try:
            work()
        except BaseException:
            status, graph = self._api.cuStreamEndCapture(self.stream)
            if not status:
                self._api.cuGraphDestroy(graph)
            raise
        graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self.stream))
        executable = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))

        def replay() -> None:
            self._call("cuGraphLaunch", executable, self.stream)

        return replay

    def microseconds(self, work: Callable[[], None], doing: str) -> float:
        start, end = self._events
        self._call("cuEventRecord", start, self.stream, doing=doing)
        work()
        self._call("cuEventRecord", end, self.stream, doing=doing)
        self._call("cuEventSynchronize", end, doing=doing)
        milliseconds = ctypes.c_float()
        if status := self._elapsed_time(milliseconds, int(start), int(end)):
            raise self.context.cuda.error(status, f"{doing}: cuEventElapsedTime")
        return 1000 * milliseconds.value


@contextlib.contextmanager
def open_resources(context: Context) -> Iterator[GpuResources]:
    with context.made_current(), contextlib.ExitStack() as cleanup:
        gpu = GpuResources(context, cleanup)
        try:
            yield gpu
        finally:
            context.cuda.api.cuStreamSynchronize(gpu.stream)
