"""Makes the stand-in arguments that a kernel is traced with."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import cutlass
from cutlass import cute
from cutlass.runtime import make_fake_array

from runtime._errors import did_you_mean, listed
from runtime._formats.dtypes import DTYPES
from runtime._formats.signature import PointerRule, Signature, TensorRule, Term
from runtime._jit import dsl

from .._errors import VariantError
from .._spec.jobs import Binding
from .annotations import classes, item_annotation, signature_of, wants_array
from .flattening import Marked, Markers
from .objects import dsl_type, find_object, realise
from .sizes import RunTimeSize

_STREAM_TYPES = ("CUstream", "cudaStream_t", "Stream")


def _strides(rule: TensorRule) -> list[tuple[Term, ...]]:
    """Each stride as a product."""
    if rule.strides is not None:
        return [(stride,) for stride in rule.strides]
    return [(1, *rule.shape[axis + 1 :]) for axis in range(len(rule.shape))]


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The DSL cannot compile a partial, so its arguments are bound along with the spec's."""
    return function.func if isinstance(function, functools.partial) else function


def _stream(annotation: Any) -> Any:
    """It poses as the annotated class: the DSL's own stand-in passes only for a bare CUstream."""
    stream = cute.runtime.make_fake_stream()
    for wanted in classes(annotation):
        if wanted in (cutlass.Int64, cutlass.Uint64):
            return wanted(0)
        if getattr(wanted, "__name__", "") in _STREAM_TYPES:
            return type("FakeStream", (type(stream),), {"__class__": wanted})()
    return stream


def _scalar(dtype: str, annotation: Any, value: int) -> Any:
    """Where the annotation is Python's own float, int or bool, it poses as that."""
    scalar = dsl_type(dtype)(value)
    python_type = float if DTYPES[dtype].is_float else bool if dtype == "bool" else int
    allowed = classes(annotation)
    if python_type not in allowed or type(scalar) in allowed:
        return scalar
    methods = dsl.tracing_methods(scalar) | {"__repr__": scalar.__repr__, "__str__": scalar.__str__}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Scalar", (), {"__class__": python_type, **members})()


def _constant(value: Any, param: str, annotation: Any) -> Any:
    """The DSL would cut a number down to the annotated type without a word."""
    is_integer = isinstance(annotation, type) and issubclass(annotation, cutlass.Integer)
    if is_integer and type(value) in (int, float):
        low = -(1 << annotation.width - 1) if annotation.signed and annotation.width > 1 else 0
        if not (low <= value < low + (1 << annotation.width) and value == int(value)):
            raise VariantError(
                f"{param}: the entry declares it {annotation.__name__}, which cannot hold {value}."
            )
    return value


