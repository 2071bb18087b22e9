"""The plan format. A plan that passes `read_plan` cannot make an evaluator misbehave."""

from __future__ import annotations

from typing import Any

from .._records import Record
from . import schema
from .operations import FLOAT_FORMATS, INTEGER_BITS, OPERATIONS
from .schema import UINT64_MAX, Malformed, require
from .signature import Signature, read_signature

MAX_REGISTERS = 16384
MAX_INSTRUCTIONS = 32768
MAX_PARAM_BYTES = 32764
MAX_PARAMS = 1024
MAX_WORKSPACE_BYTES = (1 << 31) - 1
TENSOR_MAP_WORDS = 16

COOPERATIVE, CLUSTER, PDL, PREFERRED_CLUSTER = 2, 4, 6, 11
# CUlaunchAttributeID: its name, and how many 32-bit words its value has.
ATTRIBUTES = {
    COOPERATIVE: ("cooperative", 1),
    CLUSTER: ("cluster", 3),
    5: ("cluster_scheduling", 1),
    PDL: ("pdl", 1),
    8: ("priority", 1),
    10: ("memory_domain", 1),
    PREFERRED_CLUSTER: ("preferred_cluster", 3),
    14: ("carveout", 1),
}
# What each operand of a control instruction indexes.
CONTROL = {
    "jump": ("code",),
    "branch": ("registers", "code", "code"),
    "require": ("registers", "messages"),
    "encode": ("maps",),
    "launch": ("sites",),
    "stop": (),
}

# (operation, type, result, operands...) or, for control, (operation, "", operands...)
Instruction = tuple[Any, ...]


class Message(Record):
    subject: str
    text: str  # each {} stands for one of `values`
    values: tuple[int, ...]


class Param(Record):
    template: bytes
    fields: tuple[tuple[int, ...], ...]  # (offset, size, register), in order of offset


class Site(Record):
    """One launch in the plan. All numbers but `function` and attribute ids are registers."""

    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    attributes: tuple[tuple[int, ...], ...]  # (id, registers...)
    params: tuple[Param, ...]


class TensorMap(Record):
    """The arguments of cuTensorMapEncodeTiled: registers in a plan, values once evaluated."""

    data_type: int
    address: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    l2_promotion: int
    oob_fill: int


class Im2colMap(Record):
    """The arguments of cuTensorMapEncodeIm2col, likewise."""

    data_type: int
    address: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    channels: int
    pixels: int
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    l2_promotion: int
    oob_fill: int


AnyMap = TensorMap | Im2colMap
# For each argument that is a list, how many items fewer than the rank it has.
MAP_LISTS = {
    "dims": 0,
    "strides": 1,
    "box": 0,
    "element_strides": 0,
    "lower_corner": 2,
    "upper_corner": 2,
}


class MapSite(Record):
    result: int  # the first of the registers that receive the descriptor
    arguments: AnyMap


class Program(Record):
    registers: int  # the signature's variables, then the constants, then zeros
    constants: tuple[int, ...]
    code: tuple[Instruction, ...]
    messages: tuple[Message, ...]
    sites: tuple[Site, ...]
    maps: tuple[MapSite, ...]


class Workspace(Record):
    """Scratch memory that the runtime allocates for each launch of a function."""

    param: int  # the one that gets its address
    size: int


class Function(Record):
    name: str
    param_sizes: tuple[int, ...]
    block: tuple[int, ...]  # one that it can be launched with
    registers: int
    local_bytes: int
    static_shared_bytes: int
    dynamic_shared_bytes: int | None  # None: chosen at run time
    min_blocks: int
    carveout: int | None
    workspace: Workspace | None = None


class Coverage(Record):
    """How far the build-time check exercised the plan."""

    samples: int
    branches: int  # each conditional jump counts twice, once for each way
    reached: int


class Plan(Record):
    signature: Signature
    guard: Program
    host: Program
    functions: tuple[Function, ...]
    coverage: Coverage


def _instruction(data: Any) -> Instruction:
    if type(data) is not list or len(data) < 2 or not type(data[0]) is type(data[1]) is str:
        raise Malformed("an instruction", data)
    name, kind, *operands = data
    if name in CONTROL:
        valid = kind == "" and len(operands) == len(CONTROL[name])
    elif name in OPERATIONS:
        arity, on_floats, _ = OPERATIONS[name]
        valid = kind in (FLOAT_FORMATS if on_floats else INTEGER_BITS) and len(data) == arity + 3
    else:
        valid = False
    require(valid and all(type(n) is int and n >= 0 for n in operands), "an instruction", data)
    return tuple(data)


def _hex(data: Any) -> bytes:
    try:
        return bytes.fromhex(data)
    except (TypeError, ValueError):
        raise Malformed("hexadecimal bytes", data) from None


