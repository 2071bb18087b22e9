"""Which of a bundle's cubins a device can load, and loading them ahead of their first call."""

from collections.abc import Sequence

from ._contexts import Context, find_context
from ._dispatch import Place, device_facts, wrong_assumption
from ._errors import CallError, DeviceError, listed
from ._family import Family, Variant
from ._targets import Target
from ._tensor import device_ordinal

_OLDEST_DRIVER = {12: 525, 13: 580}


def runnable_targets(family: Family, place: Place) -> list[Target]:
    device = place.device
    targets = [target for target in family.indexes if target.runs_on(device.capability)]
    if not targets:
        raise DeviceError(
            f"{family.name}: no cubin runs on {device}; the bundle has {listed(family.indexes)}. "
            f"Add this GPU to `targets` in {family.interface.spec} and build again."
        )
    if not isinstance(place, Context):
        return targets
    needs = {target: family.indexes[target].provenance.cuda for target in targets}
    loadable = [target for target in targets if needs[target] <= place.cuda.version // 1000]
    if not loadable:
        cuda = min(needs.values())
        release = f" to release {_OLDEST_DRIVER[cuda]} or later" if cuda in _OLDEST_DRIVER else ""
        raise DeviceError(
            f"{family.name}: its cubins ({listed(targets)}) were compiled with CUDA {cuda}, and "
            f"the driver supports CUDA {place.cuda.cuda}. Upgrade the driver{release}, or build "
            "with the DSL's cu12 compiler."
        )
    return loadable


def _runnable(family: Family, variants: Sequence[Variant], context: Context) -> list[Variant]:
    targets = runnable_targets(family, context)
    on_target = [variant for variant in variants if variant._target in targets]
    runnable = [v for v in on_target if not wrong_assumption(v, context.device)]
    if runnable:
        return runnable
    if on_target:
        reason = wrong_assumption(on_target[0], context.device)
        raise DeviceError(f"{on_target[0]}: {reason}. Change `device` in its spec and build again.")
    has = listed(dict.fromkeys(variant.target for variant in variants))
    raise DeviceError(f"{family.name}: no selected cubin runs on {context.device}; it has {has}.")


def preload(
    kernels: Sequence[tuple[Family, Sequence[Variant]]], device: int | None, all_required: bool
) -> None:
    """Unless `all_required`, a kernel built only for other GPUs is skipped, if another runs."""
    device = device_ordinal(device)
    if device is not None and type(device) is not int:
        raise CallError(f"preload: expected device to be an ordinal, got {device!r}.")
    for family, variants in kernels:  # Damage is found before the driver hears of the bundle.
        for variant in variants:
            _ = variant._plan, variant._read_cubin()
        family.screened = True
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
