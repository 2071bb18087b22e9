"""The forms of a kernel's operator, and what torch is told of each."""

from typing import NamedTuple

from .._dispatch.allocation import hidden_defaults, open_outputs
from .._dispatch.selection import is_selected
from .._errors import listed
from .._formats.family import StoredVariant
from .._formats.index import ABSENT, TENSOR_KINDS, Argument, Axis
from .._kernel import Kernel, dispatcher_of

_WRITTEN = ("output", "inout")
# For an argument that must be None. torch allows NoneType no default, and casts no tensor to str.
_NOTHING = "str?"
_AXIS_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


class Form(NamedTuple):
    """One overload. Each has all the kernel's arguments, so a call means the same in every form."""

    overload: str
    returns: tuple[str, ...]
    absent: frozenset[str]  # the arguments that must be None


WRITING = Form("default", (), frozenset())


def arguments_of(kernel: Kernel) -> tuple[Argument, ...]:
    return dispatcher_of(kernel).family.interface.arguments


def _open_axes(kernel: Kernel) -> list[Axis]:
    dispatcher = dispatcher_of(kernel)
    axes = dispatcher.family.interface.axes
    return [a for a in axes if a.role == "selected" and a.name not in dispatcher.selection]


def _axis_type(kernel: Kernel, axis: Axis) -> str | None:
    """None for an axis that cannot be a keyword argument."""
    if any(argument.name == axis.name for argument in arguments_of(kernel)):
        return None
    values = axis.values or [variant.params[axis.name] for variant in kernel.variants]
    if all(type(value) is list and all(type(n) is int for n in value) for value in values):
        return "int[]"
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return "float"
    return _AXIS_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def keyword_axes(kernel: Kernel) -> list[str]:
    return [axis.name for axis in _open_axes(kernel) if _axis_type(kernel, axis)]


def obstacle_of(kernel: Kernel) -> str:
    """Why it cannot be an operator; empty if it can."""
    arguments = arguments_of(kernel)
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


def _is_chosen(kernel: Kernel, variant: StoredVariant, present: frozenset[str]) -> bool:
    """Whether a call with no outputs could get it."""
    interface, selection = variant.family.interface, dispatcher_of(kernel).selection
    values = dict.fromkeys(interface.leaves)
    needed = {a.leaves[0] for a in interface.arguments if a.kind == "output" and a.name in present}
    defaults = hidden_defaults(interface, selection, values)
    return is_selected(defaults, variant) and needed <= {
        *open_outputs(interface, selection, values)
    }


def functional_forms(kernel: Kernel) -> list[Form]:
    """One for each set of outputs that a call can need. torch takes the first that fits."""
    dispatcher, arguments = dispatcher_of(kernel), arguments_of(kernel)
    outputs = [a.name for a in arguments if a.kind == "output"]
    tensors = [a for a in arguments if a.kind in TENSOR_KINDS and a.leaves]
    selected = [axis.name for axis in _open_axes(kernel)]
    by_call: dict[str, set[frozenset[str]]] = {}
    for variant in dispatcher.variants() if outputs else ():
        box = dispatcher.family.indexes[variant.target].common | variant.entry.box
        kinds = {a.name: box[f"{a.leaves[0]}.kind"][0] for a in tensors}
        shown = [kind for name, kind in kinds.items() if name not in outputs]
        key = repr([shown, [variant.entry.params[axis] for axis in selected]])
        present = frozenset(name for name, kind in kinds.items() if kind != ABSENT)
        if _is_chosen(kernel, variant, present):
            by_call.setdefault(key, set()).add(present)
    given: dict[tuple[str, ...], set[str]] = {}
    for found in by_call.values():
        for present in (each for each in found if len(each) == min(map(len, found))):
            if returns := tuple(name for name in outputs if name in present):
                given.setdefault(returns, set()).update(present.difference(outputs))
    ordered = sorted(given, key=lambda returns: (len(returns), returns))
    return [
        Form(
            "_".join(["functional", *(name for name in returns if name not in ordered[0])]),
            returns,
            frozenset({a.name for a in tensors} - given[returns]).union(outputs),
        )
        for returns in ordered
    ]


def _argument_type(argument: Argument, position: int) -> str:
    # A scalar's dtype and default may differ between variants, so both are left to dispatch.
    kind = "Tensor" if argument.kind in TENSOR_KINDS else "Scalar"
    mutation = f"(a{position}!)" if argument.kind in _WRITTEN else ""
    return kind + mutation + "[]" * (argument.items is not None) + "?" * argument.optional


def schema(kernel: Kernel, form: Form) -> str:
    arguments = arguments_of(kernel)
    parts = []
    first = next((n for n, a in enumerate(arguments) if a.name in form.returns), len(arguments))
    for position, argument in enumerate(arguments):
        # torch allows no default before a required argument. So that an output can be left out,
        # what follows it is optional to torch, and is required by the kernel.
        if position > first:
            argument = argument._replace(optional=True)
        may_end = all(x.optional or x.name in form.absent for x in arguments[position:first])
        kind = _NOTHING if argument.name in form.absent else _argument_type(argument, position)
        parts.append(f"{kind} {argument.name}{'=None' * may_end}")
    keywords = [
        f"{given}? {axis.name}=None" if axis.default else f"{given} {axis.name}"
        for axis in _open_axes(kernel)
        if (given := _axis_type(kernel, axis))
    ]
    returns = ["Tensor" + "[]" * (a.items is not None) for a in arguments if a.name in form.returns]
    return f"({', '.join(parts + ['*'] * bool(keywords) + keywords)}) -> ({', '.join(returns)})"
