"""Makes the stand-in arguments that a kernel is traced with, and finds where each one ends up.

The DSL decides how arguments flatten into the host function's parameters. Each stand-in answers
the DSL's own `__c_pointers__` protocol with a marker, so that order is observed and not guessed.
"""

import ctypes
import inspect
import math
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute
from cutlass.base_dsl import typing as dsl_typing
from cutlass.base_dsl.runtime.jit_arg_adapters import JitArgAdapterRegistry, is_argument_constexpr

from runtime._errors import did_you_mean, listed
from runtime._signature import PointerRule, Signature, TensorRule, Term

from .._errors import VariantError
from .._lift.host import Input
from .._lift.llvm_types import Type
from .._spec.jobs import Binding
from .objects import dsl_type, find_object, realise

_MAX_DIVISIBILITY = 1 << 30


@dataclass
class _Marked:
    name: str
    description: str
    inputs: list[Input]
    kinds: list[str]  # the plan types that its inputs must have
    stand_in: Any = None


def _strides(rule: TensorRule) -> list[tuple[Term, ...]]:
    """Each stride as a product."""
    if rule.strides is not None:
        return [(stride,) for stride in rule.strides]
    return [(1, *rule.shape[axis + 1 :]) for axis in range(len(rule.shape))]


class StandIns:
    def __init__(self, signature: Signature, folder: Path, number: int) -> None:
        self._rules = {rule.name: rule for rule in signature.rules}
        self._dims = {dim.name: dim for dim in signature.dims}
        self._folder = folder
        self._number = number  # what every stand-in scalar holds
        self._markers: list[ctypes.c_uint64] = []
        self._marked: dict[int, _Marked] = {}

    def _mark(self, stand_in: Any, marked: _Marked) -> Any:
        self._markers.append(ctypes.c_uint64())
        pointer = ctypes.c_void_p(ctypes.addressof(self._markers[-1]))
        self._marked[ctypes.addressof(self._markers[-1])] = marked
        object.__setattr__(stand_in, "__c_pointers__", lambda: [pointer])
        marked.stand_in = stand_in
        return stand_in

    def _tensor(self, rule: TensorRule) -> Any:
        marked = _Marked(rule.name, f"a {rule.dtype} tensor", [(f"{rule.name}.address",)], ["i64"])

        def size(factors: tuple[Term, ...], compact_stride: bool = False) -> Any:
            fixed = math.prod(factor for factor in factors if isinstance(factor, int))
            dims = [self._dims[factor] for factor in factors if isinstance(factor, str)]
            if not dims:
                return fixed
            bits = 64 if compact_stride else dims[0].bits
            marked.inputs.append(factors)
            marked.kinds.append(f"i{bits}")
            multiple = fixed * math.prod(dim.multiple_of for dim in dims)
            if multiple > _MAX_DIVISIBILITY:
                multiple = math.gcd(multiple, _MAX_DIVISIBILITY)
            return cute.sym_int(bits, divisibility=multiple)

        shape = tuple(size((extent,)) for extent in rule.shape)
        strides = tuple(size(factors, rule.strides is None) for factors in _strides(rule))
        fake = cute.runtime.make_fake_tensor(
            dsl_type(rule.dtype), shape, strides, assumed_align=rule.align
        )
        return self._mark(fake, marked)

    def make(self, binding: Binding, annotation: Any = None) -> Any:
        name, rule = binding.name, self._rules.get(binding.name)
        match binding.kind:
            case "const":
                return realise(binding.value, self._folder)
            case "tensor" if isinstance(rule, TensorRule):
                return self._tensor(rule)
            case "pointer" if isinstance(rule, PointerRule):
                space = cutlass.AddressSpace.gmem
                fake = cute.runtime.make_ptr(dsl_type(rule.dtype), 0, space, rule.align)
                return self._mark(fake, _Marked(name, "a pointer", [(f"{name}.address",)], ["i64"]))
            case "scalar":
                dtype = binding.value
                kind = "i1" if dtype == "bool" else dtype.replace("u", "i")
                marked = _Marked(name.rpartition(".")[0], f"a {dtype} scalar", [(name,)], [kind])
                return self._mark(dsl_type(dtype)(self._number), marked)
            case "stream":
                marked = _Marked(name, "the stream", [None], ["i64"])
                return self._mark(cute.runtime.make_fake_stream(), marked)
            case "struct":
                maker = find_object(binding.value, self._folder)
                bound = self.bind(maker, str(binding.value), binding.members)
                return maker(*bound.args, **bound.kwargs)
        as_tuple = binding.kind == "tuple" or (
            binding.kind == "repeated" and tuple in (annotation, typing.get_origin(annotation))
        )
        members = [self.make(member) for member in binding.members]
        return tuple(members) if as_tuple else members

    def bind(
        self, function: Callable[..., Any], label: str, bindings: Sequence[Binding]
    ) -> inspect.BoundArguments:
        """Binds by name, never by position. What is not listed keeps its default."""
        signature = inspect.signature(function)
        parameters, values = signature.parameters, {}
        for binding in bindings:
            if binding.param not in parameters:
                raise VariantError(
                    f"{label} has no parameter '{binding.param}'; it has {listed(parameters, 40)}."
                    f"{did_you_mean(binding.param, parameters)} Name the right one with `param:`."
                )
            values[binding.param] = self.make(binding, parameters[binding.param].annotation)
        for name, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in values and parameter.default is parameter.empty and not variadic:
                raise VariantError(
                    f"{label} needs the parameter '{name}', which has no default. List it in "
                    "`args`; `none` passes None."
                )
        bound = inspect.BoundArguments(signature, values)
        bound.apply_defaults()
        return bound

    def inputs(self, bound: inspect.BoundArguments, parameters: Sequence[Type]) -> list[Input]:
        """Where each scalar in the compiled function's parameters comes from."""
        pointers, _owners = _flatten(bound)
        if len(pointers) != len(parameters):
            raise VariantError(
                f"the arguments flatten into {len(pointers)} values, but the compiled function "
                f"takes {len(parameters)}. Adapt them with a small wrapper as the `entry`."
            )
        unseen, inputs = dict(self._marked), []
        for (param, pointer), kind in zip(pointers, parameters, strict=True):
            address = getattr(pointer, "value", pointer)
            kinds = [leaf.kind for _, leaf in kind.leaves()]
            if marked := self._marked.get(address):
                unseen.pop(address, None)
                if kinds != marked.kinds:
                    raise VariantError(
                        f"{marked.name}: the spec makes it {marked.description} "
                        f"({', '.join(marked.kinds)}), but it compiled as {kind.text}."
                    )
                inputs += marked.inputs
            elif (
                kind.form in ("integer", "float") or not ctypes.c_uint64.from_address(address).value
            ):
                inputs += _constant(param, address, kind)
            else:
                raise VariantError(
                    f"{param} holds an address from the build machine. Make it an argument."
                )
        for marked in unseen.values():
            if marked.inputs != [None]:
                raise VariantError(_vanished(marked, bound))
        return inputs


