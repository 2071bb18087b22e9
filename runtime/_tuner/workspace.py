"""Copies of a call's memory, so that the caller's own is only ever read."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._arguments.tensor import Tensor, Value
from .._errors import CallError
from .elements import random_block, span_bytes
from .resources import GpuResources

MAX_COPIES = 32
POISON = 0xFF  # a NaN in every float that has one
_ALIGNMENT = 4096  # the most that a spec may ask for


def _at(tensor: Tensor, address: int) -> Tensor:
    return Tensor(address, tensor.dtype, tensor.shape, tensor.strides)


def _round_up(address: int) -> int:
    return -(-address // _ALIGNMENT) * _ALIGNMENT


def check_memory(kernel: str, values: Mapping[str, Value], kinds: Mapping[str, str]) -> None:
    for leaf, value in values.items():
        if kinds[leaf] == "pointer" and isinstance(value, int):
            raise CallError(
                f"{kernel}: {leaf}: expected a tensor, got an address. Tuning copies and "
                "compares the memory behind a pointer, so it must know how much there is."
            )
        if isinstance(value, Tensor) and min(value.strides, default=0) < 0:
            raise CallError(f"{kernel}: {leaf}: tuning takes no negative strides: {value.strides}.")


def make_random(
    gpu: GpuResources, values: Mapping[str, Value], kinds: Mapping[str, str]
) -> dict[str, Value]:
    """The same call, with real memory in place of made-up addresses."""
    made = dict(values)
    for seed, (leaf, value) in enumerate(values.items()):
        if isinstance(value, Tensor) and kinds[leaf] != "output":
            size = span_bytes(value)
            start = _round_up(gpu.allocate(size + 2 * _ALIGNMENT)) + value.address % _ALIGNMENT
            gpu.tile(start, size, random_block(value.dtype, seed))
            made[leaf] = _at(value, start)
    return made


@dataclass
class _Region:
    """Tensors that overlap, and so must move together."""

    start: int
    end: int
    leaves: list[str]
    read: bool = False
    written: bool = False

    @property
    def size(self) -> int:
        return self.end - self.start


def _regions(tensors: Mapping[str, Tensor], kinds: Mapping[str, str], alias: bool) -> list[_Region]:
    regions: list[_Region] = []
    for leaf, tensor in sorted(tensors.items(), key=lambda item: item[1].address):
        if not (alias and regions and tensor.address < regions[-1].end):
            regions.append(_Region(tensor.address, tensor.address, []))
        region = regions[-1]
        region.end = max(region.end, tensor.address + span_bytes(tensor))
        region.leaves.append(leaf)
        region.read |= kinds[leaf] != "output"
        region.written |= kinds[leaf] != "input"  # A pointer may be either.
    return regions


class Workspace:
    """`calls` are copies of one call. Taking turns among them keeps large inputs out of L2."""

    def __init__(
        self, gpu: GpuResources, values: Mapping[str, Value], kinds: Mapping[str, str], alias: bool
    ) -> None:
        self._gpu = gpu
        tensors = {x: v for x, v in values.items() if isinstance(v, Tensor) and span_bytes(v)}
        regions = _regions(tensors, kinds, alias)
        self.consumes_inputs = any(region.read and region.written for region in regions)
        total = sum(region.size for region in regions)
        count = min(2 * (gpu.context.device.l2_bytes or 0) // max(total, 1) + 1, MAX_COPIES)
        self.calls = [dict(values) for _ in range(count)]
        self._written: list[list[tuple[_Region, int]]] = [[] for _ in range(count)]
        for region in regions:
            copies = range(0 if region.written else 1, count)
            pitch = _round_up(region.size) + _ALIGNMENT
            slab = _round_up(gpu.allocate(len(copies) * pitch + _ALIGNMENT))
            for slot, copy in enumerate(copies):
                start = slab + slot * pitch + region.start % _ALIGNMENT
                for leaf in region.leaves:
                    offset = tensors[leaf].address - region.start
                    self.calls[copy][leaf] = _at(tensors[leaf], start + offset)
                if region.written:
                    self._written[copy].append((region, start))
                else:
                    gpu.copy(start, region.start, region.size)

    def restore(self, copies: int) -> None:
        """Puts back what the kernel both reads and writes, in the first `copies` calls."""
        for written in self._written[:copies]:
            for region, start in written:
                if region.read:
                    self._gpu.copy(start, region.start, region.size)

    def reset(self) -> None:
        """Readies the first call for a run whose outputs will be compared."""
        self.restore(1)
        for region, start in self._written[0]:
            if not region.read:
                self._gpu.fill(start, region.size, POISON)
