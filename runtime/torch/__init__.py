"""Registers kernels as torch operators, so that `torch.compile` can trace calls to them."""

import keyword
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, overload

from .._bundle import Bundle
from .._errors import Error
from .._kernel import Kernel, dispatcher_of
from ._operator import Operator
from ._schemas import obstacle_of

__all__ = ["register"]

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")

_lock = threading.Lock()
_operators: dict[str, Operator] = {}  # A Library that is dropped takes its operators with it.


@overload
def register(
    source: Kernel, *, namespace: str = ..., name: str | None = ...
) -> Callable[..., Any]: ...


@overload
def register(source: Bundle, *, namespace: str = ...) -> dict[str, Callable[..., Any]]: ...


def register(
    source: Kernel | Bundle, *, namespace: str = "cubinet", name: str | None = None
) -> Callable[..., Any] | dict[str, Callable[..., Any]]:
    """Makes `torch.ops.<namespace>.<name>` of a kernel, and returns the operator.

    For a bundle, it returns an operator for each kernel's name, and warns of those it skips.
    """
    _check_name("namespace", namespace)
    if isinstance(source, Kernel):
        if obstacle := obstacle_of(source):
            raise Error(f"{source.name} cannot be a torch operator: {obstacle}.")
        if name is not None:
            _check_name("name", name)
        return _define(source, namespace, name or _operator_name(source.name))
    if not isinstance(source, Bundle):
        raise Error(f"register: expected a bundle or a kernel, got {type(source).__name__}.")
    if name is not None:
        raise Error("register: name= names one operator, so pass one kernel: bundle['...'].")
    operators = {}
    for kernel in source.values():
        if obstacle := obstacle_of(kernel):
            message = f"{kernel.name} was not made a torch operator: {obstacle}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            operators[kernel.name] = _define(kernel, namespace, _operator_name(kernel.name))
    return operators


def _is_usable(name: object) -> bool:
    # `torch.ops.<namespace>.name` is the namespace's own name.
    valid = isinstance(name, str) and _NAME.fullmatch(name) and not keyword.iskeyword(name)
    return bool(valid) and name != "name"


def _check_name(what: str, name: object) -> None:
    if not _is_usable(name):
        raise Error(
            f"register: {what}: expected letters, digits and underscores that start with a "
            f"letter, other than 'name' and Python's keywords; got {name!r}."
        )


def _operator_name(kernel: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", kernel)
    return name if _is_usable(name) else f"kernel_{name}"


def _identity(kernel: Kernel) -> tuple[object, ...]:
    dispatcher = dispatcher_of(kernel)
    return kernel.name, dispatcher.family.digests, dispatcher.selection


def _define(kernel: Kernel, namespace: str, name: str) -> Callable[..., Any]:
    qualified = f"{namespace}::{name}"
    with _lock:
        if qualified not in _operators:
            _operators[qualified] = Operator(kernel, namespace, name)
        operator = _operators[qualified]
        if _identity(operator.kernel) != _identity(kernel):
            raise Error(
                f"{kernel.name}: the operator {qualified} is taken by {operator.kernel!r} from "
                f"{dispatcher_of(operator.kernel).family.store.roots[0]}, which is another "
                "kernel, build or selection. Pass another namespace=, or name= for one kernel."
            )
        operator.use(kernel)  # The same code, perhaps loaded with another tuning table.
        return operator.packet
