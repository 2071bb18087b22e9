"""Runs the compiler's own host function on the CPU, with its driver calls bound to a recorder."""

import ctypes
import functools
import hashlib
import struct
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm

from runtime._formats.interpreter import Launch
from runtime._formats.plan import ATTRIBUTES, MAP_LISTS, AnyMap, Function

from .._lift.calls import ENCODERS, HANDLE_PREFIX, LAUNCH, is_error_report
from .._lift.host import HostFunction
from .instrument import ABORTED, ENTRY, FAULT, runnable_module

STREAM = 0x5157_0000_0000_0010
_CONFIG = struct.Struct("=3I3IQQQI")  # cudaLaunchConfig_t
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_LAUNCHES_TO_RECORD = 5000
_ITEM_TYPES: dict[str, Any] = {
    "dims": c_uint64,
    "strides": c_uint64,
    "lower_corner": c_int,
    "upper_corner": c_int,
}


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    streams: set[int] = field(default_factory=set)
    aborted: bool = False
    division_fault: bool = False


def fingerprint(tensor_map: AnyMap) -> Sequence[int]:
    """Stands in for the driver's encoding: other arguments give other bytes."""
    return struct.unpack("=16Q", hashlib.shake_128(repr(tuple(tensor_map)).encode()).digest(128))


class _Recorder:
    def __init__(self) -> None:
        self.trace = Trace()
        self.functions: Sequence[Function] = ()

    def launch(self, config: int, handle: int, params: int | None) -> int:
        *sizes, shared, stream, table, count = _CONFIG.unpack(
            ctypes.string_at(config, _CONFIG.size)
        )
        if not 0 < (handle or 0) <= len(self.functions):
            self.trace.launches.append(
                Launch("a kernel that the plan lacks", (), (), 0, {}, [], [])
            )
            return 1
        function, attributes = self.functions[handle - 1], {}
        for key, *words in _ATTRIBUTE.iter_unpack(ctypes.string_at(table, count * _ATTRIBUTE.size)):
            name, length = ATTRIBUTES.get(key, (f"attribute {key}", 3))
            if words[0] or name not in ("pdl", "cooperative"):
                attributes[name] = tuple(words[:length])
        pointers = (c_uint64 * len(function.param_sizes)).from_address(params or 0)
        values = list(map(ctypes.string_at, pointers, function.param_sizes))
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self.trace.launches.append(
            Launch(function.name, grid, block, shared, attributes, values, [])
        )
        self.trace.streams.add(stream)
        return len(self.trace.launches) > _LAUNCHES_TO_RECORD

    def encode(self, kind: type[AnyMap], result: int, data_type: int, rank: int, *rest: int) -> int:
        def read(name: str, value: int) -> Any:
            if name not in MAP_LISTS:
                return value
            item = _ITEM_TYPES.get(name, c_uint32)
            return tuple((item * (rank - MAP_LISTS[name])).from_address(value))

        tensor_map = kind(*map(read, kind._fields, (data_type, *rest)))
        ctypes.memmove(result, struct.pack("=16Q", *fingerprint(tensor_map)), 128)
        return 0

    def print(self, text: bytes) -> int:
        self.trace.aborted |= is_error_report(text.decode(errors="replace").strip())
        return 0


@functools.cache
def _start_llvm() -> tuple[_Recorder, list[Any]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for library in ("libm.so.6", "libgcc_s.so.1"):  # The latter converts half floats.
        llvm.load_library_permanently(library)
    recorder = _Recorder()
    callbacks = {
        LAUNCH: CFUNCTYPE(c_int, *[c_void_p] * 3)(recorder.launch),
        "cuda_dialect_assert_success": CFUNCTYPE(None, c_int)(lambda status: None),
        "printf": CFUNCTYPE(c_int, c_char_p)(recorder.print),
        "puts": CFUNCTYPE(c_int, c_char_p)(recorder.print),
    }
    for name, kind in ENCODERS.items():
        rest = (
            c_uint64 if f in MAP_LISTS or f == "address" else c_uint32 for f in kind._fields[1:]
        )
        prototype = CFUNCTYPE(c_int, c_void_p, c_uint32, c_uint32, *rest)
        callbacks[name] = prototype(functools.partial(recorder.encode, kind))
    for name, callback in callbacks.items():
        llvm.add_symbol(name, ctypes.cast(callback, c_void_p).value)
    return recorder, list(callbacks.values())


class Oracle:
    def __init__(self, host: HostFunction, functions: Sequence[Function]) -> None:
        self._recorder, _ = _start_llvm()
        self._functions = functions
        handles = {HANDLE_PREFIX + function.name: i + 1 for i, function in enumerate(functions)}
        # A context of its own frees this module's types and constants with it.
        self._context = llvm.create_context()
        module = llvm.parse_assembly(runnable_module(host, handles), self._context)
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._entry = CFUNCTYPE(c_int, c_void_p)(self._engine.get_function_address(ENTRY))
        self._fault = ctypes.c_bool.from_address(self._engine.get_global_value_address(FAULT))

    def run(self, words: Sequence[int]) -> Trace:
        self._recorder.trace = trace = Trace()
        self._recorder.functions = self._functions
        self._fault.value = False
        status = self._entry((c_uint64 * len(words))(*words))
        trace.aborted |= status == ABORTED
        trace.division_fault = self._fault.value
        return trace

    def close(self) -> None:
        self._engine.close()
        self._context.close()
