"""Describes what a compile was given. That is most of a spec, and its hash is the key."""

import dataclasses
import functools
import inspect
import os
import sys
import typing
from typing import Any, NamedTuple

from .._formats.dtypes import SCALAR_DTYPES, find_dtype
from .._formats.index import RESERVED_NAMES
from .._formats.targets import find_target
from . import dsl
from .references import reference_to, state_of
from .values import RESTORE, Undescribable, Values, digest_of, without_hashes

KEY_DIGITS = 16  # of the key, at the end of a kernel's name
_CARRIERS = {8: "u8", 32: "f32"}  # by width
_STREAMS = ("CUstream", "cudaStream_t", "Stream", "ExternalStream")
# These do not reach the kernel, or reach the key in another way.
_IGNORED_VARIABLES = tuple(
    f"CUTE_DSL_{name}"
    for name in "ARCH ENABLE_TVM_FFI LIBS LOG_ CACHE_DIR NO_CACHE DISABLE_FILE_CACHING".split()
)


class Compile(NamedTuple):
    """One request to the DSL."""

    function: Any  # with no decorator; a method's object is the first of `args`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compile_callable: Any  # None for a direct call
    options: Any


class Leaf(NamedTuple):
    """Something that a call of the compiled function passes."""

    kind: str  # tensor, pointer, scalar, stream or none
    path: str  # a Python expression of the function's parameters
    dtype: str = ""
    layout: tuple[int | None, ...] = ()  # a tensor's sizes and then its strides; None if dynamic


@functools.lru_cache(maxsize=1024)
def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


