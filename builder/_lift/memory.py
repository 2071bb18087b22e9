"""The host function's stack. It exists only while lifting: a plan has registers and no memory."""

from dataclasses import dataclass
from typing import Any

from .graph import Graph, Node
from .llvm_types import Type, Unliftable


@dataclass(eq=False)
class Allocation:
    size: int


@dataclass(frozen=True)
class Address:
    allocation: Allocation
    offset: int


@dataclass(frozen=True)
class Opaque:
    """A value that a plan cannot hold, such as the stream or a kernel's handle."""

    what: str
    name: str = ""


STREAM = Opaque("the stream")
UNCERTAIN = Opaque("a host pointer that is chosen at run time")

Scalar = Node | Address | Opaque
Value = Any  # a Scalar, or a tuple of Values
Cells = dict[int, tuple[int, Scalar]]  # offset: (size, value). Other bytes read as zero.


def as_node(value: Value, doing: str = "computes with") -> Node:
    if isinstance(value, Node):
        return value
    raise Unliftable(f"{doing} {value.what if isinstance(value, Opaque) else 'a host address'}")


def as_address(value: Value) -> Address:
    if isinstance(value, Address):
        return value
    place = value.what if isinstance(value, Opaque) else "an argument's memory"
    raise Unliftable(f"reads or writes through {place}", "Do that inside a kernel.")


class Memory:
    def __init__(self, graph: Graph, cells: dict[Allocation, Cells] | None = None) -> None:
        self._graph = graph
        self.cells = cells or {}

    def copy(self) -> "Memory":
        return Memory(self._graph, {key: dict(cells) for key, cells in self.cells.items()})

    def allocate(self, size: int) -> Address:
        allocation = Allocation(size)
        self.cells[allocation] = {}
        return Address(allocation, 0)

    def _cells(self, address: Address, size: int) -> Cells:
        if not 0 <= address.offset <= address.allocation.size - size:
            raise Unliftable("reads or writes outside one of its own buffers")
        return self.cells.setdefault(address.allocation, {})

    def _piece(self, value: Scalar, skip: int, size: int) -> Scalar:
        if not isinstance(value, Node):
            return UNCERTAIN
        shifted = self._graph.apply("lshr", "i64", value, self._graph.constant(8 * skip))
        return self._graph.truncate(shifted, 8 * size)

    def pieces(self, address: Address, size: int) -> list[tuple[int, int, Scalar]]:
        """What has been written in a range, as (offset within it, size, value)."""
        cells, start = self._cells(address, size), address.offset
        found = []
        for offset in range(start - 7, start + size):
            if offset in cells:
                length, value = cells[offset]
                low, high = max(offset, start), min(offset + length, start + size)
                if high - low == length:
                    found.append((low - start, length, value))
                elif low < high:
                    found.append(
                        (low - start, high - low, self._piece(value, low - offset, high - low))
                    )
        return found

    def read(self, address: Address, size: int) -> Scalar:
        graph, result = self._graph, self._graph.constant(0)
        for offset, length, value in self.pieces(address, size):
            if length == size:
                return value
            if not isinstance(value, Node):
                return UNCERTAIN
            shifted = graph.apply("shl", "i64", value, graph.constant(8 * offset))
            result = graph.apply("or", "i64", result, shifted)
        return result

    def write(self, address: Address, size: int, value: Scalar) -> None:
        cells, start = self._cells(address, size), address.offset
        for offset in range(start - 7, start + size):
            if offset in cells and offset + cells[offset][0] > start:
                length, old = cells.pop(offset)
                if offset < start:
                    cells[offset] = (start - offset, self._piece(old, 0, start - offset))
                if (over := offset + length - start - size) > 0:
                    cells[start + size] = (over, self._piece(old, length - over, over))
        cells[start] = (size, value)

    def load(self, address: Address, kind: Type) -> Value:
        if kind.is_scalar:
            value = self.read(address, kind.stored_bytes)
            narrow = isinstance(value, Node) and kind.bits % 8
            return self._graph.truncate(as_node(value), kind.bits) if narrow else value
        return tuple(
            self.load(Address(address.allocation, address.offset + offset), member)
            for offset, member in zip(kind.offsets, kind.members, strict=False)
        )

    def store(self, address: Address, kind: Type, value: Value) -> None:
        if kind.is_scalar:
            self.write(address, kind.stored_bytes, value)
            return
        for offset, member, part in zip(kind.offsets, kind.members, value, strict=False):
            self.store(Address(address.allocation, address.offset + offset), member, part)

    def differences(self, other: "Memory") -> list[tuple[Address, int]]:
        """The ranges of this memory's allocations in which the other's contents differ."""
        found: dict[tuple[Address, int], None] = {}
        for allocation, own in self.cells.items():
            theirs = other.cells.get(allocation, own)
            if own != theirs:
                for offset, (size, _) in (*own.items(), *theirs.items()):
                    address = Address(allocation, offset)
                    if self.read(address, size) != other.read(address, size):
                        found[address, size] = None
        return list(found)
