"""Turns blocks into a register program. A value is computed where first needed, or never."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from runtime._formats.plan import (
    MAX_INSTRUCTIONS,
    MAX_REGISTERS,
    MapSite,
    Message,
    Param,
    Program,
    Site,
)

from .._errors import VariantError
from .flow import (
    Assign,
    Block,
    Effect,
    Encode,
    Parameter,
    Require,
    Start,
    live_nodes,
    reverse_postorder,
)
from .graph import PACKED, Node


def _blocks(entry: Block) -> list[Block]:
    return reverse_postorder(entry, lambda block: block.successors)


def _skip_empty(block: Block) -> Block:
    seen = set()
    while len(block.successors) == 1 and not block.effects and not block.moves:
        if block in seen:
            break
        seen.add(block)
        block = block.successors[0]
    return block


def simplify(entry: Block) -> list[Block]:
    """Drops phis that nothing reads, and then branches that make no difference."""
    while True:
        blocks = _blocks(entry)
        live = live_nodes(blocks)
        for block in blocks:
            block.moves = [(phi, value) for phi, value in block.moves if phi in live]
        changed = False
        for block in blocks:
            block.successors = [_skip_empty(successor) for successor in block.successors]
            if block.condition and block.successors[0] is block.successors[1]:
                block.condition, block.successors, changed = None, block.successors[:1], True
        if not changed:
            return _blocks(entry)


class _Emitter:
    def __init__(self, blocks: list[Block], variables: int, functions: list[str]) -> None:
        self._functions = functions
        self._variables = variables
        self._registers: dict[Node, int] = {}
        self._constants: dict[int, int] = {}
        self._temporaries = 0
        self._available: set[Node] = set()
        self.code: list[list[Any]] = []
        self.messages: list[Message] = []
        self.sites: list[Site] = []
        self.maps: list[MapSite] = []
        # Constants come before temporaries, so they are counted first.
        for node in live_nodes(_without_templates(blocks)):
            if node.constant is not None:
                self._constants.setdefault(node.constant, variables + len(self._constants))

    def _fresh(self) -> int:
        self._temporaries += 1
        return self._variables + len(self._constants) + self._temporaries - 1

    def _register(self, node: Node) -> int:
        if node.operation == PACKED:
            return self._register(node.operands[0])
        if node.operation == "variable":
            return node.number
        if node.constant is not None:
            return self._constants[node.constant]
        if node not in self._registers:
            self._registers[node] = self._fresh()
        return self._registers[node]

    def value(self, root: Node) -> int:
        stack = [root]
        while stack:
            node = stack[-1]
            waiting = [n for n in node.operands if n.operands and n not in self._available]
            if waiting:
                stack += waiting
                continue
            if stack.pop().operands and node not in self._available:
                registers = map(self._register, (node, *node.operands))
                if node.operation != PACKED:
                    self.code.append([node.operation, node.kind, *registers])
                self._available.add(node)
        return self._register(root)

    def values(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple(map(self.value, nodes))

    def _effect(self, effect: Effect) -> None:
        match effect:
            case Require(condition, subject, text, values):
                register = self.value(condition)
                self.messages.append(Message(subject, text, self.values(values)))
                self.code.append(["require", "", register, len(self.messages) - 1])
            case Assign(variable, value):
                self.code.append(["move", "i64", variable, self.value(value)])
            case Encode(kind, arguments, results):
                sources: list[Any] = [
                    self.values(a) if isinstance(a, tuple) else self.value(a) for a in arguments
                ]
                self._registers.update({result: self._fresh() for result in results})
                self.maps.append(MapSite(self._registers[results[0]], kind(*sources)))
                self.code.append(["encode", "", len(self.maps) - 1])
            case Start():
                self.sites.append(self._site(effect))
                self.code.append(["launch", "", len(self.sites) - 1])

    def _site(self, launch: Start) -> Site:
        if launch.function not in self._functions:
            self._functions.append(launch.function)
        return Site(
            self._functions.index(launch.function),
            self.values(launch.grid),
            self.values(launch.block),
            self.value(launch.shared_bytes),
            tuple((key, *self.values(words)) for key, words in launch.attributes.items()),
            tuple(map(self._param, launch.params)),
        )

    def _param(self, param: Parameter) -> Param:
        template, fields = bytearray(param.size), []
        for offset, size, node in param.cells:
            if node.constant is None:
                fields.append((offset, size, self.value(node)))
            else:
                template[offset : offset + size] = node.constant.to_bytes(size, "little")
        return Param(bytes(template), tuple(fields))

    def _moves(self, moves: list[tuple[Node, Node]]) -> None:
        pairs = [
            (self._register(phi), self.value(value)) for phi, value in moves if phi is not value
        ]
        overwritten = {target for target, _ in pairs}
        for index, (target, source) in enumerate(pairs):
            if source in overwritten:
                pairs[index] = (target, self._fresh())
                self.code.append(["move", "i64", pairs[index][1], source])
        self.code += [["move", "i64", target, source] for target, source in pairs]

    def emit(self, blocks: list[Block]) -> Program:
        starts: dict[Block, int] = {}
        arriving: dict[Block, set[Node]] = {}
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            starts[block] = len(self.code)
            self._available = arriving.pop(block, set())
            for effect in block.effects:
                self._effect(effect)
            self._moves(block.moves)
            if block.condition:
                self.code.append(["branch", "", self.value(block.condition), *block.successors])
            elif not block.successors:
                self.code.append(["stop", ""])
            elif block.successors[0] is not following:
                self.code.append(["jump", "", block.successors[0]])
            for successor in block.successors:
                arriving[successor] = self._available & arriving.get(successor, self._available)
        code = tuple(
            tuple(starts[part] if isinstance(part, Block) else part for part in instruction)
            for instruction in self.code
        )
        registers = self._variables + len(self._constants) + self._temporaries
        if registers > MAX_REGISTERS or len(code) > MAX_INSTRUCTIONS:
            raise VariantError(
                f"the host function needs {registers} registers and {len(code)} instructions; a "
                f"plan has at most {MAX_REGISTERS} and {MAX_INSTRUCTIONS}."
            )
        tables = (tuple(self.messages), tuple(self.sites), tuple(self.maps))
        return Program(registers, tuple(self._constants), code, *tables)


def _without_templates(blocks: list[Block]) -> list[Block]:
    """The blocks less the constants that go into parameter templates, and need no register."""

    def stripped(effect: Effect) -> Effect:
        if not isinstance(effect, Start):
            return effect
        cells = [cell for p in effect.params for cell in p.cells if cell[2].constant is None]
        return replace(effect, params=[Parameter(0, cells)])

    return [replace(block, effects=list(map(stripped, block.effects))) for block in blocks]


def emit_program(entry: Block, variables: int, functions: list[str]) -> Program:
    """`functions` receives the names of the kernels that the program launches."""
    blocks = simplify(entry)
    return _Emitter(blocks, variables, functions).emit(blocks)
