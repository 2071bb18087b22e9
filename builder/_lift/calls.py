"""The calls that a host function makes: launches, tensor maps, assertions and memory intrinsics."""

import re
from typing import NoReturn

from runtime._formats.plan import (
    ATTRIBUTES,
    COOPERATIVE,
    MAP_LISTS,
    PDL,
    TENSOR_MAP_WORDS,
    AnyMap,
    Im2colMap,
    TensorMap,
)

from .flow import Block, Encode, Parameter, Require, Start
from .graph import Graph, Node
from .llvm_text import Module
from .llvm_types import Unliftable
from .memory import STREAM, Address, Memory, Opaque, Value, as_address, as_node

LAUNCH = "_cudaLaunchKernelEx"
ENCODERS: dict[str, type[AnyMap]] = {
    "_cuTensorMapEncodeTiled": TensorMap,
    "_cuTensorMapEncodeIm2col": Im2colMap,
}
HANDLE_PREFIX = "kernels_"  # of the global that holds a kernel's handle
# Offsets in cudaLaunchConfig_t and cudaLaunchAttribute.
GRID, BLOCK, SHARED_BYTES, STREAM_FIELD, ATTRIBUTE_LIST, ATTRIBUTE_COUNT = 0, 12, 24, 32, 40, 48
ATTRIBUTE_BYTES, ATTRIBUTE_VALUE = 72, 8
_EVENT_ATTRIBUTES = {7: "a programmatic event", 12: "a launch completion event"}
_IGNORED = ("llvm.lifetime.", "llvm.assume", "llvm.dbg.", "cuda_dialect_assert_success")


class Stopped(Exception):
    """This path through the host function ends in a refusal."""


def is_error_report(text: str) -> bool:
    """The compiler prints these, and carries on, when a launch is sure to go wrong."""
    return bool(re.match(r"Error: .*shared memory|ERROR: Reached max number of attributes", text))


class Calls:
    def __init__(self, module: Module, graph: Graph, memory: Memory, block: Block) -> None:
        self._module = module
        self._graph = graph
        self._memory = memory
        self._block = block

    def make(self, callee: str, args: list[Value]) -> None:
        if callee == LAUNCH:
            self._block.effects.append(self._launch(*args))
        elif callee in ENCODERS:
            self._encode(ENCODERS[callee], *args)
        elif callee in ("puts", "printf"):
            self._print(callee, args)
        elif callee in ("abort", "llvm.trap"):
            self.refuse("the host function aborts")
        elif callee.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
            self._fill(args[0], args[1], self._fixed(args[2], "copies a run-time number of bytes"))
        elif not callee.startswith(_IGNORED):
            raise Unliftable(f"calls {callee}")

    def refuse(self, text: str, *values: Node) -> NoReturn:
        self._block.effects.append(Require(self._graph.constant(0), "host", text, values))
        raise Stopped

    def _print(self, callee: str, args: list[Value]) -> None:
        texts = [self._module.string(a.name) for a in args if isinstance(a, Opaque)]
        texts = [text for text in texts if text != "%s"] or [""]
        if callee == "puts":
            self.refuse(f"an assertion in the host function fails: {texts[0]}")
        if not is_error_report(texts[0]):
            raise Unliftable(f"calls printf ('{texts[0]}')", "Remove it, or print in the kernel.")
        text = re.sub(r"%l*[du]", "{}", re.sub(r"'@\S+'", "the kernel", texts[0]))
        self.refuse(text, *[arg for arg in args if isinstance(arg, Node)][:8])

    def _fixed(self, value: Value, otherwise: str) -> int:
        constant = as_node(value).constant
        if constant is None:
            raise Unliftable(otherwise)
        return constant

    def _field(self, base: Value, offset: int, size: int) -> Value:
        address = as_address(base)
        return self._memory.read(Address(address.allocation, address.offset + offset), size)

    def _words(self, base: Value, offset: int, count: int, size: int = 4) -> list[Node]:
        return [as_node(self._field(base, offset + size * i, size)) for i in range(count)]

    def _fill(self, target: Value, source: Value, size: int) -> None:
        start = as_address(target)
        pieces = [] if isinstance(source, Node) else self._memory.pieces(as_address(source), size)
        filler = source if isinstance(source, Node) else self._graph.constant(0)
        for offset, length, value in [*((i, 1, filler) for i in range(size)), *pieces]:
            self._memory.write(Address(start.allocation, start.offset + offset), length, value)

    def _launch(self, config: Value, handle: Value, params: Value) -> Start:
        if not isinstance(handle, Opaque) or not handle.name.startswith(HANDLE_PREFIX):
            raise Unliftable("launches a kernel that is chosen at run time")
        stream = self._field(config, STREAM_FIELD, 8)
        if stream != STREAM and stream is not self._graph.constant(0):
            raise Unliftable(
                "launches on a stream of its own", "List the stream in `args`, as `stream`."
            )
        count = params.allocation.size // 8 if isinstance(params, Address) else 0
        return Start(
            handle.name.removeprefix(HANDLE_PREFIX),
            self._words(config, GRID, 3),
            self._words(config, BLOCK, 3),
            as_node(self._field(config, SHARED_BYTES, 8)),
            self._attributes(config),
            [self._parameter(self._field(params, 8 * index, 8)) for index in range(count)],
        )

    def _attributes(self, config: Value) -> dict[int, list[Node]]:
        varying = "chooses launch attributes at run time"
        table, attributes = self._field(config, ATTRIBUTE_LIST, 8), {}
        for index in range(self._fixed(self._field(config, ATTRIBUTE_COUNT, 4), varying)):
            start = index * ATTRIBUTE_BYTES
            key = self._fixed(self._field(table, start, 4), varying)
            if key not in ATTRIBUTES:
                raise Unliftable(f"launches with {_EVENT_ATTRIBUTES.get(key, f'attribute {key}')}")
            words = self._words(table, start + ATTRIBUTE_VALUE, ATTRIBUTES[key][1])
            if key not in (PDL, COOPERATIVE) or words[0].constant != 0:
                attributes[key] = words
        return attributes

    def _parameter(self, pointer: Value) -> Parameter:
        address = as_address(pointer)
        size = address.allocation.size - address.offset
        pieces = self._memory.pieces(address, size)
        doing = "passes to a kernel"
        return Parameter(size, [(at, length, as_node(v, doing)) for at, length, v in pieces])

    def _encode(
        self, kind: type[AnyMap], result: Value, data_type: Value, rank: Value, *rest: Value
    ) -> None:
        axes = self._fixed(rank, "encodes a tensor map whose rank is chosen at run time")

        def read(field: str, value: Value) -> Node | tuple[Node, ...]:
            if field not in MAP_LISTS:
                return as_node(value)
            size = 8 if field in ("dims", "strides") else 4
            return tuple(self._words(value, 0, axes - MAP_LISTS[field], size))

        words = [Node("result") for _ in range(TENSOR_MAP_WORDS)]
        arguments = tuple(map(read, kind._fields, (data_type, *rest)))
        self._block.effects.append(Encode(kind, arguments, words))
        start = as_address(result)
        for index, word in enumerate(words):
            self._memory.write(Address(start.allocation, start.offset + 8 * index), 8, word)
