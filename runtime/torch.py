"""Registers kernels as torch operators, so that `torch.compile` can trace calls to them."""

import keyword
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch

from ._arguments import torch_tensors
from ._arguments.tensor import Tensor
from ._bundle import Bundle
from ._dispatch.overlap import share_memory, unproven_pairs
from ._errors import CallError, Error, OverlapError, listed
from ._formats.index import TENSOR_KINDS, Argument, Axis
from ._kernel import Kernel, dispatcher_of

__all__ = ["register"]

_WRITTEN = ("output", "inout")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_AXIS_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}
# Without one of these, Inductor may pad or transpose a tensor on its way to the kernel.
_STRIDES_TAG = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)

_lock = threading.Lock()
_operators: dict[str, "_Operator"] = {}  # A Library that is dropped takes its operators with it.


@overload
def register(
    source: Kernel, *, namespace: str = ..., name: str | None = ...
) -> Callable[..., None]: ...


@overload
def register(source: Bundle, *, namespace: str = ...) -> dict[str, Callable[..., None]]: ...


def register(
    source: Kernel | Bundle, *, namespace: str = "cubinet", name: str | None = None
) -> Callable[..., None] | dict[str, Callable[..., None]]:
    """Makes `torch.ops.<namespace>.<name>` of a kernel, and returns the operator.

    For a bundle, it returns an operator for each kernel's name, and warns of those it skips.
    """
    _check_name("namespace", namespace)
    if isinstance(source, Kernel):
        if obstacle := _obstacle(source):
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
        if obstacle := _obstacle(kernel):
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


def _arguments(kernel: Kernel) -> tuple[Argument, ...]:
    return dispatcher_of(kernel).family.interface.arguments


def _open_axes(kernel: Kernel) -> list[Axis]:
    dispatcher = dispatcher_of(kernel)
    axes = dispatcher.family.interface.axes
    return [a for a in axes if a.role == "selected" and a.name not in dispatcher.selection]


def _axis_type(kernel: Kernel, axis: Axis) -> str | None:
    """None for an axis that cannot be a keyword argument."""
    if any(argument.name == axis.name for argument in _arguments(kernel)):
        return None
    values = axis.values or [variant.params[axis.name] for variant in kernel.variants]
    if all(type(value) is list and all(type(n) is int for n in value) for value in values):
        return "int[]"
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return "float"
    return _AXIS_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def _obstacle(kernel: Kernel) -> str:
    arguments = _arguments(kernel)
    if pointers := [argument.name for argument in arguments if argument.kind == "pointer"]:
        return (
            f"torch cannot know what it reads or writes through a pointer ({listed(pointers)}). "
            "Declare tensors in its spec, or call it directly"
        )
    if not any(argument.kind in _WRITTEN for argument in arguments):
        return "it has no output or inout, so torch.compile would delete every call to it"
    for axis in _open_axes(kernel):
        if not axis.default and not _axis_type(kernel, axis):
            return (
                f"its axis '{axis.name}' cannot be an operator's argument. "
                f"Register bundle['{kernel.name}'].select({axis.name}=...)"
            )
    return ""


def _argument_type(argument: Argument, position: int) -> str:
    # A scalar's dtype and default may differ between variants, so both are left to dispatch.
    kind = "Tensor" if argument.kind in TENSOR_KINDS else "Scalar"
    mutation = f"(a{position}!)" if argument.kind in _WRITTEN else ""
    return kind + mutation + "[]" * (argument.items is not None) + "?" * argument.optional


def _schema(kernel: Kernel) -> str:
    arguments = _arguments(kernel)
    parts = []
    for position, argument in enumerate(arguments):
        # torch allows no default before a required argument.
        default = "=None" if all(later.optional for later in arguments[position:]) else ""
        parts.append(f"{_argument_type(argument, position)} {argument.name}{default}")
    keywords = [
        f"{kind}? {axis.name}=None" if axis.default else f"{kind} {axis.name}"
        for axis in _open_axes(kernel)
        if (kind := _axis_type(kernel, axis))
    ]
    return f"({', '.join(parts + ['*'] * bool(keywords) + keywords)}) -> ()"


def _identity(kernel: Kernel) -> tuple[object, ...]:
    dispatcher = dispatcher_of(kernel)
    return kernel.name, dispatcher.family.digests, dispatcher.selection


