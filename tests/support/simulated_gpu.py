"""A driver with memory, graphs, events and a clock, in which Python stands in for each kernel.

cuda-bindings looks up entry points once, so a process must `install` it before anything else.
`python -m tests.support.simulated_gpu LIBRARY ARGS...` is `python -m runtime ARGS...` on it.
"""

import array
import ctypes
import itertools
import os
import subprocess
import sys
import traceback
from ctypes import c_float, c_int, c_uint64
from pathlib import Path

from tests.support.recording_driver import RecordingDriver

INVALID_VALUE, OUT_OF_MEMORY, CAPTURE_UNSUPPORTED = 1, 2, 900
MEMORY_BYTES = 1 << 30


def compile_simulator(folder):
    library = Path(folder, "libcuda.so.1")
    flags = ["-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *flags, "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library


def _word(param, kind=c_uint64, offset=0):
    return kind.from_buffer_copy(param, offset).value


class SimulatedGpu:
    """Methods named `cu...` are entry points. Every argument arrives as a 64-bit word."""

    def __init__(self, library):
        self.driver = RecordingDriver(library)
        self.clock = 0.0  # microseconds
        self.live = {}  # every allocation, stream, event and graph, by handle
        self.executed, self.waiters = [], []
        self._handles = itertools.count(0x1000, 16)
        self._captured = None
        self._callbacks = {}
        lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
        self._lookup = lookup(self._find)
        slot = ctypes.c_void_p.in_dll(self.driver.library, "find_replacement")
        slot.value = ctypes.cast(self._lookup, ctypes.c_void_p).value

    def _find(self, name):
        method = getattr(self, name.decode().removesuffix("WithFlags"), None)
        if method is None:
            return None

        def entry(*words):
            try:
                return method(*words) or 0
            except Exception:
                traceback.print_exc()
                os._exit(70)

        prototype = ctypes.CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))
        return ctypes.cast(
            self._callbacks.setdefault(name, prototype(entry)), ctypes.c_void_p
        ).value

    def _create(self, result, thing):
        c_uint64.from_address(result).value = handle = next(self._handles)
        self.live[handle] = thing

    def _destroy(self, handle):
        del self.live[handle]

    def _submit(self, stream, work):
        assert self.live[stream] == "stream"
        work() if self._captured is None else self._captured.append(work)

    def check(self, address, size):
        blocks = [(at, x) for at, x in self.live.items() if isinstance(x, ctypes.Array)]
        assert any(at <= address and address + size <= at + len(x) for at, x in blocks), "a fault"
        return address

    def view(self, address, count, kind=c_float):
        return (kind * count).from_address(self.check(address, count * ctypes.sizeof(kind)))

    def tensor(self, values, dtype="f32"):
        import runtime

        content, address = array.array(dtype[0], values).tobytes(), c_uint64()
        self.cuMemAlloc(ctypes.addressof(address), len(content))
        ctypes.memmove(address.value, content, len(content))
        return runtime.Tensor(address.value, dtype, (len(values),))

    def cuMemAlloc(self, result, size):
        if not 0 < size <= MEMORY_BYTES:
            return OUT_OF_MEMORY if size else INVALID_VALUE
        block = ctypes.create_string_buffer(size + 256)
        skip = -ctypes.addressof(block) % 256
        c_uint64.from_address(result).value = address = ctypes.addressof(block) + skip
        self.live[address] = (ctypes.c_char * size).from_buffer(block, skip)
        return 0

    cuMemFreeHost = _destroy
    cuMemFree = cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuMemHostAlloc(self, result, size):
        return self.cuMemAlloc(result, size)

    def cuMemHostGetDevicePointer(self, result, address):
        c_uint64.from_address(result).value = address

    def cuMemsetD32(self, target, word, count):
        content = (word & 0xFFFFFFFF).to_bytes(4, "little") * count
        ctypes.memmove(self.check(target, len(content)), content, len(content))

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(self.check(target, size), source, size)

    def cuMemcpyDtoH(self, target, source, size):
        ctypes.memmove(target, self.check(source, size), size)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        ends = self.check(target, size), self.check(source, size)
        self._submit(stream, lambda: ctypes.memmove(*ends, size))

    def cuMemsetD8Async(self, target, byte, size, stream):
        self._submit(stream, lambda: ctypes.memset(self.check(target, size), byte & 255, size))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, result):
        c_int.from_address(result).value = 4

    def cuStreamCreate(self, result):
        self._create(result, "stream")

    def cuCtxSynchronize(self):
        return 0 if self._captured is None else CAPTURE_UNSUPPORTED

    cuStreamSynchronize = cuEventSynchronize = cuCtxSynchronize

    def cuStreamBeginCapture(self, stream):
        self._captured = []

    def cuStreamEndCapture(self, stream, result):
        self._create(result, self._captured)
        self._captured = None

    def cuGraphInstantiate(self, result, graph):
        self._create(result, list(self.live[graph]))

    def cuGraphLaunch(self, graph, stream):
        for work in self.live[graph]:
            self._submit(stream, work)

    def cuEventCreate(self, result):
        self._create(result, None)

    def cuEventRecord(self, event, stream):
        self._submit(stream, lambda: self.live.update({event: self.clock}))

    def cuStreamWaitEvent(self, stream, event):
        assert self.live[stream] == "stream" and self.live[event] is not None
        self.waiters.append(stream)

    def cuEventElapsedTime(self, result, start, end):
        c_float.from_address(result).value = (self.live[end] - self.live[start]) / 1000

    def cuLaunchKernelEx(self, config, function, params, extra):
        status = self.driver.library.cuLaunchKernelEx(*map(c_uint64, (config, function, params, 0)))
        for launch in self.driver.launches():
            self._submit(launch.stream, lambda launch=launch: self._execute(launch))
        return status

    def _execute(self, launch):
        """The kernels of tests/kernels/probes/tuning.py. Any other only takes time."""
        self.executed.append(launch)
        name, params = launch.function, launch.params
        if "accumulate_kernel" in name:
            count, scale = _word(params[0], c_int, 8), _word(params[3], c_float)
            x, total, out = (self.view(_word(param), count) for param in params[:3])
            assert all(abs(value) <= 10 for value in total), "total was not restored"
            total[:] = [a + scale * b for a, b in zip(total, x, strict=True)]
            out[:] = [value + ("wrong" in name) for value in total]
            self.clock += 60 if "slow" in name else 15 if "quick" in name else 2
        elif "gather_kernel" in name:
            table = self.view(_word(params[0]), _word(params[0], c_int, 8))
            count = _word(params[1], c_int, 8)
            indices = self.view(_word(params[1]), count, c_int)
            self.view(_word(params[2]), count)[:] = [table[index] for index in indices]
            self.clock += 42 if "40000" in name else 2
        elif name.startswith("rmsnorm_"):
            self.view(_word(params[2]), 1)[0] = 1.0
            few_rows, threads = _word(params[0], c_int, 8) <= 16, 4 * launch.block[0]
            self.clock += 200 + (1000 / threads if few_rows else threads / 8) * 10


gpu = None


def install(library):
    global gpu
    gpu = SimulatedGpu(library)
    return gpu


if __name__ == "__main__":
    from runtime._commands import main
    from tests.support import simulated_gpu

    simulator = simulated_gpu.install(sys.argv[1])
    status = main(sys.argv[2:])
    assert not any(name in sys.modules for name in ("numpy", "torch", "builder", "cutlass"))
    assert "--inputs" in sys.argv or not simulator.live, f"leaked {len(simulator.live)} objects"
    sys.exit(status)
