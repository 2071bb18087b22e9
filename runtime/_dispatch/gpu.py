"""All that dispatch asks of a GPU, and which variants can run on one."""

from __future__ import annotations

from typing import Protocol

from .._errors import DeviceError, listed
from .._formats.device import Device, described_active_clusters, device_fact
from .._formats.family import Family, StoredVariant
from .._formats.targets import Target

_OLDEST_DRIVER = {12: 525, 13: 580}


class Gpu(Protocol):
    """Where a call would run: a live context, or a description."""

    device: Device
    cuda_version: int | None  # the driver's, such as 12080; None where there is no driver

    def active_clusters(self, variant: StoredVariant, size: int) -> int: ...

    def max_cluster(self, variant: StoredVariant) -> int:
        """The most blocks that a cluster of this variant can have there."""


class DescribedGpu:
    cuda_version: int | None = None

    def __init__(self, device: Device) -> None:
        self.device = device

    def active_clusters(self, variant: StoredVariant, size: int) -> int:
        return described_active_clusters(self.device, size)

    def max_cluster(self, variant: StoredVariant) -> int:
        return self.device.max_cluster


def cuda_release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def runnable_targets(family: Family, gpu: Gpu) -> list[Target]:
    device = gpu.device
    targets = [target for target in family.indexes if target.runs_on(device.capability)]
    if not targets:
        raise DeviceError(
            f"{family.name}: no cubin runs on {device}; the bundle has {listed(family.indexes)}. "
            f"If the kernel is portable, add this GPU to `targets` in {family.interface.spec} and "
            "build again. If it uses instructions that this GPU lacks, as a Hopper GEMM does, ask "
            "`supports` and call another kernel here."
        )
    if gpu.cuda_version is None:
        return targets
    needs = {target: family.indexes[target].provenance.cuda for target in targets}
    loadable = [target for target in targets if needs[target] <= gpu.cuda_version // 1000]
    if not loadable:
        cuda = min(needs.values())
        release = f" to release {_OLDEST_DRIVER[cuda]} or later" if cuda in _OLDEST_DRIVER else ""
        raise DeviceError(
            f"{family.name}: its cubins ({listed(targets)}) were compiled with CUDA {cuda}, and "
            f"the driver supports CUDA {cuda_release(gpu.cuda_version)}. Upgrade the "
            f"driver{release}, or build with the DSL's cu12 compiler."
        )
    return loadable


def wrong_assumption(variant: StoredVariant, device: Device) -> str:
    for fact, assumed in variant.entry.assumes.items():
        if (actual := device_fact(device, fact)) != assumed:
            return f"it was built for a device with {fact} = {assumed}, and {device} has {actual}"
    return ""


def device_facts(variant: StoredVariant, gpu: Gpu) -> list[int]:
    return [
        gpu.active_clusters(variant, size) if size else device_fact(gpu.device, name)
        for name, size in variant.plan.signature.facts
    ]
