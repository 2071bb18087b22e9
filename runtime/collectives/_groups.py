"""Where a group's symmetric memory comes from: torch.distributed, or plain addresses."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from .._arguments.tensor import device_ordinal, unwrap_handle
from .._cuda.contexts import Context, find_context
from .._errors import CallError, listed
from ._rendezvous import share_new_block

SIZES = (2, 4, 8, 16)
ALIGNMENT = 256

# A graph may hold a workspace's address long after its group is gone, so only `close` frees one.
_owners: dict[int, list[object]] = {}


class Memory(NamedTuple):
    addresses: tuple[int, ...]  # of each rank's copy, as this rank reaches it
    multicast: int  # 0 where there is none


def whole_number(what: str, value: Any, low: int, high: int, multiple_of: int = 1) -> int:
    if type(value) is not int or not low <= value <= high or value % multiple_of:
        kind = f"a multiple of {multiple_of}" if multiple_of > 1 else "a whole number"
        raise CallError(f"{what}: expected {kind} from {low} to {high}, got {value!r}.")
    return value


def check_size(what: str, size: Any) -> None:
    if type(size) is not int or size not in SIZES:
        raise CallError(f"{what}: expected a number of ranks among {listed(SIZES)}, got {size!r}.")


class Group:
    """One rank's view of a group."""

    _ranks_start_together = True

    def __init__(self, rank: int, size: int, context: Context) -> None:
        check_size(type(self).__name__, size)
        self.rank, self.size = whole_number(f"{type(self).__name__}: rank", rank, 0, size - 1), size
        self._context = context
        self._closed = False
        self._releases: list[Callable[[], object]] = []

    def _allocate(self, size: int) -> Memory:
        raise NotImplementedError

    def _barrier(self) -> None:
        raise NotImplementedError

    def _synchronize(self) -> None:
        with self._context.made_current():
            self._context.cuda.call("cuCtxSynchronize")

    def _meet(self) -> None:
        """Returns once no rank's GPU has work left."""
        self._synchronize()
        self._barrier()

    def close(self) -> None:
        """All ranks call it. No operation of the group, and no graph of one, may run afterwards."""
        if not self._closed:
            self._meet()
            self._closed = True
            while self._releases:
                self._releases.pop()()
            _owners.pop(id(self), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # After an error the other ranks may never come.
            self.close()


class AddressGroup(Group):
    """Over `size` bytes that the caller has mapped for each rank, and keeps mapped.

    Operations take their workspaces from it in the order in which they are made.
    """

    def __init__(
        self,
        rank: int,
        addresses: Sequence[int],
        size: int,
        barrier: Callable[[], object],
        *,
        multicast: int = 0,
        device: Any = None,
    ) -> None:
        def address(name: str, value: Any, low: int) -> int:
            what = f"AddressGroup: {name}"
            return whole_number(what, unwrap_handle(value), low, (1 << 63) - ALIGNMENT, ALIGNMENT)

        own = tuple(address("addresses", value, ALIGNMENT) for value in addresses)
        self._memory = Memory(own, address("multicast", multicast, 0))
        self._left = self._size = whole_number("AddressGroup: size", size, 0, 1 << 48)
        self._wait_for_all = barrier
        if any(b - a < size for a, b in itertools.pairwise(sorted(own))):
            raise CallError(
                f"AddressGroup: expected a separate range of {size} bytes for each rank, but those "
                f"at {listed(map(hex, own), 16)} overlap."
            )
        check_size("AddressGroup", len(own))
        local = own[whole_number("AddressGroup: rank", rank, 0, len(own) - 1)]
        super().__init__(rank, len(own), find_context(device_ordinal(device), local))

    def _allocate(self, size: int) -> Memory:
        start = self._size - self._left
        if size > self._left:
            raise CallError(
                f"AddressGroup: the operation needs {size} bytes on each rank, and {self._left} "
                f"are left. Give the group at least {start + size}, or lower the capacity."
            )
        self._left -= size
        addresses, multicast = self._memory
        return Memory(tuple(base + start for base in addresses), multicast and multicast + start)

    def _barrier(self) -> None:
        self._wait_for_all()


class TorchGroup(Group):
    """Over a process group of torch.distributed, on torch's current device."""

    def __init__(self, process_group: Any = None) -> None:
        self._torch: Any = importlib.import_module("torch")
        distributed = self._torch.distributed
        if not distributed.is_available() or not distributed.is_initialized():
            raise CallError(
                "TorchGroup: torch.distributed has not been started. Run under torchrun, and call "
                "torch.distributed.init_process_group first."
            )
        self._group = process_group or distributed.group.WORLD
        rank, size = distributed.get_rank(self._group), distributed.get_world_size(self._group)
        super().__init__(rank, size, find_context(self._torch.cuda.current_device()))

    def _allocate(self, size: int) -> Memory:
        buffer, handle = share_new_block(self._torch, self._group, self._context.ordinal, size)
        _owners.setdefault(id(self), [self]).extend((buffer, handle))
        offset = buffer.data_ptr() - handle.buffer_ptrs[self.rank]
        # Versions of torch differ on whether the multicast address counts a pooled buffer's offset.
        multicast = 0 if offset else handle.multicast_ptr or 0
        return Memory(tuple(base + offset for base in handle.buffer_ptrs), multicast)

    def _barrier(self) -> None:
        self._torch.distributed.barrier(self._group)
