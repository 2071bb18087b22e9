"""Loads cubins ahead of their first call."""

from collections.abc import Sequence

from .._arguments.tensor import device_ordinal
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.gpu import device_facts, runnable_targets, wrong_assumption
from .._errors import CallError, DeviceError, listed
from .._formats.family import Family, StoredVariant
from .contexts import Context, find_context


def _runnable(
    family: Family, variants: Sequence[StoredVariant], context: Context
) -> list[StoredVariant]:
    targets = runnable_targets(family, context)
    on_target = [variant for variant in variants if variant.target in targets]
    runnable = [v for v in on_target if not wrong_assumption(v, context.device)]
    if runnable:
        return runnable
    if on_target:
        reason = wrong_assumption(on_target[0], context.device)
        raise DeviceError(f"{on_target[0]}: {reason}. Change `device` in its spec and build again.")
    has = listed(dict.fromkeys(variant.target for variant in variants))
    raise DeviceError(f"{family.name}: no selected cubin runs on {context.device}; it has {has}.")


def preload(dispatchers: Sequence[Dispatcher], device: int | None, all_required: bool) -> None:
    """Unless `all_required`, a kernel built only for other GPUs is skipped, if another runs."""
    device = device_ordinal(device)
    if device is not None and type(device) is not int:
        raise CallError(f"preload: expected device to be an ordinal, got {device!r}.")
    kernels = [(dispatcher.family, dispatcher.variants()) for dispatcher in dispatchers]
    for _, variants in kernels:  # Damage is found before the driver hears of the bundle.
        for variant in variants:
            variant.read_files()
    context = find_context(device)
    failures = []
    for family, variants in kernels:
        try:
            runnable = _runnable(family, variants, context)
        except DeviceError as error:
            built_for_it = any(t.runs_on(context.device.capability) for t in family.indexes)
            if all_required or built_for_it:
                raise
            failures.append(str(error))
            continue
        for variant in runnable:
            context.load(variant)
            device_facts(variant, context)
    if failures and len(failures) == len(kernels):
        raise DeviceError("\n".join(failures[:8]))
