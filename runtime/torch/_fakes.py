"""The outputs that a functional operator will return, from tensors whose sizes may be symbolic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._arguments import torch_tensors
from .._arguments.dlpack import unpack_pairs
from .._arguments.folding import trailing_axes_by_leaf
from .._arguments.tensor import Tensor
from .._dispatch.allocation import plan_allocation
from .._dispatch.miss import explain_miss
from .._dispatch.selection import complete
from .._errors import Refusal, UnknownOutput
from .._formats.dtypes import DTYPES, find_dtype
from .._formats.index import KIND, parse_feature
from .._kernel import Kernel, dispatcher_of


class _View(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def _view(tensor: Any) -> _View:
    layout = tuple(tensor.shape), tensor.stride()
    return _View(
        *(unpack_pairs(*layout) if find_dtype(tensor.dtype) is DTYPES["f4e2m1"] else layout)
    )


def _example(value: Any) -> Any:
    """As it is in the call that is being traced. Asking puts no guard on it."""
    if isinstance(value, (list, tuple)):
        return [_example(item) for item in value]
    if isinstance(value, torch.Tensor):
        return Tensor(0, value.dtype, *_example(_view(value)))
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return value.node.hint or 0 if is_symbolic else value


def fake_outputs(kernel: Kernel, args: Any, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """`leaves` are `args` by leaf. Only the sizes that fix an output's layout get a guard."""
    dispatcher = dispatcher_of(kernel)
    family, call = dispatcher.family, dispatcher.read(_example(args), {})
    selection, targets = complete(family, dispatcher.selection), list(family.indexes)
    outputs, _, rests_on = plan_allocation(family, selection, call.given, call.values, targets)
    if not outputs:
        raise explain_miss(family, selection, call, targets, None)
    tensors = {leaf: value for leaf, value in leaves.items() if torch.is_tensor(value)}
    views = {leaf: _view(tensor) for leaf, tensor in tensors.items()}
    trailing = trailing_axes_by_leaf(family.interface)
    for leaf, axis in map(parse_feature, rests_on):
        if not isinstance(folded := call.values[leaf], Tensor):
            sizes = [leaves.get(leaf, 0)]
        elif axis == KIND:
            sizes = list(views[leaf].strides)
        else:
            sizes = list(views[leaf].shape)
            from_end = len(folded.shape) - axis
            is_leading = from_end > trailing.get(leaf, from_end)
            sizes = sizes[: len(sizes) - trailing[leaf]] if is_leading else [sizes[-from_end]]
        for size in sizes:
            int(size)  # This makes the guard.
    made = {}
    for output in outputs:
        try:
            if not tensors:
                raise Refusal("no argument is a tensor, whose device it would take")
            *layout, dtype = torch_tensors.in_torchs_terms(
                DTYPES[output.dtype], *output.layout(views)
            )
        except Refusal as refusal:
            raise UnknownOutput(family.name, output.leaf, str(refusal)) from None
        made[output.leaf] = next(iter(tensors.values())).new_empty_strided(*layout, dtype=dtype)
    return made
