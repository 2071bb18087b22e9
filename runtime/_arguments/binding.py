"""Reads a call: binds its arguments by position and name, and brings each to a plain form."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._errors import CallError, NeedsCopy, Refusal, UnknownOutput, copy_advice, did_you_mean
from .._extension import native
from .._formats.dtypes import DTYPES
from .._formats.index import RESERVED_NAMES, TENSOR_KINDS, Argument, Interface
from .._records import Record
from . import torch_tensors
from .folding import fold
from .frameworks import Framework, framework_of, hides_its_stream, read_array, stream_handle
from .tensor import Tensor, Value, borrowed_tensor, device_ordinal, unwrap_handle

if TYPE_CHECKING:
    from .outputs import Output

_OPTIONS = ("pdl", "order_streams", "check_gradients", "allocate")


class UnreadableArgument(CallError):
    """No variant could take this value, so `supports` answers no instead of raising."""


def usage(kernel: str, arguments: Sequence[Argument]) -> str:
    names = (f"{a.name}=None" if a.optional else a.name for a in arguments)
    return f"{kernel}({', '.join(names)})"


def _plain_number(value: Any) -> int | float | None:
    kind = type(value)
    number: int | float | None = None
    from_numpy = kind.__module__ == "numpy"
    if isinstance(value, numbers.Integral) or (from_numpy and kind.__name__ in ("bool", "bool_")):
        number = int(value)
        if number.bit_length() > 1024:
            raise Refusal("expected a number, got an integer past the range of any dtype")
    elif isinstance(value, numbers.Real):
        number = float(value)
    if from_numpy and native and number is not None:
        native.register_number_type(kind, type(number))
    return number


class Array(Record):
    """Another library's array, as one leaf of a call."""

    source: Any
    kind: str  # of its argument


