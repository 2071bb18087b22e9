"""What replay returns in place of the DSL's compiled function."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from .._arguments.frameworks import current_stream_of, stream_handle
from .._arguments.tensor import Tensor, borrowed_tensor
from .._cuda.contexts import find_context
from .._errors import CallError
from .._formats.dtypes import DTYPES
from . import dsl
from .key import Key, Leaf, dtype_name, is_torch_tensor
from .replay import Hit

_FORWARDED = {"VAR_POSITIONAL": "*{0}", "KEYWORD_ONLY": "{0}={0}"}
_AS_THE_DSL = {"order_streams": False, "check_gradients": False, "allocate": False}
# The names that the entry's parameters could hide end in two underscores.
_SOURCE = """
def call{parameters}:
    try:
        if {extras}:
            raise Refused__("a parameter that was compiled as None is given a value")
        if is_plain__:
            try:
                return kernel__({values}{stream}options=options__)
            except Refused__:
                pass
        return convert__(({values}), {given_stream})
    except Refused__ as refusal__:
        real__ = compile__(refusal__)
    return real__({forwarded})
"""


def _number(value: Any) -> Any:
    return value.value if isinstance(value, dsl.Numeric) else value


def _as_compiled(leaf: Leaf, value: Any) -> Any:
    """Without TVM-FFI, the DSL casts a scalar, and reads only the dynamic parts of a tensor."""
    if leaf.kind == "scalar" and type(value) in dsl.PYTHON_NUMBERS:
        dtype = DTYPES[leaf.dtype]
        if dtype.is_float or leaf.dtype == "bool":
            return value
        low, high = dtype.integer_range
        return (int(value) - low) % (high - low + 1) + low
    if leaf.kind != "tensor" or type(value) not in (dsl.Tensor, dsl.Pointer):
        return _plain(leaf, value)
    is_pointer, layout = type(value) is dsl.Pointer, list(leaf.layout)
    if None in layout:
        if is_pointer or len(given := (*value.shape, *value.stride)) != len(layout):
            return _plain(leaf, value)
        if not all(fixed in (None, size) for fixed, size in zip(layout, given, strict=True)):
            return _plain(leaf, value)  # Its dynamic parts may be others, so the DSL must decide.
        layout = list(given)
    address, rank = dsl.address_of(value) if is_pointer else value.data_ptr, len(layout) // 2
    sizes: Any = tuple(layout)
    return borrowed_tensor(address, DTYPES[leaf.dtype], sizes[:rank], sizes[rank:], None, False)


def _plain(leaf: Leaf, value: Any) -> Any:
    """A tensor or a pointer in a form that the launcher reads."""
    kind = type(value)
    if kind is dsl.Tensor:
        dtype = DTYPES[dtype_name(value.element_type)]
        return borrowed_tensor(value.data_ptr, dtype, value.shape, value.stride, None, False)
    if kind is dsl.Pointer:
        return dsl.address_of(value)
    if leaf.kind == "scalar" or not is_torch_tensor(value):
        return getattr(value, "value", value) if kind.__name__ == "c_void_p" else value
    if leaf.kind == "pointer":
        return value.data_ptr()
    is_fp8 = leaf.dtype[:2] == "f8" and not value.is_floating_point()
    if (is_fp8 or leaf.dtype == "u8") and value.element_size() == 1:
        # The DSL lets a program give a tensor of bytes another element type.
        return Tensor(value.data_ptr(), leaf.dtype, value.shape, value.stride(), value.device)
    return value


def _environment_stream(values: Sequence[Any]) -> int:
    """TVM-FFI takes torch's current stream if it is given a torch tensor, and else its own."""
    for tensor in filter(is_torch_tensor, values):
        return current_stream_of(tensor, tensor.device.index or 0) or 0
    tvm_ffi = sys.modules.get("tvm_ffi")
    if tvm_ffi is None:
        return 0
    return int(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", find_context(None).ordinal)) or 0)


def _source(key: Key, passed: Sequence[Leaf], has_workspace: bool) -> str:
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in key.parameters]
    if has_workspace:  # The DSL's callers pass one last. Our launcher brings its own.
        bare.append(inspect.Parameter("workspaces__", inspect.Parameter.VAR_POSITIONAL))
        bare.sort(key=lambda parameter: parameter.kind)
    forwarded = (_FORWARDED.get(p.kind.name, "{0}").format(p.name) for p in bare)
    number = "({0} if type__({0}) in numbers__ else number__({0}))"
    values = ((number if x.kind == "scalar" else "{0}").format(x.path) + ", " for x in passed)
    # An entry with no stream launches on the null one.
    stream = next((f"stream__({x.path})" for x in key.leaves if x.kind == "stream"), "0")
    nones = (f"{x.path} is not None" for x in key.leaves if x.kind == "none")
    return _SOURCE.format(
        parameters=inspect.Signature(bare),
        extras=" or ".join(nones) or "False",
        values="".join(values),
        stream="" if key.uses_current_stream else f"stream={stream}, ",
        given_stream="None" if key.uses_current_stream else stream,
        forwarded=", ".join(forwarded),
    )


