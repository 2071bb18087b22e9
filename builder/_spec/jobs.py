"""One variant with every formula evaluated: all that a worker needs to build it."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime._formats.family import variant_label
from runtime._formats.signature import Signature
from runtime._formats.targets import Target

from .captured import Captured
from .values import Reference


@dataclass(frozen=True)
class Binding:
    """What one parameter of the entry, or one member of a group, is given."""

    param: str
    kind: str  # tensor, pointer, scalar, stream, const, list, tuple, struct or repeated
    name: str = ""  # of its rule in the signature, or of a scalar's variable
    value: Any = None  # a constant, a scalar's dtype, a struct's class or a pointer's space
    members: tuple["Binding", ...] = ()
    traced_as: Reference | None = None  # the kernel's element type, if it is not the caller's


@dataclass(frozen=True)
class Requirement:
    condition: Any
    subject: str
    text: str
    values: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Computed:
    name: str
    dtype: str
    value: Any


@dataclass(frozen=True)
class Recipe:
    entry: Reference
    init: dict[str, Any] | None
    bindings: tuple[Binding, ...]
    signature: Signature
    guard: tuple[Requirement | Computed, ...]  # in the order to evaluate them
    pdl_without_wait: bool | tuple[str, ...]


def _references(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, (dict, tuple, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)
    elif dataclasses.is_dataclass(value):
        yield from _references(vars(value))


@dataclass(frozen=True)
class Job:
    kernel: str
    target: Target
    params: dict[str, Any]
    order: int
    spec_path: Path  # as it was typed
    folder: Path
    recipe: Recipe
    options: tuple[str, ...]
    env: dict[str, str]
    device: dict[str, int]
    inputs: tuple[str, ...] | None  # what it uses that cannot be followed, if the spec says
    import_roots: tuple[str, ...]  # relative to `folder`
    active_clusters: dict[int, int]  # by size. Unlike `device`, the guard checks these.
    captured: Captured | None = None

    @property
    def import_folders(self) -> list[str]:
        return [os.path.normpath(self.folder / root) for root in self.import_roots]

    @property
    def references(self) -> list[Reference]:
        """What its spec names in Python, the entry first."""
        recipe = self.recipe
        return list(dict.fromkeys(_references((recipe.entry, recipe.init, recipe.bindings))))

    def __str__(self) -> str:
        return variant_label(self.kernel, self.params, self.target)