class Call:
    """With `defer`, arrays that hide their stream have no value until `export` is given one."""

    def __init__(
        self,
        kernel: str,
        interface: Interface,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        defer: bool = False,
    ) -> None:
        self.kernel, self._interface, arguments = kernel, interface, interface.arguments
        self.given: dict[str, Value] = {}  # by leaf, in the interface's order
        self.to_allocate: Sequence[Output] = ()  # `given` has stand-ins for these
        self.device: Any = device_ordinal(kwargs.get("device"))
        options = self._read_options(kwargs.get("options"))
        self.pdl, self.order_streams, self._check_gradients, self._may_allocate = (
            options.get(x, True) for x in _OPTIONS
        )
        self.given_stream = kwargs.get("stream")
        self.arrays: dict[str, Array] = {}
        self.deferred: list[str] = []
        self.exports: list[object] = []  # what must outlive the launch
        self._frameworks: dict[str, Framework] = {}  # those with a current stream
        self._pointers: list[str] = []
        given = self._bind(arguments, args, kwargs)
        for argument in arguments:
            items = self._items(argument, given.get(argument.name))
            for leaf, item in zip(argument.leaves, items, strict=True):
                self.given[leaf] = None if item is None else self._read(leaf, argument.kind, item)
                if argument.kind == "pointer":
                    self._pointers.append(leaf)
        for leaf, (source, _) in self.arrays.items():
            if defer and self.order_streams and hides_its_stream(source):
                self.deferred.append(leaf)
            else:
                self.export(leaf, None)

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        """What variants see: `given`, with its leading axes folded."""
        try:
            return fold(self._interface, self.given)
        except Refusal as refusal:
            raise UnreadableArgument(f"{self.kernel}: {refusal}.") from None

    def _replace(self, values: Mapping[str, Value]) -> None:
        self.given.update(values)
        vars(self).pop("values", None)

    def _unreadable(self, leaf: str, kind: str, refusal: Refusal) -> UnreadableArgument:
        message = f"{self.kernel}: {leaf}: {str(refusal).rstrip('.')}."
        if isinstance(refusal, NeedsCopy):
            message += " " + copy_advice(refusal.copy, written=kind != "input")
        return UnreadableArgument(message)

    def _bind(
        self, arguments: Sequence[Argument], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        def wrong(problem: str) -> CallError:
            return CallError(f"{self.kernel}: {problem} Call {usage(self.kernel, arguments)}.")

        names = [argument.name for argument in arguments]
        if len(args) > len(names):
            raise wrong(f"expected at most {len(names)} arguments, got {len(args)}.")
        given = dict(zip(names, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise wrong(f"{name} is given both by position and by name.")
            if name not in names and name not in RESERVED_NAMES:
                hint = did_you_mean(name, [*names, *RESERVED_NAMES])
                raise wrong(f"there is no argument '{name}'.{hint}")
            given[name] = value
        for argument in arguments:
            may_lack = argument.optional or (argument.kind == "output" and self._may_allocate)
            if not may_lack and given.get(argument.name) is None:
                raise wrong(f"the {argument.kind} {argument.name} is missing.")
        return given

    def _items(self, argument: Argument, value: Any) -> list[Any]:
        if argument.items is None:
            return [value]
        items = () if value is None else value
        if not isinstance(items, (list, tuple)) or len(items) > argument.items:
            found = f"{len(items)}" if isinstance(items, (list, tuple)) else type(items).__name__
            raise UnreadableArgument(
                f"{self.kernel}: {argument.name}: expected a list of at most {argument.items} "
                f"items, got {found}."
            )
        if gaps := [position for position, item in enumerate(items) if item is None]:
            raise UnreadableArgument(
                f"{self.kernel}: {argument.name}[{gaps[0]}]: expected an item, got None. "
                "A list's length picks the variant, so pass only the items that there are."
            )
        return [*items] + [None] * (argument.items - len(items))

    def _read(self, leaf: str, kind: str, value: Any) -> Value:
        """None for an array, which is noted for `export`."""
        if kind not in TENSOR_KINDS:
            value = unwrap_handle(value)
            try:
                if (number := _plain_number(value)) is not None:
                    return number
                if kind == "scalar":  # Reading a tensor's one element would wait for the GPU.
                    raise Refusal(f"expected a number, got {type(value).__name__}")
            except Refusal as refusal:
                raise self._unreadable(leaf, kind, refusal) from None
        if isinstance(value, Tensor):
            return value
        self.arrays[leaf] = Array(value, kind)
        if (framework := framework_of(value)).current_stream:
            self._frameworks[framework.name] = framework
        return None

    def export(self, leaf: str, stream: int | None) -> None:
        source, kind = self.arrays[leaf]
        try:
            self._replace({leaf: read_array(source, self.exports, stream)})
        except Refusal as refusal:
            raise self._unreadable(leaf, kind, refusal) from None

    def _read_options(self, options: Any) -> Mapping[str, bool]:
        if options is None:
            return {}
        if not isinstance(options, Mapping) or any(
            key not in _OPTIONS or type(value) is not bool for key, value in options.items()
        ):
            raise CallError(
                f"{self.kernel}: options: expected a dict such as {{'pdl': False}} or "
                f"{{'order_streams': False}}, got {options!r}."
            )
        return options

    @property
    def omitted_outputs(self) -> set[str]:
        """The leaves that would be allocated if a variant needed them."""
        outputs = (a for a in self._interface.arguments if a.kind == "output")
        leaves = (leaf for argument in outputs for leaf in argument.leaves)
        return {leaf for leaf in leaves if self._may_allocate and self.given[leaf] is None}

    def stand_in(self, outputs: Sequence[Output]) -> None:
        from .outputs import stand_ins

        self._replace(stand_ins(self.kernel, outputs, self.given))
        self.to_allocate = outputs

    def _allocator(self) -> Callable[..., Any]:
        makers = [each.allocate for each in self._frameworks.values()]
        if len(makers) == 1 and makers[0]:
            return makers[0]
        names = dict.fromkeys(framework_of(x.source).name for x in self.arrays.values())
        why = "that takes arguments from either torch or CuPy, and these are from "
        why += " and ".join(names) or "no framework"
        raise UnknownOutput(self.kernel, self.to_allocate[0].leaf, why)

    def allocate(self, ordinal: int, stream: int) -> Any:
        """Replaces the stand-ins, and gives what the call returns."""
        from .outputs import as_result

        made, make = {}, self._allocator()
        for leaf, *_ in self.to_allocate:
            like: Any = self.given[leaf]
            try:
                made[leaf] = make(DTYPES[like.dtype], like.shape, like.strides, ordinal, stream)
            except Refusal as refusal:
                raise UnknownOutput(self.kernel, leaf, str(refusal)) from None
        self._replace({leaf: read_array(array, self.exports) for leaf, array in made.items()})
        return as_result(self._interface, made)

    def _torch_tensors(self) -> dict[str, Array]:
        return {leaf: x for leaf, x in self.arrays.items() if framework_of(x.source).is_torch}

    def refuse_gradients(self) -> None:
        for leaf, (tensor, kind) in self._torch_tensors().items():
            if self._check_gradients and torch_tensors.needs_gradient(tensor):
                raise self._unreadable(leaf, kind, Refusal(torch_tensors.GRADIENT_REFUSAL))

    def mark_written(self) -> None:
        for tensor, kind in self._torch_tensors().values():
            if kind != "input":  # A kernel may write through any pointer.
                torch_tensors.mark_written(tensor)

    @property
    def describes_device(self) -> bool:
        """Whether `device=` is a description of a GPU, and not one that is present."""
        return self.device is not None and type(self.device) is not int

    def locate_arrays(self, device_holding: Callable[[int], int | None]) -> None:
        """For the arrays whose protocol names no device."""
        for leaf in self.arrays:
            if isinstance(array := self.given[leaf], Tensor) and array.device is None:
                layout = (array.address, DTYPES[array.dtype], array.shape, array.strides)
                device = device_holding(array.address)
                self._replace({leaf: borrowed_tensor(*layout, device, array._read_only)})

    def first_address(self) -> int | None:
        tensors = (value.address for value in self.given.values() if isinstance(value, Tensor))
        pointers = (v for leaf in self._pointers if isinstance(v := self.given[leaf], int))
        return next(filter(None, (*tensors, *pointers)), None)

    def ordinal(self) -> int | None:
        """The one device that the call names, if it names any."""
        named = {
            value.device: leaf
            for leaf, value in reversed(self.given.items())
            if isinstance(value, Tensor) and value.device is not None
        }
        if type(self.device) is int:
            named.setdefault(self.device, "device=")
        if len(named) > 1:
            places = ", ".join(f"{leaf} on cuda:{n}" for n, leaf in sorted(named.items()))
            raise UnreadableArgument(f"{self.kernel}: expected one device, got {places}.")
        return next(iter(named), None)

    def stream(self) -> int | None:
        """The stream that was given, else the current one of the only framework that has one."""
        if self.given_stream is not None:
            try:
                return stream_handle(self.given_stream)
            except CallError as error:
                raise CallError(f"{self.kernel}: {error}") from None
        if len(self._frameworks) != 1:
            return None
        (framework,) = self._frameworks.values()
        assert framework.current_stream
        return framework.current_stream(self.ordinal() or 0)

    @property
    def may_cross_streams(self) -> bool:
        """False where every array is of the framework whose current stream the launch takes."""
        streamless = (not framework_of(x.source).current_stream for x in self.arrays.values())
        given = self.given_stream is not None
        return self.order_streams and bool(self.arrays) and (given or any(streamless))

    def required_stream(self) -> int:
        if (stream := self.stream()) is not None:
            return stream
        reason = "no argument comes from a framework with a current stream"
        if self._frameworks:
            reason = f"{' and '.join(self._frameworks)} each have a current stream"
        raise CallError(f"{self.kernel}: stream: none was given, and {reason}. Pass stream=.")
