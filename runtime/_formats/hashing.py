"""The hash that names a variant in tuning tables."""

import hashlib
import struct
from collections.abc import Callable

from .index import Entry
from .plan import Plan, Program
from .schema import to_json
from .store import content_hash

_DIGITS = 32
_SECTION = struct.Struct("<4xIQ8xQQ24s")
_SYMBOL_BYTES, _NAME_BYTES = 24, 4
_STRINGS, _NO_BYTES = 3, 8
_SYMBOL_TABLES = (2, 0x70000085)  # Blackwell's cubins have a second one.


def code_hash(cubin: bytes) -> str:
    """Covers a cubin's sections, but not what they and its symbols are called."""
    (table,), (count,) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<H", cubin, 60)
    digest = hashlib.sha256(cubin[:24] + cubin[48:52])  # its ABI and its architecture
    for kind, flags, start, size, rest in _SECTION.iter_unpack(cubin[table : table + 64 * count]):
        if kind == _STRINGS:
            continue
        content = bytearray(b"" if kind == _NO_BYTES else cubin[start : start + size])
        for place in range(0, len(content), _SYMBOL_BYTES) if kind in _SYMBOL_TABLES else ():
            content[place : place + _NAME_BYTES] = bytes(_NAME_BYTES)
        digest.update(struct.pack("<IQQ", kind, flags, size) + rest + content)
    return digest.hexdigest()


def _without_wording(program: Program) -> Program:
    return program._replace(messages=())


def hash_of_behaviour(plan: Plan, cubin: bytes) -> str:
    """Covers which calls it takes and what it launches, and nothing that is only said of them."""
    signature = plan.signature._replace(when="")  # The guard holds its meaning.
    programs = map(_without_wording, (plan.guard, plan.host))
    functions = [function._replace(name="") for function in plan.functions]
    return content_hash(to_json([signature, *programs, functions, code_hash(cubin)]))[:_DIGITS]


def hash_of_files(entry: Entry) -> str:
    """What format 1 names a variant by."""
    return content_hash(f"{entry.plan} {entry.cubin}".encode())[:_DIGITS]


def variant_hash(entry: Entry) -> str:
    return entry.hash or hash_of_files(entry)


def lasting_hash(entry: Entry, files: Callable[[], tuple[Plan, bytes]]) -> str:
    """The hash that a rebuild of the variant has. Format 1 does not store it."""
    return entry.hash or hash_of_behaviour(*files())
