"""The outputs that a caller leaves out: their layouts, and stand-ins until they are allocated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import CallError
from .._formats.index import Interface
from .._records import Record
from .tensor import Tensor, Values

LEADING = -1  # in an Output's `nesting`, all its leading axes
# No real tensor lies here, and each leaf has room to itself. native/outputs.c repeats them.
_STAND_IN_ADDRESS, _STAND_IN_ROOM = 1 << 62, 1 << 54


class Source(Record):
    """A place in the shape of a tensor that the call gives."""

    leaf: str
    from_end: int  # how many axes follow, counting one at this place


class Output(Record):
    """How to make one output. It holds for all calls of a kind, whatever their sizes."""

    leaf: str
    dtype: str
    leading: Source | None  # It has the axes that come before this place.
    extents: tuple[Source | int, ...]  # those after its leading axes
    nesting: tuple[tuple[int, int], ...]  # innermost first: an extent, and its stride's multiple

    def layout(self, given: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """Its shape and its strides. The sizes in `given` may be symbolic."""
        lead = []
        if self.leading:
            whole = given[self.leading.leaf].shape
            lead = list(whole[: len(whole) - self.leading.from_end])
        shape = lead + [
            n if isinstance(n, int) else given[n.leaf].shape[-n.from_end] for n in self.extents
        ]
        strides, span = [0] * len(shape), 1
        for index, multiple in self.nesting:
            span = (span + multiple - 1) // multiple * multiple
            for axis in reversed(range(len(lead))) if index == LEADING else [len(lead) + index]:
                strides[axis] = span
                # A comparison would put a guard on a symbolic size.
                span *= max(shape[axis], 1) if isinstance(shape[axis], int) else shape[axis]
        return shape, strides


def stand_ins(kernel: str, outputs: Sequence[Output], given: Values) -> dict[str, Tensor]:
    """Tensors with no memory, which let a call be checked before anything is allocated for it."""
    found = {}
    for output in outputs:
        address = _STAND_IN_ADDRESS + list(given).index(output.leaf) * _STAND_IN_ROOM
        try:
            found[output.leaf] = Tensor(address, output.dtype, *output.layout(given))
        except CallError as error:
            raise CallError(f"{kernel}: {output.leaf} cannot be allocated. {error}") from None
    return found


def as_result(interface: Interface, made: Mapping[str, Any]) -> Any:
    """What a call returns, from the arrays that were made for it by leaf."""
    results = [
        arrays[0] if argument.items is None else arrays
        for argument in interface.arguments
        if (arrays := [made[leaf] for leaf in argument.leaves if leaf in made])
    ]
    return tuple(results) if len(results) > 1 else results[0] if results else None
