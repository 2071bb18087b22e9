"""Packs a validated plan into the words that native/candidate.c unpacks. The two go together."""

import math
import struct
from collections.abc import Iterable, Sequence

from ._contexts import Context, shared_limit
from ._dispatch import device_facts
from ._dtypes import DTYPES
from ._extension import native
from ._family import Variant
from ._operations import FLOAT_FORMATS, INTEGER_BITS, float_to_bits, signed, unsigned
from ._plan import MapSite, Program, Site
from ._signature import MAX_RANK, ScalarRule, Signature, TensorRule, Term
from ._tensor import tensor_kind

_FLOAT_TYPES = {name: 65 + index for index, name in enumerate(FLOAT_FORMATS)}
_TYPES = {"": 64, **INTEGER_BITS, **_FLOAT_TYPES}
_OPCODES = {name: code for code, name in enumerate(native.OPERATIONS)} if native else {}
_FIXED = -1
_MAP_RANK = 5


class _Words:
    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def add(self, *values: int) -> None:
        self.parts.append(struct.pack(f"={len(values)}q", *map(signed, values)))

    def add_padded(self, values: Sequence[int], length: int) -> None:
        self.add(*values, *[0] * (length - len(values)))

    def add_bytes(self, content: bytes) -> None:
        self.parts.append(content + bytes(-len(content) % 8))


def lower(variant: Variant, context: Context) -> object:
    """The variant as the native launcher holds it. Unless loaded, it can only accept or refuse."""
    handles = context.loaded(variant)
    key = (context.id, handles is not None)
    if key not in variant._lowered:
        plan, words = variant._plan, _Words()
        facts = device_facts(variant, context)
        words.add(handles is not None, context.mends_tensor_maps, len(plan.signature.variables))
        _add_signature(words, plan.signature, list(variant._family.leaf_kinds), facts)
        functions = [
            (handles[index] if handles else 0, shared_limit(context.device, function))
            for index, function in enumerate(plan.functions)
        ]
        _add_program(words, plan.guard, functions)
        _add_program(words, plan.host, functions)
        variant._lowered[key] = native.make_candidate(b"".join(words.parts), str(variant))
    return variant._lowered[key]


def _add_signature(
    words: _Words, signature: Signature, leaves: list[str], facts: list[int]
) -> None:
    taken = {rule.name for rule in signature.rules}
    absent = [index for index, leaf in enumerate(leaves) if leaf not in taken]
    tensors, pointers, scalars, dims, *_ = signature
    words.add(*map(len, (absent, tensors, pointers, scalars, dims, facts)))
    words.add(*absent)
    for tensor in tensors:
        words.add(leaves.index(tensor.name))
        _add_tensor(words, tensor, [dim.name for dim in dims])
    for pointer in pointers:
        words.add(leaves.index(pointer.name), DTYPES[pointer.dtype].number, pointer.align)
    for scalar in scalars:
        words.add(leaves.index(scalar.name))
        _add_scalar(words, scalar)
    for dim in dims:
        words.add(dim.min, dim.max, dim.multiple_of, dim.bits == 64)
    words.add(*facts)


def _add_tensor(words: _Words, rule: TensorRule, dims: list[str]) -> None:
    def terms(items: Iterable[Term]) -> list[int]:
        pairs = ((dims.index(t), 0) if isinstance(t, str) else (_FIXED, t) for t in items)
        return [word for pair in pairs for word in pair]

    kind = tensor_kind(DTYPES[rule.dtype], len(rule.shape))
    words.add(kind, len(rule.shape), rule.written, rule.align, rule.large, rule.strides is None)
    words.add_padded(terms(rule.shape), 2 * MAX_RANK)
    words.add_padded(terms(rule.strides or ()), 2 * MAX_RANK)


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


def _add_program(words: _Words, program: Program, functions: list[tuple[int, int]]) -> None:
    words.add(program.registers, *map(len, (program.constants, program.code, program.sites)))
    words.add(len(program.maps), *program.constants)
    for name, kind, *operands in program.code:
        padded = operands + [0] * (4 - len(operands))
        mask = unsigned(-1, min(_TYPES[kind], 64))
        words.add_bytes(struct.pack("=QHH4H", mask, _OPCODES[name], _TYPES[kind], *padded))
    for map_site in program.maps:
        _add_map(words, map_site)
    for site in program.sites:
        _add_site(words, site, *functions[site.function])


def _add_map(words: _Words, site: MapSite) -> None:
    data_type, address, dims, strides, box, element_strides, *modes = site.arguments
    words.add(site.result, len(dims), data_type, address)
    for registers in (dims, strides, box, element_strides):
        words.add_padded(registers, _MAP_RANK)
    words.add(*modes)


def _add_site(words: _Words, site: Site, function: int, shared: int) -> None:
    template, offsets, fields = bytearray(), [], []
    for param in site.params:
        offsets.append(len(template))
        fields += [(len(template) + offset, size, source) for offset, size, source in param.fields]
        template += param.template + bytes(-len(param.template) % 8)
    words.add(function, shared, *site.grid, *site.block, site.shared_bytes)
    words.add(len(site.attributes), len(offsets), len(fields), len(template))
    words.add(sum(len(param.template) for param in site.params))
    for key, *sources in site.attributes:
        words.add_padded((key, len(sources), *sources), 5)
    words.add(*offsets)
    for field in fields:
        words.add_bytes(struct.pack("=HHH", *field))
    words.add_bytes(bytes(template))
