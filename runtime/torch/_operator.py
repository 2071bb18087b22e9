"""One kernel's overloads in torch's dispatcher."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._arguments import torch_tensors
from .._arguments.outputs import as_result
from .._arguments.tensor import Tensor
from .._dispatch.overlap import share_memory, unproven_pairs
from .._errors import CallError, Error, OverlapError, listed
from .._kernel import Kernel, dispatcher_of
from ._fakes import fake_outputs
from ._schemas import WRITING, Form, arguments_of, functional_forms, keyword_axes, schema
from ._shortcut import FROM_ANY_OVERLOAD, shortcut

# Without exact strides, Inductor may pad or transpose a tensor on its way to the kernel.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_WITH_GIVEN_OUTPUTS = {"allocate": False}


def _alias(a: Any, b: Any) -> bool:
    def as_bytes(tensor: Any) -> Tensor:
        dtype = f"u{8 * tensor.element_size()}"
        return Tensor(tensor.data_ptr(), dtype, tensor.shape, tensor.stride())

    return a.untyped_storage() is b.untyped_storage() and share_memory(as_bytes(a), as_bytes(b))


class Operator:
    def __init__(self, kernel: Kernel, namespace: str, name: str) -> None:
        self.kernel = kernel
        self._name = f"torch.ops.{namespace}.{name}"
        self._arguments = arguments_of(kernel)
        self._interface = dispatcher_of(kernel).family.interface
        self._unproven = unproven_pairs(self._interface)
        self._forms = functional_forms(kernel)
        self._right_overloads: set[object] = set()
        library: Any = torch.library.Library
        names = {form: f"{name}.{form.overload}" for form in self._forms}
        names, text = {WRITING: name} | names, name
        try:
            self._library = library(namespace, "FRAGMENT")
            for form, overload in names.items():
                self._library.define(text := overload + schema(kernel, form), tags=_TAGS)
        except (RuntimeError, ValueError) as error:
            raise Error(
                f"{kernel.name}: torch refuses the operator {namespace}::{text}. Pass another "
                f"namespace= or name=, or rename an argument that torch reserves. It says: {error}"
            ) from None
        for form, overload in names.items():
            # For every backend, so that a CPU tensor gets the kernel's own refusal.
            run, trace = (functools.partial(method, form) for method in (self._run, self._trace))
            self._library.impl(overload, run, "CompositeExplicitAutograd")
            torch.library.register_fake(f"{namespace}::{overload}", trace, lib=self._library)
        self.packet: Callable[..., Any] = getattr(getattr(torch.ops, namespace), name)
        overloads = {form: getattr(self.packet, form.overload) for form in names}
        self._dispatch = {form: overload._op for form, overload in overloads.items()}
        ways = [(x, len(form.returns), self._dispatch[form]) for form, x in overloads.items()]
        # torch hashes an operator by its `_op`, so that is set once and then only redirected.
        self._entrances = []
        for each, results, dispatch in (*ways, (self.packet, FROM_ANY_OVERLOAD, self._resolve)):
            each._op = entrance = functools.partial(dispatch)
            self._entrances.append((entrance, results, dispatch))
        torch.jit._builtins._register_builtin(entrance, f"{namespace}::{name}")

    def use(self, kernel: Kernel) -> None:
        self.kernel = kernel
        # The launcher would let pass an overlap that only an operator must undo.
        for entrance, results, dispatch in () if self._unproven else self._entrances:
            target = shortcut(kernel, keyword_axes(kernel), results, dispatch)
            entrance.__setstate__((target.func, target.args, None, None))  # type: ignore[attr-defined]

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        """torch's own choice of overload would take None for an output, and return nothing."""
        values = dict(zip((a.name for a in self._arguments), args, strict=False)) | kwargs
        given = {name for name, value in values.items() if value is not None}
        form = next((form for form in self._forms if form.absent.isdisjoint(given)), WRITING)
        return self._dispatch[form](*args, **kwargs)

    def _by_leaf(self, args: Sequence[Any]) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        for argument, value in zip(self._arguments, args, strict=False):
            items = [value] if argument.items is None else value or []
            leaves.update(zip(argument.leaves, items, strict=False))
        return {leaf: value for leaf, value in leaves.items() if value is not None}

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

    def _run(self, form: Form, /, *given: Any, **axes: Any) -> Any:
        """Inductor drops clones of inputs, so an input may arrive in an output's memory."""
        kernel = self.kernel.select(**axes) if axes else self.kernel
        args: Sequence[Any] = given
        if self._unproven:
            tensors = self._by_leaf(args)
            for written, read in self._unproven:
                if tensors.keys() >= {written, read} and _alias(tensors[written], tensors[read]):
                    args = self._with_copy_of(tensors[read], args)
        if form.returns:
            self._check_overload(form, args, axes)
        while True:
            try:
                return kernel(*args, options=None if form.returns else _WITH_GIVEN_OUTPUTS)
            except OverlapError as error:
                if dispatcher_of(kernel).family.leaf_kinds[error.other] != "input":
                    raise
                args = self._with_copy_of(self._by_leaf(args)[error.other], args)

    def _check_overload(self, form: Form, args: Sequence[Any], axes: dict[str, Any]) -> None:
        """An overload is chosen by which arguments are None, but dtypes may count too."""
        dtypes = tuple(getattr(arg, "dtype", arg is None) for arg in args)
        if (key := (form, dtypes, repr(axes))) not in self._right_overloads:
            self._trace(form, *args, **axes)
            self._right_overloads.add(key)

    def _trace(self, form: Form, /, *args: Any, **axes: Any) -> Any:
        """Compiled code runs with grad mode off, so only tracing sees a gradient being lost."""
        leaves = self._by_leaf(args)
        for leaf, value in leaves.items():
            if torch.is_tensor(value) and torch_tensors.needs_gradient(value):
                raise CallError(f"{self.kernel.name}: {leaf}: {torch_tensors.GRADIENT_REFUSAL}.")
        if not form.returns:
            given = {a.name for a, x in zip(self._arguments, args, strict=False) if x is not None}
            if lacking := [a.name for a in self._arguments if not (a.optional or a.name in given)]:
                raise CallError(f"{self.kernel.name}: {lacking[0]}: expected a tensor, got None.")
            return None
        made = fake_outputs(self.kernel.select(**axes), args, leaves)
        needed = tuple(dict.fromkeys(leaf.partition("[")[0] for leaf in made))
        if needed != form.returns:
            right = [f"{self._name}.{x.overload}" for x in self._forms if x.returns == needed]
            raise CallError(
                f"{self.kernel.name}: expected a call that needs {listed(form.returns)}, got one "
                f"that needs {listed(needed)}. Call {right[0] if right else 'it with its outputs'}."
            )
        return as_result(self._interface, made)
