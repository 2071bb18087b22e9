"""Packs a validated plan into the words that native/candidate.c unpacks. The two go together."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from .._dispatch.gpu import device_facts
from .._extension import native
from .._formats.dtypes import DTYPES
from .._formats.family import StoredVariant
from .._formats.index import tensor_kind
from .._formats.interpreter import shared_limit
from .._formats.operations import FLOAT_FORMATS, INTEGER_BITS, float_to_bits, signed, unsigned
from .._formats.plan import Im2colMap, MapSite, Program, Site, Workspace
from .._formats.signature import MAX_RANK, ScalarRule, Signature
from .._records import Record
from .contexts import Context
from .readdressing import readdressing

if TYPE_CHECKING:
    from .._arguments.outputs import Output

_FLOAT_TYPES = {name: 65 + index for index, name in enumerate(FLOAT_FORMATS)}
_TYPES = {"": 64, **INTEGER_BITS, **_FLOAT_TYPES}
_MASKS = {kind: unsigned(-1, min(bits, 64)) for kind, bits in _TYPES.items()}
_OPCODES = {name: code for code, name in enumerate(native.OPERATIONS)} if native else {}
_FIXED = -1
_MAP_RANK = 5
_NO_STEPS = Program(0, (), (("stop", ""),), (), (), ())
_INSTRUCTION = struct.Struct("=Q6H4x")
_SITE = struct.Struct("=Q5I14H")

# Each variant's, by its context's id and whether it is loaded there.
_candidates: WeakKeyDictionary[StoredVariant, dict[tuple[int, bool], object]] = WeakKeyDictionary()


class _Loaded(Record):
    """A function in one context. Its handle and its cluster limit are 0 until it is loaded."""

    handle: int
    shared_limit: int
    cluster_limit: int
    workspace: Workspace | None


class _Words:
    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def add(self, *values: int) -> None:
        self.parts.append(struct.pack(f"={len(values)}q", *map(signed, values)))

    def add_padded(self, values: Sequence[int], length: int) -> None:
        self.add(*values, *[0] * (length - len(values)))

    def add_packed(self, layout: str, *values: int) -> None:
        self.add_bytes(struct.pack(f"={layout}", *values))

    def add_bytes(self, content: bytes) -> None:
        self.parts.append(content + bytes(-len(content) % 8))


def lower(variant: StoredVariant, context: Context) -> object:
    """The variant as the native launcher holds it. Unless loaded, it can only accept or refuse."""
    handles = context.loaded(variant)
    key = (context.id, handles is not None)
    candidates = _candidates.setdefault(variant, {})
    if key not in candidates:
        plan, words = variant.plan, _Words()
        facts = device_facts(variant, context)
        sizes = len(plan.signature.variables), max(plan.guard.registers, plan.host.registers)
        steps, moving = readdressing(plan) or (_NO_STEPS, None)
        flags = handles is not None, context.mends_tensor_maps, context.has_pdl, moving is not None
        words.add_packed("4B2H", *flags, *sizes)
        _add_signature(words, plan.signature, list(variant.family.leaf_kinds), facts)
        cluster_limit = context.max_cluster(variant) if handles else 0
        functions = [
            _Loaded(
                handles[n] if handles else 0,
                shared_limit(context.device, f),
                cluster_limit,
                f.workspace,
            )
            for n, f in enumerate(plan.functions)
        ]
        for program in (plan.guard, plan.host, steps):
            _add_program(words, program, functions, moving or set())
        candidates[key] = native.make_candidate(b"".join(words.parts), str(variant))
    return candidates[key]


def lower_outputs(outputs: Sequence[Output], leaves: list[str]) -> bytes:
    """Each as `Output` in native/launcher.h."""
    words = _Words()
    for leaf, dtype, leading, extents, nesting in outputs:
        words.add(leaves.index(leaf), DTYPES[dtype].number, len(extents), len(nesting))
        for source in (leading or 0, *extents, *[0] * (MAX_RANK - len(extents))):
            if isinstance(source, int):
                words.add(_FIXED, source)
            else:
                words.add(leaves.index(source.leaf), source.from_end)
        words.add_padded([number for step in nesting for number in step], 2 * MAX_RANK)
    return b"".join(words.parts)


def _add_signature(
    words: _Words, signature: Signature, leaves: list[str], facts: list[int]
) -> None:
    taken = {rule.name for rule in signature.rules}
    absent = [index for index, leaf in enumerate(leaves) if leaf not in taken]
    tensors, pointers, scalars, dims, *_ = signature
    terms = [term for tensor in tensors for term in tensor.shape + (tensor.strides or ())]
    words.add_packed("7H", *map(len, (absent, tensors, terms, pointers, scalars, dims, facts)))
    words.add_packed(f"{len(absent)}H", *absent)
    first_term = 0
    for tensor in tensors:
        rank, compact = len(tensor.shape), tensor.strides is None
        places = leaves.index(tensor.name), tensor_kind(DTYPES[tensor.dtype], rank), first_term
        words.add_packed(
            "I3H4B", tensor.align, *places, rank, tensor.written, tensor.large, compact
        )
        first_term += rank if compact else 2 * rank
    names = [dim.name for dim in dims]
    for term in terms:
        words.add(*((names.index(term), 0) if isinstance(term, str) else (_FIXED, term)))
    for pointer in pointers:
        words.add(
            leaves.index(pointer.name),
            DTYPES[pointer.dtype].number,
            pointer.align,
            pointer.nullable,
        )
    for scalar in scalars:
        words.add(leaves.index(scalar.name))
        _add_scalar(words, scalar)
    for dim in dims:
        words.add(dim.min, dim.max, dim.multiple_of, dim.bits == 64)
    words.add(*facts)


def _add_scalar(words: _Words, rule: ScalarRule) -> None:
    dtype, default = DTYPES[rule.dtype], rule.default or 0
    if dtype.is_float:
        low = -math.inf if rule.min is None else rule.min
        high = math.inf if rule.max is None else rule.max
        bounded = rule.min is not None or rule.max is not None
        bits = float_to_bits(rule.dtype, 0.0 if rule.default is None else rule.default)
        words.add(_FLOAT_TYPES[rule.dtype], rule.default is not None, bits, bounded)
        words.add(float_to_bits("f64", low), float_to_bits("f64", high), 1)
    else:
        low, high = dtype.integer_range
        is_unsigned = low == 0
        words.add(dtype.bits, rule.default is not None, unsigned(int(default), dtype.bits))
        words.add(is_unsigned, int(low if rule.min is None else rule.min))
        words.add(int(high if rule.max is None else rule.max), rule.multiple_of)


def _add_program(
    words: _Words, program: Program, functions: list[_Loaded], moving: set[int]
) -> None:
    sites, site_data = _Words(), bytearray()
    for index, site in enumerate(program.sites):
        distance = (len(program.sites) - index) * _SITE.size + len(site_data)
        head, data = _pack_site(site, functions[site.function], distance, moving)
        sites.add_bytes(head)
        site_data += data
    counts = map(len, (program.constants, program.code, program.sites, program.maps))
    words.add_packed("5H2xI", program.registers, *counts, len(site_data))
    words.add(*program.constants)
    words.parts += (
        _INSTRUCTION.pack(_MASKS[kind], _OPCODES[name], _TYPES[kind], *(*operands, 0, 0, 0, 0)[:4])
        for name, kind, *operands in program.code
    )
    for map_site in program.maps:
        _add_map(words, map_site)
    words.add_bytes(b"".join(sites.parts) + site_data)


def _add_map(words: _Words, site: MapSite) -> None:
    given = site.arguments
    words.add(site.result, len(given.dims), given.data_type, given.address)
    box = (given.channels, given.pixels) if isinstance(given, Im2colMap) else given.box
    for registers in (given.dims, given.strides, box, given.element_strides):
        words.add_padded(registers, _MAP_RANK)
    words.add(given.interleave, given.swizzle, given.l2_promotion, given.oob_fill)
    if isinstance(given, Im2colMap):
        padding = [0] * (_MAP_RANK - len(given.dims))
        words.add_packed("8H", *given.lower_corner, *padding, *given.upper_corner, *padding, 1, 0)
    else:
        words.add(0, 0)


def _pack_site(
    site: Site, function: _Loaded, distance: int, moving: set[int]
) -> tuple[bytes, bytes]:
    """The Site, and the data that it finds `distance` bytes further on."""
    blank, offsets, fields = bytearray(), [], []
    for param in site.params:
        offsets.append(len(blank))
        fields += [(len(blank) + offset, size, source) for offset, size, source in param.fields]
        blank += param.template + bytes(-len(param.template) % 8)
    handle, shared, cluster, workspace = function
    if workspace:  # Its parameter holds its size until the launch.
        struct.pack_into("=Q", blank, offsets[workspace.param], workspace.size)
        fields = [field for field in fields if field[0] // 8 != offsets[workspace.param] // 8]
    data = _Words()
    attributes = ((key, len(words), *words, 0, 0)[:5] for key, *words in site.attributes)
    data.add_bytes(b"".join(struct.pack("=2B3H", *attribute) for attribute in attributes))
    data.add_packed(f"{len(offsets)}H", *offsets)
    data.add_bytes(b"".join(struct.pack("=4H", *field, field[2] in moving) for field in fields))
    starts = itertools.accumulate(map(len, data.parts), initial=distance)
    registers = (*site.grid, *site.block, site.shared_bytes)
    counts = map(len, (site.attributes, offsets, fields, blank))
    param_bytes = sum(len(param.template) for param in site.params)
    last = param_bytes, cluster, workspace.param + 1 if workspace else 0
    head = _SITE.pack(handle, shared, *starts, *registers, *counts, *last)
    return head, b"".join(data.parts) + blank
