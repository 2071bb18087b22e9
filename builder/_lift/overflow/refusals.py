"""Puts a check for each hazard before the first launch, descriptor or branch that it would harm."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from runtime._formats.plan import ATTRIBUTES, MAX_INSTRUCTIONS

from ..flow import Block, Effect, Encode, Start, live_nodes
from ..graph import Graph, Node
from ..tma import encoded_fields
from .hazards import Hazard, Hazards, Tracer
from .ranges import Order, order_in
from .sizes import Reading, Sign, Sizes
from .variables import Variable
from .wording import refusal

_WORD = Reading(32, Sign.SIGNED)


def _orders(blocks: list[Block]) -> dict[Block, tuple[Order, ...]]:
    """What every way into each block has shown. A jump back only adds to that."""
    known: dict[Block, tuple[Order, ...]] = {blocks[0]: ()}
    done = set()
    for block in blocks:
        done.add(block)
        for successor, holds in zip(block.successors, (True, False), strict=False):
            order = order_in(block.condition, holds) if block.condition else None
            shown = (*known[block], order) if order else known[block]
            if successor not in done:
                known[successor] = tuple(x for x in known.get(successor, shown) if x in shown)
    return known


def _geometry(launch: Start) -> Iterator[tuple[str, Node, Reading]]:
    yield from (("the grid", size, _WORD) for size in launch.grid)
    yield from (("the block's size", size, _WORD) for size in launch.block)
    yield "the size of shared memory", launch.shared_bytes, Reading(64, Sign.SIGNED)
    for key, words in launch.attributes.items():
        yield from ((f"the launch's {ATTRIBUTES[key][0]}", word, _WORD) for word in words)


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    """An unrolled loop makes terms far deeper than Python's usual limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + MAX_INSTRUCTIONS)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _sizes(graph: Graph, blocks: list[Block], variables: Mapping[Node, Variable]) -> Sizes:
    sources: dict[Node, list[tuple[Block, Node]]] = {}
    nodes = live_nodes(blocks)
    fields = [field for node in nodes for field in graph.fields.get(node, ())]
    geometry = []
    for block in blocks:
        for phi, value in block.moves:
            sources.setdefault(phi, []).append((block, value))
        for effect in block.effects:
            if isinstance(effect, Start):
                geometry += [node for _, node, _ in _geometry(effect)]
            elif isinstance(effect, Encode):
                fields += encoded_fields(effect)
    geometry += [node for field, node in fields if field.limits]
    return Sizes(nodes, sources, variables, geometry)


def _in_effect(tracer: Tracer, block: Block, effect: Effect) -> Iterator[tuple[str, Hazards]]:
    graph, sizes, scope = tracer.graph, tracer.sizes, tracer.scope(block)
    if isinstance(effect, Encode):
        for field, node in encoded_fields(effect):
            yield "a TMA descriptor", scope.field(node, field)
    if not isinstance(effect, Start):
        return
    for place, node, reading in _geometry(effect):
        yield place, scope.read(node, reading)
        if node.operation == "move":
            # Whatever it was made from, a launch's size must not be cut short, or negative.
            fits = graph.apply("ule", "i64", node.operands[0], graph.constant(reading.span[1]))
            yield place, {Hazard(node, Reading(reading.bits - 1, Sign.UNSIGNED)): fits}
    for param in effect.params:
        for _, size, node in param.cells:
            # The IR does not say whether a parameter is signed, and most short ones are not.
            reading = sizes.natural(node, 8 * size) if size >= 4 else Reading(8 * size, Sign.EITHER)
            yield "a kernel's parameter", scope.read(node, reading)


def _in_block(tracer: Tracer, block: Block) -> list[list[tuple[str, Hazards]]]:
    """The hazards of each effect, and then those of the branch."""
    found = [list(_in_effect(tracer, block, effect)) for effect in block.effects]
    if block.condition:
        hazards = tracer.scope(block).read(block.condition, Reading(1, Sign.LOW))
        found.append([("a branch or a loop", hazards)])
    return found


def refuse_overflows(graph: Graph, blocks: list[Block], variables: Mapping[Node, Variable]) -> None:
    """`blocks` are in reverse postorder."""
    tracer = Tracer(graph, _sizes(graph, blocks, variables), _orders(blocks))
    with _room_to_recurse():
        while True:
            found = {block: _in_block(tracer, block) for block in blocks}
            if not tracer.settle():
                break
        for block, flag, value in tracer.flag_moves():
            block.moves.append((flag, value))
    arriving: dict[Block, set[Node]] = {}
    for block in blocks:
        required = arriving.get(block, {graph.constant(1)})
        effects: list[Effect] = []
        for index, places in enumerate(found[block]):
            for place, hazards in places:
                for hazard, safe in hazards.items():
                    if not graph.follows(safe, required):
                        required = required | {safe}
                        effects.append(refusal(graph, tracer.sizes, hazard, safe, place))
            effects += block.effects[index : index + 1]
        block.effects = effects
        for successor in block.successors:
            arriving[successor] = required & arriving.get(successor, required)
