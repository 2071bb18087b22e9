"""The control flow of a plan before it becomes code: blocks of effects over graph nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from runtime._formats.plan import AnyMap

from .graph import Node

T = TypeVar("T")

# The subjects of checks that a plan adds, where the host function would go wrong without a word.
TMA, OVERFLOW = "tma", "overflow"


@dataclass(eq=False)
class Require:
    condition: Node
    subject: str
    text: str
    values: tuple[Node, ...] = ()

    @property
    def inputs(self) -> list[Node]:
        return [self.condition, *self.values]


@dataclass(eq=False)
class Assign:
    variable: int
    value: Node

    @property
    def inputs(self) -> list[Node]:
        return [self.value]


@dataclass(eq=False)
class Encode:
    kind: type[AnyMap]
    arguments: tuple[Node | tuple[Node, ...], ...]  # in the order of its kind's fields
    results: list[Node]

    @property
    def inputs(self) -> list[Node]:
        return [n for a in self.arguments for n in (a if isinstance(a, tuple) else (a,))]


@dataclass(eq=False)
class Parameter:
    size: int
    cells: list[tuple[int, int, Node]]  # (offset, size, value); other bytes are zero


@dataclass(eq=False)
class Start:
    """A launch."""

    function: str
    grid: list[Node]
    block: list[Node]
    shared_bytes: Node
    attributes: dict[int, list[Node]]
    params: list[Parameter]

    @property
    def inputs(self) -> list[Node]:
        words = [word for value in self.attributes.values() for word in value]
        cells = [value for param in self.params for _, _, value in param.cells]
        return [*self.grid, *self.block, self.shared_bytes, *words, *cells]


Effect = Require | Assign | Encode | Start


@dataclass(eq=False)
class Block:
    """With no successor it ends the plan; with two, `condition` picks the first."""

    effects: list[Effect] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)
    condition: Node | None = None
    moves: list[tuple[Node, Node]] = field(default_factory=list)  # (phi, value), all at once


def live_nodes(blocks: list[Block]) -> dict[Node, None]:
    sources: dict[Node, list[Node]] = {}
    pending: list[Node] = []
    for block in blocks:
        pending += [node for effect in block.effects for node in effect.inputs]
        pending += [block.condition] if block.condition else []
        for phi, value in block.moves:
            sources.setdefault(phi, []).append(value)
    live: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) not in live:
            live[node] = None
            pending += [*node.operands, *sources.get(node, ())]
    return live


def reverse_postorder(entry: T, successors: Callable[[T], Sequence[T]]) -> list[T]:
    order: list[T] = []
    seen, stack = {entry}, [(entry, iter(successors(entry)[::-1]))]
    while stack:
        block, rest = stack[-1]
        if (following := next((s for s in rest if s not in seen), None)) is not None:
            seen.add(following)
            stack.append((following, iter(successors(following)[::-1])))
        else:
            order.append(block)
            stack.pop()
    return order[::-1]