class _Unknown:
    """A run-time scalar's value while a struct is constructed. Every use of it fails."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the value is known only at run time")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse


class StandIns:
    def __init__(self, signature: Signature, folder: Path, scalar_value: int = 0) -> None:
        self._scalar_value = scalar_value
        self._rules = {rule.name: rule for rule in signature.rules}
        self._dims = {dim.name: dim for dim in signature.dims}
        self._folder = folder
        self._scalars: list[Any] = []
        self._sizes: list[RunTimeSize] = []
        self.markers = Markers()

    def _element_type(self, rule: TensorRule | PointerRule, binding: Binding) -> Any:
        if binding.traced_as is None:
            return dsl_type(rule.dtype)
        found, bits = find_object(binding.traced_as, self._folder), DTYPES[rule.dtype].bits
        is_number = isinstance(found, type) and issubclass(found, cutlass.Numeric)
        if not is_number or found.width != bits:
            actual = f"has {found.width}" if is_number else "is no number type"
            raise VariantError(
                f"{rule.name}: expected `traced_as` to name one of the DSL's number types with the "
                f"{bits} bits of {rule.dtype}, but {binding.traced_as} {actual}."
            )
        return found

    def _tensor(self, rule: TensorRule, element_type: Any, annotation: Any) -> Any:
        marked = Marked(
            rule.name, f"a tensor of {rule.dtype}", [(f"{rule.name}.address",)], ["i64"]
        )

        def size(factors: tuple[Term, ...], compact_stride: bool = False) -> Any:
            fixed = math.prod(factor for factor in factors if isinstance(factor, int))
            dims = [self._dims[factor] for factor in factors if isinstance(factor, str)]
            if not dims:
                return fixed
            bits = 64 if compact_stride else dims[0].bits
            marked.inputs.append(factors)
            marked.kinds.append(f"i{bits}")
            self._sizes.append(RunTimeSize(bits, fixed, dims))
            return self._sizes[-1]

        shape = tuple(size((extent,)) for extent in rule.shape)
        strides = tuple(size(factors, rule.strides is None) for factors in _strides(rule))
        # The DSL turns a tensor into an Array only where it is itself the entry's parameter.
        make = make_fake_array if wants_array(annotation) else cute.runtime.make_fake_tensor
        fake = make(element_type, shape, strides, assumed_align=rule.align)
        return self.markers.mark(fake, marked)

    def make(self, binding: Binding, annotation: Any = None) -> Any:
        name, rule = binding.name, self._rules.get(binding.name)
        match binding.kind:
            case "const":
                return _constant(realise(binding.value, self._folder), binding.param, annotation)
            case "tensor" if isinstance(rule, TensorRule):
                return self._tensor(rule, self._element_type(rule, binding), annotation)
            case "pointer" if isinstance(rule, PointerRule):
                space = getattr(cutlass.AddressSpace, binding.value)
                fake = cute.runtime.make_ptr(
                    self._element_type(rule, binding), 0, space, rule.align
                )
                return self.markers.mark(
                    fake, Marked(name, "a pointer", [(f"{name}.address",)], ["i64"])
                )
            case "scalar":
                dtype = binding.value
                kind = "i1" if dtype == "bool" else dtype.replace("u", "i")
                marked = Marked(
                    name.rpartition(".")[0], f"a scalar of type {dtype}", [(name,)], [kind]
                )
                self._scalars.append(_scalar(dtype, annotation, self._scalar_value))
                return self.markers.mark(self._scalars[-1], marked)
            case "stream":
                marked = Marked(name, "the stream", [None], ["i64"])
                return self.markers.mark(_stream(annotation), marked)
            case "struct":
                maker = find_object(binding.value, self._folder)
                label, first = str(binding.value), len(self._sizes)
                bound = self.bind(maker, label, binding.members)
                for size in self._sizes[first:]:
                    size.struct = size.struct or label
                return self._construct(unwrapped(maker), bound, label)
        as_tuple = binding.kind == "tuple" or (
            binding.kind == "repeated" and tuple in classes(annotation)
        )
        members = [
            self.make(member, None if member.kind == "scalar" else item_annotation(annotation, i))
            for i, member in enumerate(binding.members)
        ]
        return tuple(members) if as_tuple else members

    def _construct(
        self, maker: Callable[..., Any], bound: inspect.BoundArguments, label: str
    ) -> Any:
        values = [getattr(scalar, "value", None) for scalar in self._scalars]
        try:
            for scalar in self._scalars:
                scalar.value = _Unknown()
            with contextlib.suppress(Exception):
                return maker(*bound.args, **bound.kwargs)
        finally:
            for scalar, value in zip(self._scalars, values, strict=True):
                scalar.value = value
        maker(*bound.args, **bound.kwargs)  # A failure with another cause shows itself here.
        raise VariantError(
            f"{label} converts or computes with a run-time scalar when it is constructed, which "
            "would fix the result at build time. Compute it with `value:`, or in the @cute.jit "
            "function."
        )

    def bind(
        self, function: Callable[..., Any], label: str, bindings: Sequence[Binding]
    ) -> inspect.BoundArguments:
        """Binds by name, never by position. What is not listed keeps its default."""
        signature = signature_of(unwrapped(function))
        parameters, values = signature.parameters, {}
        if isinstance(function, functools.partial):
            values = signature.bind_partial(*function.args, **function.keywords).arguments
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