_compiled = functools.lru_cache(maxsize=256)(functools.partial(compile, mode="exec"))


def _stream(stream: Any) -> int:
    if type(stream) is dsl.FakeStream or stream is None:
        return 0
    if type(stream).__name__ == "CUstream":  # The usual kind, which stream_handle tries last.
        return int(stream)
    return stream_handle(stream.value or 0 if type(stream).__name__ == "c_void_p" else stream)


def launching_function(key: Key, hit: Hit, real: Callable[[Exception], Any]) -> Any:
    """`real` gives the DSL's own function, for a call that the kernel refuses."""
    kernel = hit.kernel
    passed = [leaf for leaf in key.leaves if leaf.kind not in ("stream", "none")]

    def convert(values: Sequence[Any], stream: int | None) -> None:
        plain = list(map(_plain if key.options.tvm_ffi else _as_compiled, passed, values))
        if stream is None and not any(map(is_torch_tensor, plain)):
            stream = _environment_stream(values)
        kernel(*plain, stream=stream, options=_AS_THE_DSL)
        names["is_plain__"] = False  # A refusal is slow, and this caller would meet it again.

    names: dict[str, Any] = {
        "Refused__": CallError,
        "is_plain__": key.options.tvm_ffi,
        "kernel__": kernel,
        "convert__": convert,
        "compile__": real,
        "type__": type,
        "numbers__": frozenset(dsl.PYTHON_NUMBERS),
        "number__": _number,
        "stream__": _stream,
        "options__": _AS_THE_DSL,
    }
    has_workspace = any(function.workspace for function in hit.variant.plan.functions)
    exec(_compiled(_source(key, passed, has_workspace), "<cubinet replay>"), names)
    call, given = names["call"], [p for p in key.parameters if p.default is not p.empty]
    call.__qualname__ = kernel.name
    call.__defaults__ = tuple(p.default for p in given if p.kind is not p.KEYWORD_ONLY)
    call.__kwdefaults__ = {p.name: p.default for p in given if p.kind is p.KEYWORD_ONLY}
    return call


class _EntryWorkspaces(functools.partial):  # type: ignore[type-arg]
    def get_workspace_argument_count(self) -> int:
        return len(self())


class Replayed(functools.partial):  # type: ignore[type-arg]
    """As a partial, it adds no Python frame to a call."""

    _hit: Hit
    _real: Callable[[Exception], Any]

    @classmethod
    def of(cls, key: Key, hit: Hit, real: Callable[[Exception], Any]) -> "Replayed":
        function = cls(launching_function(key, hit, real))
        function._hit, function._real = hit, real
        return function

    @property
    def artifacts(self) -> Any:
        return types.SimpleNamespace(CUBIN=self._hit.variant.read_cubin())

    def to(self, device: object = None) -> "Replayed":
        """The launcher follows each call's own device."""
        return self

    def get_aux_func(self, func_class: Any, kernel: Any = None, **options: Any) -> Any:
        """A program asks how large its workspaces must be before it calls."""
        known = self._hit.guards.workspaces.get(dsl.workspace_query(func_class, kernel))
        if known is None:
            return self.__getattr__("get_aux_func")(func_class, kernel, **options)
        needs = tuple(dsl.allocation_requirement(*pair) for pair in known)
        return (lambda *_, **__: needs[0]) if kernel else _EntryWorkspaces(lambda *_, **__: needs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__cubin__", "__ptx__"):
            raise AttributeError(name)
        need = CallError(f"the program uses `{name}`, which only the DSL's own function has")
        return getattr(self._real(need), name)

    def __repr__(self) -> str:
        return f"<Replayed {self._hit.variant}>"