def _site_registers(site: Site, functions: tuple[Function, ...]) -> list[int]:
    require(site.function < len(functions), "a function of this plan", site.function)
    sizes = tuple(len(param.template) for param in site.params)
    require(sizes == functions[site.function].param_sizes, "the function's parameters", sizes)
    used = [*site.grid, *site.block, site.shared_bytes]
    ids = [attribute[0] for attribute in site.attributes]
    require(len(set(ids)) == len(ids), "each launch attribute once", ids)
    for key, *words in site.attributes:
        require(key in ATTRIBUTES and len(words) == ATTRIBUTES[key][1], "a launch attribute", key)
        used += words
    for param in site.params:
        end = 0
        for offset, size, register in param.fields:
            fits = end <= offset <= len(param.template) - size and 1 <= size <= 8
            require(fits, "a field inside its parameter", (offset, size))
            end = offset + size
            used.append(register)
    return used


def _map_registers(site: MapSite) -> list[int]:
    tensor_map = site.arguments
    ranks = {len(x) + MAP_LISTS[key] for key, x in tensor_map._asdict().items() if key in MAP_LISTS}
    require(len(ranks) == 1, "one rank", tensor_map)
    used = [site.result + TENSOR_MAP_WORDS - 1]
    for argument in tensor_map:
        used += argument if isinstance(argument, tuple) else [argument]
    return used


def _validate_program(program: Program, variables: int, functions: tuple[Function, ...]) -> None:
    first_free = variables + len(program.constants)
    require(first_free <= program.registers, "room for the constants", program.registers)
    last = program.code[-1]
    require(last[0] in ("stop", "jump", "branch"), "code that cannot run off its end", last)
    used = [register for message in program.messages for register in message.values]
    for instruction in program.code:
        name, _, *operands = instruction
        for table, operand in zip(CONTROL.get(name, ()), operands, strict=False):
            size = program.registers if table == "registers" else len(getattr(program, table))
            require(operand < size, f"an index into the {table}", instruction)
        if name not in CONTROL:
            used += operands
    for site in program.sites:
        used += _site_registers(site, functions)
    for map_site in program.maps:
        used += _map_registers(map_site)
    highest = max(used, default=-1)
    require(highest < program.registers, f"a register below {program.registers}", highest)


def _checked(**fields: Any) -> Plan:
    plan = Plan(**fields)
    require(not plan.guard.sites and not plan.guard.maps, "a guard that only computes", "a launch")
    for function in plan.functions:
        total = sum(function.param_sizes)
        require(total <= MAX_PARAM_BYTES, f"at most {MAX_PARAM_BYTES} parameter bytes", total)
        if workspace := function.workspace:
            is_address = function.param_sizes[workspace.param :][:1] == (8,)
            require(is_address, "a workspace whose parameter has 8 bytes", workspace)
    for program in (plan.guard, plan.host):
        _validate_program(program, len(plan.signature.variables), plan.functions)
    return plan


_index = schema.integer(0, 65535)
_count = schema.integer(0, (1 << 31) - 1)
_triple = schema.list_of(_index, 3, 3)
_per_axis = schema.list_of(_index, 5)
_param = schema.record(Param, template=_hex, fields=schema.list_of(_triple, MAX_PARAM_BYTES))
_site = schema.record(
    Site,
    function=_index,
    grid=_triple,
    block=_triple,
    shared_bytes=_index,
    attributes=schema.list_of(schema.list_of(_index, 4, 2), len(ATTRIBUTES)),
    params=schema.list_of(_param, MAX_PARAMS),
)
_tiled_map, _im2col_map = (
    schema.record(kind, **{key: _per_axis if key in MAP_LISTS else _index for key in kind._fields})
    for kind in (TensorMap, Im2colMap)
)


def _tensor_map(data: Any) -> Any:
    return (_im2col_map if type(data) is dict and "pixels" in data else _tiled_map)(data)


_message = schema.record(
    Message, subject=schema.text, text=schema.text, values=schema.list_of(_index, 8)
)
_program = schema.record(
    Program,
    registers=schema.integer(0, MAX_REGISTERS),
    constants=schema.list_of(schema.integer(0, UINT64_MAX), MAX_REGISTERS),
    code=schema.list_of(_instruction, MAX_INSTRUCTIONS, 1),
    messages=schema.list_of(_message, 4096),
    sites=schema.list_of(_site, 4096),
    maps=schema.list_of(schema.record(MapSite, result=_index, arguments=_tensor_map), 1024),
)
_function = schema.record(
    Function,
    name=schema.text,
    param_sizes=schema.list_of(schema.integer(1, MAX_PARAM_BYTES), MAX_PARAMS),
    block=_triple,
    **dict.fromkeys(("registers", "local_bytes", "static_shared_bytes", "min_blocks"), _count),
    dynamic_shared_bytes=schema.optional(_count),
    carveout=schema.optional(schema.integer(-1, 100)),
    workspace=schema.Added(
        schema.record(Workspace, param=_index, size=schema.integer(1, MAX_WORKSPACE_BYTES))
    ),
)
read_plan = schema.record(
    _checked,
    signature=read_signature,
    guard=_program,
    host=_program,
    functions=schema.list_of(_function, 4096),
    coverage=schema.record(Coverage, samples=_count, branches=_count, reached=_count),
)
