"""What must still hold for a captured variant to stand in for a compile. Only replay reads it."""

from typing import Any, NamedTuple

from . import schema
from .device import FACTS


class Guards(NamedTuple):
    key: str
    trace: str  # the hash of its IR
    dsl: str
    problem: str  # if it can never be replayed: why
    description: str  # the JSON that the key is the hash of
    changed: tuple[int, ...]  # which of the description's objects the trace changes
    names: str  # all that the traced code uses, with spaces between
    answers: dict[str, str]  # by question
    cached: dict[str, str]  # what `functools` caches held after the trace, by function and key
    anchor: tuple[str, ...]  # a module, and the way from its folder to the spec's
    files: dict[str, str]  # the answers to questions about files
    device: dict[str, int]
    clusters: tuple[tuple[int, ...], ...]  # each a size, and how many of those are active at once
    workspaces: dict[str, tuple[tuple[int, ...], ...]]  # sizes and alignments, by whose they are


def _any_text(data: Any) -> str:
    schema.require(type(data) is str, "text", data)
    return str(data)


def _texts(data: Any) -> dict[str, str]:
    """There are thousands, and a first call waits for them."""
    is_valid = type(data) is dict and set(map(type, data.values())) <= {str} and "" not in data
    schema.require(is_valid, "an object of texts", data)
    return dict(data)


_pair = schema.list_of(schema.integer(), 2, 2)
read_guards = schema.record(
    Guards,
    key=schema.sha256,
    trace=schema.sha256,
    dsl=schema.text,
    problem=_any_text,
    description=_any_text,
    changed=schema.list_of(schema.integer(), 1 << 20),
    names=_any_text,
    answers=_texts,
    cached=_texts,
    anchor=schema.list_of(_any_text, 2, 2),
    files=_texts,
    device=schema.mapping_of(schema.integer(), schema.one_of(FACTS)),
    clusters=schema.list_of(_pair, 16),
    workspaces=schema.mapping_of(schema.list_of(_pair, 1 << 10)),
)
