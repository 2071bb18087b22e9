"""What a user sees of a variant."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from ._formats.family import StoredVariant


class Variant:
    """One compiled form of a kernel. Get one from `Kernel.variants` or `Kernel.explain`."""

    def __init__(self, stored: StoredVariant) -> None:
        self._params = stored.entry.params
        self._target = str(stored.target)
        self._hash = stored.hash
        self._label = str(stored)

    @property
    def params(self) -> dict[str, Any]:
        """Its value on each axis of the spec, with dtypes by name."""
        return copy.deepcopy(self._params)

    @property
    def target(self) -> str:
        return self._target

    @property
    def hash(self) -> str:
        """Names its code and its plan; tuning tables refer to it."""
        return self._hash

    def __str__(self) -> str:
        return self._label

    def __repr__(self) -> str:
        return f"<Variant {self}>"


_variants: weakref.WeakKeyDictionary[StoredVariant, Variant] = weakref.WeakKeyDictionary()


def public_variant(stored: StoredVariant) -> Variant:
    """The same object each time, so that users can compare variants and key dicts by them."""
    return _variants.get(stored) or _variants.setdefault(stored, Variant(stored))