def _constant(param: str, address: int, kind: Type) -> list[Input]:
    """A Python value that the DSL still passes at run time."""
    if not kind.is_scalar:
        raise VariantError(
            f"{param} holds a tensor that the spec does not list. List it in `args`."
        )
    return [(int.from_bytes(ctypes.string_at(address, kind.stored_bytes), "little"),)]


def _flatten(bound: inspect.BoundArguments) -> tuple[list[tuple[str, Any]], list[Any]]:
    """Each run-time value's parameter and C pointer, and the objects that own those pointers."""
    pointers, adapted = [], []
    for index, (name, given) in enumerate(bound.arguments.items()):
        parameter = bound.signature.parameters[name]
        annotation, values = parameter.annotation, [given]
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            values = list(given.values() if isinstance(given, dict) else given)
        for value in values:
            if isinstance(annotation, dsl_typing.NumericMeta) and not isinstance(value, annotation):
                value = value if value is None else dsl_typing.cast(value, annotation)
            if not is_argument_constexpr(value, annotation, name, index, None):
                adapter = JitArgAdapterRegistry.get_registered_adapter(value)
                adapted.append(adapter(value) if adapter else value)
                pointers += [(name, p) for p in dsl_typing.get_c_pointers(adapted[-1])]
    return pointers, adapted


def _vanished(marked: _Marked, bound: inspect.BoundArguments) -> str:
    declared = "the entry's annotation makes it a constant or another type"
    for name, value in bound.arguments.items():
        if value is marked.stand_in:
            annotation = bound.signature.parameters[name].annotation
            declared = f"the entry declares `{name}: {getattr(annotation, '__name__', annotation)}`"
    return (
        f"{marked.name}: the spec makes it {marked.description}, but {declared}. Give it the "
        "entry's type, or use `const` for a Constexpr."
    )
