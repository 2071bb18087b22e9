"""A description of a GPU: all that dispatch and plans need to know about one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import CallError, did_you_mean
from .targets import find_target

FACTS = ("sm_count", "l2_bytes", "shared_bytes_per_block", "shared_bytes_per_sm")
RESERVED_SHARED_BYTES = 1024  # the driver keeps this much of each block's shared memory

_SHARED_KIB_PER_BLOCK = {(8, 0): 163, (8, 7): 163, (9, 0): 227}
_MAX_CLUSTER_BY_MAJOR = {8: 1, 9: 16, 10: 16}  # on a whole GPU; any other has the portable 8


def shared_bytes_per_block(capability: tuple[int, int]) -> int:
    return 1024 * _SHARED_KIB_PER_BLOCK.get(capability, 227 if capability[0] in (10, 11) else 99)


class Device:
    """A GPU that need not be present, for `explain` and `supports`."""

    def __init__(
        self,
        target: str,
        *,
        name: str | None = None,
        sm_count: int | None = None,
        l2_bytes: int | None = None,
        active_clusters: Mapping[int, int] | None = None,
        max_cluster: int | None = None,
    ) -> None:
        found = find_target(target)
        if found is None:
            raise CallError(f"device: expected a target such as 'sm_90', got {target!r}.")
        clusters = dict(active_clusters) if isinstance(active_clusters, Mapping) else {}
        counts = [sm_count, l2_bytes, max_cluster, *clusters, *clusters.values()]
        if any(n is not None and not (type(n) is int and 0 < n < 1 << 31) for n in counts) or (
            active_clusters and not clusters
        ):
            raise CallError(
                "device: expected positive integers for sm_count, l2_bytes and max_cluster, and a "
                f"mapping of them for active_clusters; got {sm_count!r}, {l2_bytes!r}, "
                f"{max_cluster!r}, {active_clusters!r}."
            )
        self.name = name
        self.capability = (found.major, found.minor)
        self.sm_count = sm_count
        self.l2_bytes = l2_bytes
        self.shared_bytes_per_block = shared_bytes_per_block(self.capability)
        self.shared_bytes_per_sm = self.shared_bytes_per_block + RESERVED_SHARED_BYTES
        self.max_cluster = max_cluster or _MAX_CLUSTER_BY_MAJOR.get(found.major, 8)
        self._active_clusters = clusters

    def __str__(self) -> str:
        target = "sm_{}{}".format(*self.capability)
        return f"{self.name} ({target})" if self.name else target

    def __repr__(self) -> str:
        return f"<Device {self}>"


def device_fact(device: Device, fact: str) -> int:
    value: int | None = getattr(device, fact)
    if value is None:
        raise CallError(
            f"This kernel depends on the device's {fact}, which the description '{device}' lacks. "
            f"Pass device=runtime.Device('sm_{device.capability[0]}{device.capability[1]}', "
            f"{fact}=...)."
        )
    return value


def described_active_clusters(device: Device, size: int) -> int:
    if size > device.max_cluster:
        return 0
    return device._active_clusters.get(size) or device_fact(device, "sm_count") // size


def describe_device(description: Any) -> Device:
    """Takes a Device, a target's name, or a dict of Device's arguments."""
    if isinstance(description, Device):
        return description
    if not isinstance(description, Mapping):
        return Device(description)
    keys = ("target", "name", "sm_count", "l2_bytes", "active_clusters", "max_cluster")
    for key in description:
        if key not in keys:
            raise CallError(
                f"device: unknown key {key!r}; expected {', '.join(keys)}.{did_you_mean(key, keys)}"
            )
    arguments: dict[str, Any] = {"target": None, **description}
    return Device(**arguments)
