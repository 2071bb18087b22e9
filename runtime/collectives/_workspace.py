"""One operation's symmetric memory, and the word through which its kernels report a missing rank.

It holds the state, what the ranks have agreed on, a table of addresses for each region, and the
regions. Kernels get each part as a tensor, so their specs check the layout on every call.
"""

import ctypes
import hashlib
import math
import secrets
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arguments.tensor import Tensor
from .._errors import CallError, Error, listed
from .._formats.dtypes import DTYPES
from ._groups import ALIGNMENT, Group

_DIGEST_BYTES = 16
_SHARE_AT, _AGREEMENT_AT = 16, 32  # after the state
_QUIET = bytes(4 * 16)  # the alarm, with a word for each rank
_MAPPED_EVERYWHERE = 3  # portable, and mapped into the device


class MissingRankError(Error):
    """A collective gave up waiting. `ranks` are those whose data did not come."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class Region(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    empty: int = 0  # the word that it starts out full of

    @property
    def size(self) -> int:
        size = math.prod(self.shape) * DTYPES[self.dtype].bits // 8
        return -(-size // ALIGNMENT) * ALIGNMENT


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_DIGEST_BYTES]


class Workspace:
    def __init__(
        self,
        group: Group,
        name: str,
        regions: Mapping[str, Region],
        first_number: int,
        layout: str,
    ) -> None:
        self._group, self._name, self._regions = group, name, regions
        self._first_number, self._offsets = first_number, {}
        size = ALIGNMENT * (1 + len(regions))
        for key, region in regions.items():
            self._offsets[key], size = size, size + region.size
        self._memory = group._allocate(size)
        self.has_multicast = bool(self._memory.multicast)
        self._base, device = self._memory.addresses[group.rank], group._context.ordinal
        self.state = Tensor(self._base, "i32", (4,), device=device)
        self.tensors, self.tables = {}, {}
        for place, (key, (dtype, shape, _)) in enumerate(regions.items(), 1):
            self.tensors[key] = Tensor(self._base + self._offsets[key], dtype, shape, device=device)
            table = self._base + place * ALIGNMENT
            self.tables[key] = Tensor(table, "i64", (group.size + 1,), device=device)
        host = self._call("cuMemHostAlloc", len(_QUIET), _MAPPED_EVERYWHERE)
        group._releases.append(lambda: self._call("cuMemFreeHost", host))
        self._missing = (ctypes.c_char * len(_QUIET)).from_address(int(host))
        self.alarm = int(self._call("cuMemHostGetDevicePointer", host, 0))
        self._fingerprint = _digest(layout.encode())
        self.reset()
        if group._ranks_start_together:
            self._agree_with_peers()

    def _call(self, function: str, *args: Any) -> Any:
        with self._group._context.made_current():
            return self._group._context.cuda.call(function, *args, doing=self._name)

    def _header(self) -> bytes:
        parts = [struct.pack("<I", self._first_number)]
        addresses, multicast = self._memory
        for offset in self._offsets.values():
            table = [base + offset for base in addresses] + [multicast and multicast + offset]
            parts.append(struct.pack(f"<{len(table)}Q", *table))
        return b"".join(part.ljust(ALIGNMENT, b"\0") for part in parts)

    def reset(self) -> None:
        self._group._meet()
        header = ctypes.create_string_buffer(content := self._header(), len(content))
        self._call("cuMemcpyHtoD", self._base, ctypes.addressof(header), len(content))
        for key, region in self._regions.items():
            self._call("cuMemsetD32", self.tensors[key].address, region.empty, region.size // 4)
        self._missing.raw, self.out_of_step = _QUIET, False
        self._group._meet()

    def _exchange(self, offset: int, own: bytes) -> list[bytes]:
        """Each rank's bytes, as this rank finds them. It writes only to its own memory."""
        held, found = ctypes.create_string_buffer(own, len(own)), []
        self._call("cuMemcpyHtoD", self._base + offset, ctypes.addressof(held), len(own))
        self._group._meet()
        for base in self._memory.addresses:
            self._call("cuMemcpyDtoH", ctypes.addressof(held), base + offset, len(own))
            found.append(held.raw)
        return found

    def _agree_with_peers(self) -> None:
        """The nonce is made of a random share from each rank, so no earlier block can hold it.

        Nothing is raised before the last exchange, which would leave the other ranks waiting.
        """
        shares = self._exchange(_SHARE_AT, secrets.token_bytes(_DIGEST_BYTES))
        nonce = _digest(b"".join(shares))
        found = self._exchange(_AGREEMENT_AT, nonce + self._fingerprint)
        if stale := [rank for rank, own in enumerate(found) if not own.startswith(nonce)]:
            raise CallError(
                f"{self._name}: rank {self._group.rank} and rank {listed(stale, 16)} do not see "
                "the same workspaces: an address leads to an earlier block, or to another rank's. "
                "Make a new group over fresh memory, with the addresses in the order of the ranks, "
                "and make the same operations in the same order on every rank."
            )
        if differing := [n for n, own in enumerate(found) if not own.endswith(self._fingerprint)]:
            raise CallError(
                f"{self._name}: rank {listed(differing, 16)} made this operation differently "
                f"from rank {self._group.rank}. Make the same operations, with the same arguments "
                "and version, in the same order on every rank."
            )

    def check(self) -> None:
        if (alarm := self._missing.raw) != _QUIET:
            ranks = tuple(rank for rank in range(self._group.size) if alarm[4 * rank])
            raise MissingRankError(
                f"{self._name}: rank {self._group.rank} gave up waiting for rank "
                f"{listed(ranks, 16)}, and no output from that call on can be used. That rank is "
                "dead, made another call, gave up first, or is slower than `timeout`. To go on, "
                "call reset() on every rank.",
                ranks,
            )
        if self.out_of_step:
            raise Error(
                f"{self._name}: a call on rank {self._group.rank} was interrupted between its "
                "kernels. To go on, call reset() on every rank."
            )
