"""Takes an operator's call straight to the kernel, where torch's dispatcher would add only time."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .._kernel import Kernel

FROM_ANY_OVERLOAD = -1
_PLAIN = (bool, int, float, str, type(None))
# While one of these is true, something in torch wants to see the call.
_OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._is_any_autocast_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)


class Shortcut(NamedTuple):
    """What the native launcher is told. It takes only plain tensors that need no gradient."""

    results: int  # how many tensors the overload returns
    observers: tuple[Callable[[], object], ...]
    otherwise: Callable[..., Any]


def shortcut(
    kernel: Kernel, axes: Collection[str], results: int, dispatch: Callable[..., Any]
) -> functools.partial[Any]:
    """Stands in for `dispatch`, which gets every call that the launcher leaves."""

    @functools.lru_cache(maxsize=256, typed=True)
    def narrowed(**chosen: Any) -> Callable[..., Any]:
        given = {axis: value for axis, value in chosen.items() if value is not None}
        way = Shortcut(results, _OBSERVERS, functools.partial(dispatch, **chosen))
        return functools.partial(kernel.select(**given)._as_operator, way)

    def with_axes(*args: Any, **kwargs: Any) -> Any:
        chosen = {axis: kwargs[axis] for axis in axes if axis in kwargs}
        if not chosen or not all(type(value) in _PLAIN for value in chosen.values()):
            return dispatch(*args, **kwargs)
        return narrowed(**chosen)(*args, **{k: v for k, v in kwargs.items() if k not in chosen})

    way = Shortcut(results, _OBSERVERS, with_axes if axes else dispatch)
    return functools.partial(kernel._as_operator, way)