class _Operator:
    def __init__(self, kernel: Kernel, namespace: str, name: str) -> None:
        self.kernel = kernel
        self._arguments = _arguments(kernel)
        self._unproven = unproven_pairs(dispatcher_of(kernel).family.interface)
        schema, tags = name + _schema(kernel), (_STRIDES_TAG, torch.Tag.pt2_compliant_tag)
        library: Any = torch.library.Library
        try:
            self._library = library(namespace, "FRAGMENT")
            self._library.define(schema, tags=tags)
        except (RuntimeError, ValueError) as error:
            raise Error(
                f"{kernel.name}: torch refuses the operator {namespace}::{schema}. Pass another "
                f"namespace= or name=, or rename an argument that torch reserves. It says: {error}"
            ) from None
        # For every backend, so that a CPU tensor gets the kernel's own refusal.
        self._library.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{namespace}::{name}", self._trace, lib=self._library)
        self.overload: Callable[..., None] = getattr(getattr(torch.ops, namespace), name).default

    def _by_leaf(self, args: Sequence[Any]) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        for argument, value in zip(self._arguments, args, strict=False):
            items = [value] if argument.items is None else value or []
            leaves.update(zip(argument.leaves, items, strict=False))
        return {leaf: value for leaf, value in leaves.items() if torch.is_tensor(value)}

    def _with_copy_of(self, tensor: Any, args: Sequence[Any]) -> list[Any]:
        """The same call, but every input that is `tensor` is a copy with the same strides."""
        copy = tensor.as_strided((torch_tensors.span(tensor),), (1,)).clone()
        copy = copy.as_strided(tensor.shape, tensor.stride())

        def swap(value: Any) -> Any:
            if type(value) is list:
                return list(map(swap, value))
            return copy if value is tensor else value

        pairs = zip(self._arguments, args, strict=False)
        return [swap(value) if argument.kind == "input" else value for argument, value in pairs]

    def _run(self, /, *given: Any, **axes: Any) -> None:
        """Inductor drops clones of inputs, so an input may arrive in an output's memory."""
        kernel = self.kernel.select(**axes) if axes else self.kernel
        args: Sequence[Any] = given
        if self._unproven:
            tensors = self._by_leaf(args)
            for written, read in self._unproven:
                if (
                    written in tensors
                    and read in tensors
                    and _alias(tensors[written], tensors[read])
                ):
                    args = self._with_copy_of(tensors[read], args)
        while True:
            try:
                return kernel(*args)
            except OverlapError as error:
                if dispatcher_of(kernel).family.leaf_kinds[error.other] != "input":
                    raise
                args = self._with_copy_of(self._by_leaf(args)[error.other], args)

    def _trace(self, /, *args: Any, **axes: Any) -> None:
        """Compiled code runs with grad mode off, so only tracing sees a gradient being lost."""
        for leaf, tensor in self._by_leaf(args).items():
            if torch_tensors.needs_gradient(tensor):
                raise CallError(f"{self.kernel.name}: {leaf}: {torch_tensors.GRADIENT_REFUSAL}.")


def _alias(a: Any, b: Any) -> bool:
    def as_bytes(tensor: Any) -> Tensor:
        dtype = f"u{8 * tensor.element_size()}"
        return Tensor(tensor.data_ptr(), dtype, tensor.shape, tensor.stride())

    return a.untyped_storage() is b.untyped_storage() and share_memory(as_bytes(a), as_bytes(b))


def _define(kernel: Kernel, namespace: str, name: str) -> Callable[..., None]:
    qualified = f"{namespace}::{name}"
    with _lock:
        if qualified not in _operators:
            _operators[qualified] = _Operator(kernel, namespace, name)
        operator = _operators[qualified]
        if _identity(operator.kernel) != _identity(kernel):
            raise Error(
                f"{kernel.name}: the operator {qualified} is taken by {operator.kernel!r} from "
                f"{dispatcher_of(operator.kernel).family.store.roots[0]}, which is another "
                "kernel, build or selection. Pass another namespace=, or name= for one kernel."
            )
        operator.kernel = kernel  # The same code, perhaps loaded with another tuning table.
        return operator.overload
