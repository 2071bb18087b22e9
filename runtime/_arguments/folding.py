"""Folds tensors' leading axes into as few as their strides allow. native/folding.c is its twin."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from .._errors import Refusal, copy_advice
from .._formats.dtypes import DTYPES
from .._formats.index import Interface
from .._formats.schema import INT64_MAX
from .tensor import Tensor, Value, Values, borrowed_tensor


def trailing_axes(interface: Interface) -> list[dict[str, int]]:
    """The interface's `leading`, by leaf."""
    return [
        {leaf: group[a.name] for a in interface.arguments if a.name in group for leaf in a.leaves}
        for group in interface.leading
    ]


def trailing_axes_by_leaf(interface: Interface) -> dict[str, int]:
    """All groups in one."""
    return {leaf: count for group in trailing_axes(interface) for leaf, count in group.items()}


def _gaps(lead: Sequence[int], strides: Sequence[int]) -> set[int]:
    """The axes that cannot join the one before them. An axis of size 1 joins any."""
    gaps, before, count = set(), None, 1
    for axis, extent in enumerate(() if 0 in lead else lead):
        if extent > 1:
            count *= extent
            if before is not None and (before != extent * strides[axis] or count > INT64_MAX):
                gaps.add(axis)
            before = strides[axis]
    return gaps


def _folded(tensor: Tensor, count: int, gaps: Collection[int]) -> Tensor:
    shape, strides = [1], [0]
    for axis in range(count):
        if axis in gaps:
            shape.append(1)
            strides.append(0)
        if tensor.shape[axis] != 1:
            shape[-1] *= tensor.shape[axis]
            strides[-1] = tensor.strides[axis]
    layout = (*shape, *tensor.shape[count:]), (*strides, *tensor.strides[count:])
    dtype = DTYPES[tensor.dtype]
    return borrowed_tensor(tensor.address, dtype, *layout, tensor.device, tensor._read_only)


def _tensors(group: dict[str, int], given: Values) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
    """Each with its leading extents."""
    return {
        leaf: (tensor, tensor.shape[: len(tensor.shape) - trailing])
        for leaf, trailing in group.items()
        if isinstance(tensor := given[leaf], Tensor) and len(tensor.shape) >= trailing
    }


def fold(interface: Interface, given: Values) -> dict[str, Value]:
    """Tensors with the same leading axes are folded alike, so that one variant can take them."""
    values = dict(given)
    for group in trailing_axes(interface):
        tensors = _tensors(group, given)
        gaps: dict[tuple[int, ...], set[int]] = {}
        first_with: dict[int, str] = {}  # by how many rows it has
        for leaf, (tensor, lead) in tensors.items():
            gaps.setdefault(lead, set()).update(_gaps(lead, tensor.strides))
            first = first_with.setdefault(math.prod(lead), leaf) if len(lead) != 1 else leaf
            if (other := tensors[first][1]) != lead:
                raise Refusal(
                    f"{leaf}: expected the leading axes {list(other)} (from {first}), or one axis "
                    f"of {math.prod(lead)}, got {list(lead)}. Reshape it if the rows do correspond"
                )
        for leaf, (tensor, lead) in tensors.items():
            if len(lead) != 1:
                values[leaf] = _folded(tensor, len(lead), gaps[lead])
    return values


def why_not_folded(interface: Interface, given: Values) -> list[str]:
    """A sentence for each tensor whose strides keep its leading axes apart."""
    inputs = {leaf for a in interface.arguments if a.kind == "input" for leaf in a.leaves}
    return [
        f"{leaf}: its leading axes {list(lead)} cannot be folded into one, since with the strides "
        f"{list(tensor.strides[: len(lead)])} its rows are not evenly spaced. "
        + copy_advice("a contiguous copy", leaf not in inputs)
        for group in trailing_axes(interface)
        for leaf, (tensor, lead) in _tensors(group, given).items()
        if _gaps(lead, tensor.strides)
    ]
