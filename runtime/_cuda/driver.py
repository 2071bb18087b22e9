"""Starts the CUDA driver through cuda-python, turns its codes into errors, and launches."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

from .._arguments.frameworks import stream_handle
from .._arguments.tensor import Tensor
from .._dispatch.gpu import cuda_release
from .._errors import DeviceError, DriverError, Error, Refusal
from .._extension import native
from .._formats.interpreter import Launch
from .._formats.plan import ATTRIBUTES, TENSOR_MAP_WORDS, AnyMap, Im2colMap, Workspace

NOT_INITIALIZED, NO_CONTEXT = 3, 201
_INVALID_VALUE, _OUT_OF_MEMORY = 1, 2
_STICKY = frozenset((226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911))
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
# What the native launcher calls, in its order, each at the version of the typedef it uses.
_ENTRY_POINTS = {
    "cuLaunchKernelEx": 11060,
    "cuCtxGetId": 12000,
    "cuCtxPushCurrent": 4000,
    "cuCtxPopCurrent": 4000,
    "cuTensorMapEncodeTiled": 12000,
}
_GREEN_ENTRY_POINTS = {"cuStreamGetGreenCtx": 12040, "cuCtxFromGreenCtx": 12040}
# Few plans need these, so only their calls fail where one is missing.
_RARE_ENTRY_POINTS = {
    "cuTensorMapEncodeIm2col": 12000,
    "cuMemAllocAsync": 11020,
    "cuMemFreeAsync": 11020,
}
_ATTRIBUTE_IDS = {name: key for key, (name, _) in ATTRIBUTES.items()}
_ATTRIBUTE_VALUE_OFFSET = 8
_FORKED = (
    "This process was forked after CUDA had started, and CUDA cannot be used in it. Start "
    "workers with the 'spawn' method, or fork before the first launch or preload."
)
_SMALL_TENSOR_BYTES = 128 << 10
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType

_halted: Error | None = None


def _halt(reason: Error) -> None:
    global _halted
    _halted = reason
    if native:
        native.halt()


def raise_if_halted() -> None:
    if isinstance(_halted, DriverError):
        raise DriverError(str(_halted), _halted.code, sticky=True)
    if _halted:
        raise DeviceError(str(_halted))


class Driver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver as api

            self.api: Any = api
            (status,) = self.api.cuInit(0)
        except (ImportError, RuntimeError, OSError) as error:
            raise DeviceError(
                f"Cannot load the CUDA driver ({str(error).strip().splitlines()[0]}). Install "
                "an NVIDIA driver and cuda-bindings; in a container, pass the GPU through."
            ) from None
        if status == NOT_INITIALIZED:
            raise DeviceError(_FORKED)
        if status:
            raise DeviceError(
                f"cuInit failed with {self._name(status)}. Check that a GPU is present and "
                "that CUDA_VISIBLE_DEVICES does not hide it."
            )
        os.register_at_fork(after_in_child=lambda: _halt(DeviceError(_FORKED)))
        self.version: int = self.call("cuDriverGetVersion")
        if self.version < max(_ENTRY_POINTS.values()):
            raise DeviceError(
                f"The driver supports CUDA {self.cuda}; expected 12.0 or later. Upgrade it."
            )
        addresses = [self.entry_point(*entry) for entry in _ENTRY_POINTS.items()]
        self._encoders: dict[str, Any] = {}
        green = [self._look_up(*entry) for entry in _GREEN_ENTRY_POINTS.items()]
        self._has_green_contexts = all(green)
        if native:
            rare = [self._look_up(*entry) for entry in _RARE_ENTRY_POINTS.items()]
            native.connect(*addresses, *green, *rare, Tensor, stream_handle)

    @property
    def cuda(self) -> str:
        return cuda_release(self.version)

    def _look_up(self, name: str, version: int) -> int:
        """0 where the driver lacks it."""
        if version > self.version:
            return 0
        return int(self.call("cuGetProcAddress", name.encode(), version, _LEGACY_STREAM)[0])

    def entry_point(self, name: str, version: int) -> int:
        if not (address := self._look_up(name, version)):
            raise DeviceError(f"The driver (CUDA {self.cuda}) lacks {name}. Upgrade it.")
        return address

    def call(self, function: str, *args: Any, doing: str = "") -> Any:
        status, *results = getattr(self.api, function)(*args)
        if status:
            raise self.error(int(status), f"{doing}: {function}" if doing else function)
        return results[0] if len(results) == 1 else results

    def _name(self, code: int) -> str:
        try:
            return f"{self.api.CUresult(code).name} ({int(code)})"
        except ValueError:
            return f"CUDA error {code}"

    def error(self, code: int, what: str) -> DriverError:
        message = f"{what} failed with {self._name(code)}."
        if code not in _STICKY:
            return DriverError(message, code)
        error = DriverError(
            f"{message} This error is sticky: it may come from any earlier kernel in this "
            "process, and every later CUDA call fails too. Restart the process; "
            "CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer finds the kernel at fault.",
            code,
            sticky=True,
        )
        _halt(DriverError(str(error), code, sticky=True))
        return error

    def launch_error(self, code: int, variant: object, done: int) -> DriverError:
        after = f", after {done} of the call's launches were made," if done else ""
        what = "cuLaunchKernelEx" + " or its workspace's allocation" * (code == _OUT_OF_MEMORY)
        return self.error(code, f"{variant}: {what}{after}")

    def green_context(self, stream: int) -> Any:
        """The CUcontext of the green context that made this stream, or None."""
        if stream <= _PER_THREAD_STREAM or not self._has_green_contexts:
            return None
        status, green = self.api.cuStreamGetGreenCtx(stream)
        return None if status or not int(green) else self.call("cuCtxFromGreenCtx", green)

    def launch_config(self, launch: Launch, stream: int, pdl: bool) -> Any:
        config = self.api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = self.api.CUstream(stream)
        attributes = [
            self._attribute(name, words)
            for name, words in launch.attributes.items()
            if pdl or name != "pdl"
        ]
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def launch(self, function: int, launch: Launch, stream: int, pdl: bool) -> int:
        config = self.launch_config(launch, stream, pdl)
        buffers = [ctypes.create_string_buffer(param, len(param)) for param in launch.params]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        params = ctypes.addressof(pointers) if buffers else 0
        return int(self.api.cuLaunchKernelEx(config, self.api.CUfunction(function), params, 0)[0])

    def launch_with_workspace(
        self, function: int, launch: Launch, stream: int, pdl: bool, workspace: Workspace
    ) -> int:
        """Memory in stream order is the launch's own, whatever other streams and graphs do."""
        status, address = self.api.cuMemAllocAsync(workspace.size, stream)
        if status:
            return int(status)
        params = list(launch.params)
        params[workspace.param] = struct.pack("=Q", int(address))
        launched = self.launch(function, launch._replace(params=params), stream, pdl)
        (freed,) = self.api.cuMemFreeAsync(address, stream)
        return launched or int(freed)

    def _attribute(self, name: str, words: Sequence[int]) -> Any:
        attribute = self.api.CUlaunchAttribute()
        attribute.id = self.api.CUlaunchAttributeID(_ATTRIBUTE_IDS[name])
        value = struct.pack(f"={len(words)}I", *words)
        ctypes.memmove(attribute.getPtr() + _ATTRIBUTE_VALUE_OFFSET, value, len(value))
        return attribute

    def encode(self, tensor_map: AnyMap, mend_small: bool) -> Sequence[int]:
        """A descriptor's words. `mend_small` works round the driver's bug on Blackwell."""
        buffer = ctypes.create_string_buffer(256)
        start = ctypes.addressof(buffer) + 127 & ~127
        name = "cuTensorMapEncode" + ("Im2col" if isinstance(tensor_map, Im2colMap) else "Tiled")
        data_type, *rest = map(_as_c, tensor_map._fields, tensor_map)
        arguments = ctypes.c_void_p(start), data_type, ctypes.c_uint32(len(tensor_map.dims)), *rest
        if name not in self._encoders:
            prototype = ctypes.PYFUNCTYPE(ctypes.c_int, *map(type, arguments))
            version = (_ENTRY_POINTS | _RARE_ENTRY_POINTS)[name]
            self._encoders[name] = prototype(self.entry_point(name, version))
        status = self._encoders[name](*arguments)
        if status == _INVALID_VALUE:
            raise Refusal(
                f"the driver rejects the TMA descriptor {tensor_map}. It needs an address and "
                "strides in multiples of 16 bytes, and no empty axis"
                + ", and corners that leave it a pixel"
                * isinstance(tensor_map, Im2colMap)
            )
        if status:
            raise self.error(status, name)
        words = list((ctypes.c_uint64 * TENSOR_MAP_WORDS).from_address(start))
        if mend_small and _spanned_bytes(tensor_map) < _SMALL_TENSOR_BYTES:
            words[1] &= ~(1 << 21)
        return words


def _as_c(field: str, value: Any) -> Any:
    item = ctypes.c_uint64 if field in ("address", "dims", "strides") else ctypes.c_uint32
    return (item * 5)(*value) if isinstance(value, tuple) else item(value)


def _spanned_bytes(tensor_map: AnyMap) -> int:
    inner, *outer = tensor_map.dims
    known = tensor_map.data_type < len(_ELEMENT_BYTES)
    row = inner * _ELEMENT_BYTES[tensor_map.data_type] if known else inner // 2
    return row + sum((n - 1) * step for n, step in zip(outer, tensor_map.strides, strict=True))


_start = functools.cache(Driver)


def driver() -> Driver:
    """The driver, started on first use. Nothing else in the runtime touches CUDA before this."""
    raise_if_halted()
    return _start()
