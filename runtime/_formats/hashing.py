"""The hash that names a variant in tuning tables."""

from collections.abc import Callable

from .index import Entry
from .plan import Plan, Program
from .schema import to_json
from .store import content_hash

_DIGITS = 32


def _without_wording(program: Program) -> Program:
    return program._replace(messages=())


def hash_of_behaviour(plan: Plan, cubin: str) -> str:
    """Covers which calls it takes and what it launches, and nothing that is only said of them."""
    signature = plan.signature._replace(when="")  # The guard holds its meaning.
    programs = map(_without_wording, (plan.guard, plan.host))
    return content_hash(to_json([signature, *programs, plan.functions, cubin]))[:_DIGITS]


def hash_of_files(entry: Entry) -> str:
    """What format 1 names a variant by."""
    return content_hash(f"{entry.plan} {entry.cubin}".encode())[:_DIGITS]


def variant_hash(entry: Entry) -> str:
    return entry.hash or hash_of_files(entry)


def lasting_hash(entry: Entry, plan: Callable[[], Plan]) -> str:
    """The hash that a rebuild of the variant has. Format 1 does not store it."""
    return entry.hash or hash_of_behaviour(plan(), entry.cubin)
