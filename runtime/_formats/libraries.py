"""The libraries that a bundle's indexes record. Serving has no use for this."""

from collections.abc import Iterable

from .family import Family
from .index import Library
from .schema import to_json

NOT_RECORDED = "not recorded"


def in_order(libraries: Iterable[Library]) -> tuple[Library, ...]:
    return tuple(sorted(set(libraries), key=to_json))


def libraries_of(families: Iterable[Family]) -> tuple[tuple[Library, ...], list[str]]:
    """Also names the kernels that have an index from before libraries were recorded."""
    found = [(f.name, index.provenance.libraries) for f in families for index in f.indexes.values()]
    unrecorded = sorted({name for name, libraries in found if libraries is None})
    return in_order(each for _, libraries in found for each in libraries or ()), unrecorded
