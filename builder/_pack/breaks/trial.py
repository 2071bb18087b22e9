"""Puts described calls through a bundle's real dispatch, on a described GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runtime._arguments.binding import Call
from runtime._arguments.call_file import parse_call
from runtime._arguments.tensor import Tensor
from runtime._bundle import Bundle
from runtime._dispatch.evaluation import first_to_accept
from runtime._dispatch.gpu import DescribedGpu
from runtime._dispatch.overlap import pairs_to_check
from runtime._dispatch.selection import complete, may_hold
from runtime._errors import CallError, DeviceError, UnknownKernelError
from runtime._formats.device import Device, describe_device
from runtime._formats.family import Family, StoredVariant
from runtime._formats.index import Box, Branch, Interface
from runtime._formats.store import Store
from runtime._kernel import dispatcher_of


class Shared(NamedTuple):
    """What a file of calls cannot say: that one tensor starts `offset` bytes into another."""

    tensor: str
    inside: str
    offset: int


class Witness(NamedTuple):
    call: dict[str, Any]  # as in a file of calls
    device: dict[str, Any]  # the arguments of a Device
    shared: Shared | None = None
    by_position: bool = False


def _arguments(witness: Witness) -> dict[str, Any]:
    args = parse_call(witness.call, "a witness").args

    def place(leaf: str) -> tuple[Any, Any]:
        name, _, index = leaf.rstrip("]").partition("[")
        return (args[name], int(index)) if index else (args, name)

    if witness.shared:
        (holder, key), (other, other_key) = map(place, witness.shared[:2])
        address, tensor = other[other_key].address + witness.shared.offset, holder[key]
        holder[key] = Tensor(address, tensor.dtype, tensor.shape, tensor.strides)
    return args


def lost_sharing(old: Interface, new: Interface) -> Iterator[tuple[str, str, bool]]:
    """Pairs of leaves that could share more before, and whether the very same view is lost."""
    before = {frozenset(pair[:2]): pair.may_be_same_view for pair in pairs_to_check(old)}
    for written, other, may_be_same_view in pairs_to_check(new):
        allowed = before.get(frozenset((written, other)))
        if allowed is None or (allowed and not may_be_same_view):
            yield written, other, not may_be_same_view


def variant_takes(variant: StoredVariant, witness: Witness) -> bool:
    call = Call(variant.family.name, variant.family.interface, (), _arguments(witness))
    gpu = DescribedGpu(describe_device(witness.device))
    return first_to_accept([variant], call.values, gpu) is not None


class Trial:
    """One bundle, as a server would have it."""

    def __init__(self, store: Store) -> None:
        self._bundle = Bundle(store, evaluator="python")

    def family(self, kernel: str) -> Family | None:
        return dispatcher_of(self._bundle[kernel]).family if kernel in self._bundle else None

    def rejecting_models(self, kernel: str) -> list[str]:
        """The GPU models from which the tuning table keeps some variant."""
        tuning = dispatcher_of(self._bundle[kernel]).tuning if kernel in self._bundle else None
        rejections = tuning.rejections if tuning else []
        return sorted({each.gpu for each in rejections if each.kernel == kernel})

    def rejects(self, variant: StoredVariant, device: Device) -> bool:
        tuning = dispatcher_of(self._bundle[variant.family.name]).tuning
        return bool(tuning and tuning.rejection(variant, device.name))

    def selection(self, kernel: str, select: dict[str, Any]) -> dict[str, Any] | None:
        """The axis values that a caller gets who selects these; None if that is an error."""
        try:
            dispatcher = dispatcher_of(self._bundle[kernel].select(**select))
            return complete(dispatcher.family, dispatcher.selection)
        except (CallError, UnknownKernelError):
            return None

    def refusal(self, witness: Witness) -> str:
        """Why the bundle refuses the call; empty if it takes it."""
        args, device = _arguments(witness), witness.device
        try:
            kernel = self._bundle[witness.call["kernel"]].select(**witness.call.get("select", {}))
            if witness.by_position:
                kernel.explain(*args.values(), device=device)
            else:
                kernel.explain(**args, device=device)
        except UnknownKernelError:
            return f"The bundle has no kernel {witness.call['kernel']!r}."
        except (CallError, DeviceError) as error:
            return str(error)
        return ""


def variants_near(
    family: Family, selection: dict[str, Any], device: Device, box: Box
) -> Iterator[StoredVariant]:
    """The selected variants that run on the device, and might take a call in the box."""

    def meets(other: Box) -> bool:
        shared = (key for key in other if key in box)
        return all(box[k][0] <= other[k][1] and other[k][0] <= box[k][1] for k in shared)

    def descend(branch: Branch) -> bool:
        return may_hold(selection, branch) and meets(branch.box)

    for target in family.indexes:
        if target.runs_on(device.capability):
            for variant in family.walk(target, descend):
                if selection.items() <= variant.entry.params.items() and meets(variant.entry.box):
                    yield variant
