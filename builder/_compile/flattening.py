"""Finds where each stand-in ends up among the host function's parameters.

The DSL decides how arguments flatten. Each stand-in answers the DSL's request for its
pointers with a marker, so that order is observed and not guessed.
"""

import ctypes
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime._jit import dsl

from .._errors import VariantError
from .._lift.host import Input
from .._lift.llvm_types import Type


@dataclass(eq=False)
class Marked:
    name: str
    description: str
    inputs: list[Input]
    kinds: list[str]  # the plan types that its inputs must have
    stand_in: Any = None


class Slot(NamedTuple):
    """One parameter of the host function."""

    param: str
    marked: Marked | None
    address: int  # of its value
    owner: Any  # keeps that address valid


class Markers:
    def __init__(self) -> None:
        self._cells: list[ctypes.c_uint64] = []
        self._marked: dict[int, Marked] = {}

    def mark(self, stand_in: Any, marked: Marked) -> Any:
        self._cells.append(ctypes.c_uint64())
        pointer = ctypes.c_void_p(ctypes.addressof(self._cells[-1]))
        self._marked[ctypes.addressof(self._cells[-1])] = marked
        dsl.flatten_as(stand_in, pointer)
        marked.stand_in = stand_in
        return stand_in

    def flatten(self, bound: inspect.BoundArguments) -> list[Slot]:
        """Call it before the compile, which may change the objects that it traces."""
        slots = []
        for name, value in self._run_time_values(bound):
            addresses, owner = dsl.flatten(value)
            slots += [Slot(name, self._marked.get(at), at, owner) for at in addresses]
        seen = {slot.marked for slot in slots}
        for marked in self._marked.values():
            if marked not in seen and marked.inputs != [None]:
                raise VariantError(_vanished(marked, bound))
        return slots

    def _run_time_values(self, bound: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
        stand_ins = {id(marked.stand_in) for marked in self._marked.values()}
        for index, (name, given) in enumerate(bound.arguments.items()):
            parameter = bound.signature.parameters[name]
            annotation, values = parameter.annotation, [given]
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                values = list(given.values() if isinstance(given, dict) else given)
            for value in values:
                if dsl.is_constexpr(value, parameter, index):
                    continue
                if not dsl.needs_cast(value, annotation):
                    yield name, value
                elif id(value) not in stand_ins:  # A cast would turn a stand-in into a constant.
                    yield name, dsl.cast(value, annotation)


def host_inputs(slots: Sequence[Slot], parameters: Sequence[Type]) -> list[Input]:
    """Where each scalar in the compiled function's parameters comes from."""
    if len(slots) != len(parameters):
        raise VariantError(
            f"the arguments flatten into {len(slots)} values, but the compiled function takes "
            f"{len(parameters)}. Adapt them with a small wrapper as the `entry`."
        )
    inputs: list[Input] = []
    for slot, kind in zip(slots, parameters, strict=True):
        if (marked := slot.marked) is None:
            inputs.append(_constant(slot, kind))
        elif [leaf.kind for _, leaf in kind.leaves()] == marked.kinds:
            inputs += marked.inputs
        else:
            raise VariantError(
                f"{marked.name}: the spec makes it {marked.description} "
                f"({', '.join(marked.kinds)}), but it compiled as {kind.text}."
            )
    return inputs


def _constant(slot: Slot, kind: Type) -> Input:
    """A Python value that the DSL still passes at run time."""
    if not kind.is_scalar:
        raise VariantError(
            f"{slot.param} holds a tensor that the spec does not list. List it in `args`."
        )
    if not slot.address:  # The DSL's own stand-in for a stream, as a default, has no value.
        return (0,)
    value = int.from_bytes(ctypes.string_at(slot.address, kind.stored_bytes), "little")
    if value and kind.form == "pointer":
        raise VariantError(
            f"{slot.param} holds an address from the build machine. Make it an argument."
        )
    return (value,)


def _vanished(marked: Marked, bound: inspect.BoundArguments) -> str:
    declared = "the struct that holds it makes it a constant, converts it or computes with it"
    for name, value in bound.arguments.items():
        if value is marked.stand_in:
            annotation = bound.signature.parameters[name].annotation
            declared = f"the entry declares `{name}: {getattr(annotation, '__name__', annotation)}`"
    return (
        f"{marked.name}: the spec makes it {marked.description}, but {declared}. Give it the "
        "declared type, or use `const` for a Constexpr."
    )