@functools.lru_cache(maxsize=1024)
def _field_types(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except (NameError, TypeError):
        return dict(getattr(kind, "__annotations__", {}))


@functools.cache
def _own_dtype(dtype: Any) -> str | None:
    """A type that packs several elements into one is not the dtype of those elements."""
    found = find_dtype(dtype)
    return found.name if found and dtype.width <= found.bits else None


def dtype_name(dtype: Any) -> str:
    """The elements of a type that a spec has no dtype for are passed as others of their width."""
    if name := _own_dtype(dtype) or _CARRIERS.get(dtype.width):
        return name
    raise Undescribable(f"a spec has no dtype for {dtype.__name__}")


def _traced_as(dtype: Any) -> dict[str, Any]:
    return {} if _own_dtype(dtype) else {"traced_as": {"import": f"cutlass:{dtype.__name__}"}}


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class Key:
    """Raises Undescribable, and never guesses."""

    def __init__(self, request: Compile) -> None:
        self.values = Values()
        self.leaves: list[Leaf] = []
        self.parameters: list[inspect.Parameter] = []  # those of the compiled function
        self.uses_current_stream = False
        self._dims: dict[str, dict[str, int]] = {}
        self._sizes: dict[int, tuple[str, Any]] = {}
        self._names = set(RESERVED_NAMES)
        function = request.function
        if dsl.decorator_of(function) != "jit" or not isinstance(request.options, str | None):
            raise Undescribable("it is not a @cute.jit function with options as text")
        try:
            signature = _signature(function)
            bound = signature.bind(*request.args, **request.kwargs)
        except (NameError, TypeError) as error:
            raise Undescribable(f"its arguments do not bind to its parameters: {error}") from None
        bound.apply_defaults()
        self.options = options = dsl.read_options(
            function, request.compile_callable, request.options
        )
        given = dict(bound.arguments)
        owner = given.pop(first) if (first := next(iter(given), "")) in ("self", "cls") else None
        self.is_probe = is_probe = dsl.is_cluster_probe(owner)
        if options.unspellable or (options.keeps_files and not is_probe):
            names = ", ".join(options.unspellable) or "that write files"
            raise Undescribable(f"a spec cannot have the options {names}")
        if (target := find_target(options.target)) is None:
            raise Undescribable(f"a spec cannot have the target {options.target}")
        init = {"function": self.values.describe(function, "the function")}
        self.label = function.__name__
        if owner is not None:
            init["owner"] = self.values.describe(
                object.__new__(type(owner)) if is_probe else owner, "self"
            )
            self.label = without_hashes((owner if first == "cls" else type(owner)).__name__)
        args = self._parameters(signature, given)
        if sum(leaf.kind == "stream" for leaf in self.leaves) + self.uses_current_stream > 1:
            raise Undescribable("it takes more than one stream")
        self.description: dict[str, Any] = {
            "target": str(target),
            "init": init,
            "dims": self._dims,
            "args": args,
            "options": options.words,
            "selectors": options.selectors,
            "env": {
                name: os.environ[name]
                for name in sorted(name for name in os.environ if name.startswith("CUTE_DSL_"))
                if not name.startswith(_IGNORED_VARIABLES)
            },
            "settings": options.settings,
            "tvm_ffi": options.tvm_ffi,
            "direct": request.compile_callable is None,
            "masked": sorted(self.values.masked),
            "shared": [list(pair) for pair in self.values.repeats],
        }
        self.digest = digest_of(self.description)

    def _parameters(self, signature: inspect.Signature, given: dict[str, Any]) -> dict[str, Any]:
        args: dict[str, Any] = {}
        for name, value in given.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                if value:
                    raise Undescribable(f"it takes arguments through **{name}")
            elif dsl.is_constexpr_annotation(parameter.annotation):
                self._add(args, name, name, self._constant(value, name))
            else:
                self._add(args, name, name, self._argument(value, parameter.annotation, name, name))
                if self.options.tvm_ffi and getattr(value, "use_tvm_ffi_env_stream", False):
                    self.uses_current_stream = True
                    self.leaves.pop()
                else:
                    self.parameters.append(parameter)
        return args

    def _add(self, group: dict[str, Any], name: str, param: str, node: dict[str, Any]) -> None:
        """A spec's arguments share one set of names."""
        while name in self._names and "stream" not in node:
            name += "_"
        self._names.add(name)
        if name == param and node.keys() & {"none", "stream"}:
            group[name] = next(iter(node))
        else:
            group[name] = node if name == param else {**node, "param": param}

    def _constant(self, value: Any, path: str) -> dict[str, Any]:
        return {"none": True} if value is None else {"const": self.values.describe(value, path)}

    def _argument(self, value: Any, annotation: Any, name: str, path: str) -> dict[str, Any]:
        kind = type(value)
        if dsl.is_constexpr_annotation(annotation):
            return self._constant(value, path)
        if value is None:
            self.leaves.append(Leaf("none", path))
            return {"none": True}
        if kind in (dsl.FakeTensor, dsl.Tensor) or is_torch_tensor(value):
            return self._tensor(dsl.from_torch(value) if is_torch_tensor(value) else value, path)
        if kind is dsl.Pointer:
            return self._pointer(value, path)
        if kind is dsl.FakeStream or kind.__name__ in _STREAMS:
            self.leaves.append(Leaf("stream", path))
            return {"stream": True}
        if kind in dsl.PYTHON_NUMBERS or isinstance(value, dsl.Numeric):
            declared = isinstance(annotation, type) and issubclass(annotation, dsl.Numeric)
            cast = declared and not isinstance(value, annotation)
            number = annotation if cast else dsl.PYTHON_NUMBERS.get(kind, kind)
            if (dtype := _own_dtype(number) or "") not in SCALAR_DTYPES:
                raise Undescribable(f"{path} is a {number.__name__}, which a spec cannot have")
            self.leaves.append(Leaf("scalar", path, dtype))
            return {"scalar": dtype}
        if kind in (tuple, list):
            return {kind.__name__: self._members(dict(enumerate(value)), annotation, name, path)}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self._struct(value, dict(zip(kind._fields, value, strict=True)), name, path)
        if dataclasses.is_dataclass(kind):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
            if fields.keys() == (state_of(value) or {}).keys():
                return self._struct(value, fields, name, path)
        if hasattr(kind, "__c_pointers__"):
            raise Undescribable(f"{path} is a {kind.__qualname__}, which passes values of its own")
        return self._constant(value, path)

    def _members(self, items: dict[Any, Any], types: Any, name: str, path: str) -> dict[str, Any]:
        """`types` is a struct, or the annotation of a list or a tuple."""
        group: dict[str, Any] = {}
        for position, (field, item) in enumerate(items.items()):
            inner = f"{name}_{field}"
            if isinstance(field, int):
                self._add(
                    group, inner, inner, self._argument(item, None, inner, f"{path}[{field}]")
                )
                continue
            annotation = _field_types(types.__class__).get(field)
            place = f"{path}[{position}]" if isinstance(types, tuple) else f"{path}.{field}"
            # A struct that flattens itself may keep Python's numbers as constants. If it does not,
            # the builder finds a run-time value that the spec lacks, and refuses.
            if type(item) in dsl.PYTHON_NUMBERS and hasattr(types, "__get_mlir_types__"):
                node = self._constant(item, place)
            else:
                fixed = annotation if dsl.is_constexpr_annotation(annotation) else None
                node = self._argument(item, fixed, inner, place)
            self._add(group, inner, field, node)
        return group

    def _struct(self, value: Any, fields: dict[str, Any], name: str, path: str) -> dict[str, Any]:
        members = self._members(fields, value, name, path)
        if reference := reference_to(type(value)):
            return {"struct": reference, "fields": members}
        kind = self._constant(type(value), f"the class of {path}")
        parts = {"kind": kind, "items": {"tuple": members}}
        return {"struct": f"{RESTORE}:record", "fields": parts}

    def _pointer(self, pointer: Any, path: str) -> dict[str, Any]:
        space, dtype = dsl.address_space(pointer), dtype_name(pointer.dtype)
        if space not in ("gmem", "generic"):
            raise Undescribable(f"{path} points to {space} memory, and not to the GPU's global one")
        self.leaves.append(Leaf("pointer", path, dtype))
        generic = {"generic": True} if space == "generic" else {}
        rules = {"align": dsl.alignment(pointer), "nullable": True, **generic}
        return {"pointer": dtype, **rules, **_traced_as(pointer.dtype)}

    def _tensor(self, tensor: Any, path: str) -> dict[str, Any]:
        if (space := dsl.address_space(tensor)) != "gmem":
            raise Undescribable(f"{path} is in {space} memory, and not in the GPU's global one")
        fake, dtype = dsl.as_fake(tensor), dtype_name(tensor.element_type)
        shape = [self._size(size, "n") for size in fake.shape]
        strides = [self._size(size, "s") for size in fake.stride]
        fixed = tuple(size if isinstance(size, int) else None for size in (*shape, *strides))
        self.leaves.append(Leaf("tensor", path, dtype, fixed))
        wide = any(type(size) is dsl.SymInt and size.width == 64 for size in fake.stride)
        layout = {"shape": shape, "strides": strides, "align": dsl.alignment(fake)}
        large = {"large": True} if wide else {}
        return {"input": dtype, **layout, **large, **_traced_as(tensor.element_type)}

    def _size(self, size: Any, letter: str) -> int | str:
        if isinstance(size, int):
            return int(size)
        if id(size) not in self._sizes:  # Its `==` says only that two have one type.
            self._sizes[id(size)] = (name := f"{letter}{len(self._dims)}_"), size
            self._dims[name] = {"bits": size.width, "multiple_of": size.divisibility, "min": 0}
        return self._sizes[id(size)][0]
