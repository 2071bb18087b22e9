"""The Python evaluator of plans: the definition that the native one is held to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import Refusal
from .._records import Record
from .device import Device
from .operations import OPERATIONS, signed, unsigned
from .plan import ATTRIBUTES, TENSOR_MAP_WORDS, AnyMap, Function, Message, Program, Site

STEP_LIMIT = 1 << 18
MAX_LAUNCHES = 4096
MAX_CALL_PARAM_BYTES = 1 << 22
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_CLUSTER = 16

Encoder = Callable[[AnyMap], Sequence[int]]


class LimitExceeded(Refusal):
    """The plan was stopped, so nothing is known of what it would have launched."""


class Launch(Record):
    """One kernel launch, as the driver would get it."""

    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    attributes: dict[str, tuple[int, ...]]
    params: list[bytes]
    tensor_maps: list[AnyMap]  # the driver-encoded ones, in the order of `params`

    @property
    def cluster(self) -> tuple[int, ...] | None:
        return self.attributes.get("cluster")

    @property
    def pdl(self) -> bool:
        return "pdl" in self.attributes

    @property
    def cooperative(self) -> bool:
        return "cooperative" in self.attributes


def encode_nothing(tensor_map: AnyMap) -> Sequence[int]:
    return [0] * TENSOR_MAP_WORDS


def run(
    program: Program,
    variables: list[int],
    functions: Sequence[Function] = (),
    encode: Encoder = encode_nothing,
    *,
    step_limit: int = STEP_LIMIT,
    on_branch: Callable[[int, bool], None] | None = None,
) -> list[Launch]:
    """Evaluates `program`, which may update `variables`, and returns the launches it asks for."""
    registers = variables + list(program.constants)
    registers += [0] * (program.registers - len(registers))
    launches: list[Launch] = []
    encoded: dict[int, AnyMap] = {}
    position = steps = param_bytes = 0
    while True:
        name, kind, *operands = program.code[position]
        position += 1
        if kind:
            inputs = [registers[operand] for operand in operands[1:]]
            registers[operands[0]] = OPERATIONS[name].apply(kind, *inputs)
        elif name in ("jump", "branch"):
            taken = name == "jump" or registers[operands[0]] != 0
            if on_branch and name == "branch":
                on_branch(position - 1, taken)
            target = operands[1] if name == "branch" and taken else operands[-1]
            steps += max(position - target, 0)  # Only a backward jump can repeat work.
            if steps > step_limit:
                raise LimitExceeded(f"the launch plan runs for more than {step_limit} steps")
            position = target
        elif name == "require":
            if not registers[operands[0]]:
                raise _refusal(program.messages[operands[1]], registers)
        elif name == "encode":
            result, arguments = program.maps[operands[0]]
            encoded[result] = _read_tensor_map(arguments, registers)
            registers[result : result + TENSOR_MAP_WORDS] = encode(encoded[result])
        elif name == "launch":
            site = program.sites[operands[0]]
            param_bytes += sum(functions[site.function].param_sizes)
            if len(launches) == MAX_LAUNCHES or param_bytes > MAX_CALL_PARAM_BYTES:
                raise LimitExceeded(
                    f"the launch plan asks for more than {MAX_LAUNCHES} launches or "
                    f"{MAX_CALL_PARAM_BYTES} bytes of parameters in one call"
                )
            launches.append(_read_launch(site, functions[site.function], registers, encoded))
        else:
            variables[:] = registers[: len(variables)]
            return launches


def _refusal(message: Message, registers: list[int]) -> Refusal:
    text = message.text
    for register in message.values:
        text = text.replace("{}", str(signed(registers[register])), 1)
    return Refusal(text, message.subject)


def _read_tensor_map(arguments: AnyMap, registers: list[int]) -> AnyMap:
    def read(field: str) -> Any:
        bits = 64 if field in ("address", "dims", "strides") else 32
        source = getattr(arguments, field)
        if isinstance(source, tuple):
            convert = signed if field.endswith("_corner") else unsigned
            return tuple(convert(registers[register], bits) for register in source)
        return unsigned(registers[source], bits)

    return type(arguments)(*map(read, arguments._fields))


def _read_launch(
    site: Site, function: Function, registers: list[int], encoded: dict[int, AnyMap]
) -> Launch:
    def words(sources: Sequence[int]) -> tuple[int, ...]:
        return tuple(unsigned(registers[source], 32) for source in sources)

    attributes = {ATTRIBUTES[key][0]: words(sources) for key, *sources in site.attributes}
    for switch in ("pdl", "cooperative"):
        if attributes.get(switch) == (0,):
            del attributes[switch]
    params, tensor_maps = [], []
    for template, fields in site.params:
        buffer = bytearray(template)
        for offset, size, register in fields:
            buffer[offset : offset + size] = registers[register].to_bytes(8, "little")[:size]
            if register in encoded:
                tensor_maps.append(encoded[register])
        params.append(bytes(buffer))
    grid, block, shared_bytes = words(site.grid), words(site.block), registers[site.shared_bytes]
    return Launch(function.name, grid, block, shared_bytes, attributes, params, tensor_maps)


def check_limits(launch: Launch, shared_limit: int) -> None:
    """Refuses what the driver would refuse, before any launch of the call has been made."""
    grid, block = launch.grid, launch.block
    if any(size > most for size, most in zip(grid, MAX_GRID, strict=True)):
        shown = tuple(signed(size, 32) for size in grid)
        raise Refusal(f"grid: expected at most {MAX_GRID}, got {shown}. Split the call.")
    if block[2] > MAX_BLOCK[2] or not 0 < math.prod(block) <= MAX_THREADS:
        raise Refusal(f"block: expected 1 to {MAX_THREADS} threads within {MAX_BLOCK}, got {block}")
    if launch.shared_bytes > shared_limit:
        raise Refusal(
            f"shared memory: expected at most {shared_limit} bytes on this device, "
            f"got {signed(launch.shared_bytes)}"
        )
    if (cluster := launch.cluster) and (
        not 0 < math.prod(cluster) <= MAX_CLUSTER
        or any(size % part for size, part in zip(grid, cluster, strict=True))
    ):
        raise Refusal(
            f"cluster: expected 1 to {MAX_CLUSTER} blocks that divide the grid {grid}, "
            f"got {cluster}"
        )


def shared_limit(device: Device, function: Function) -> int:
    """The most dynamic shared memory that a launch of the function may ask for."""
    return max(device.shared_bytes_per_block - function.static_shared_bytes, 0)
