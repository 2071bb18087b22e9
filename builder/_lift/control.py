"""Follows a host function's control flow, keeping only the branches and loops that a call decides.

Paths are joined where they meet, so the work is linear in the function. A loop is unrolled while
its exits are constant, which removes the compiler's searches through launch attributes.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .calls import Stopped
from .flow import Block, reverse_postorder
from .graph import Graph, Node
from .instructions import Executor, replaced
from .llvm_text import NAME, Function, Module
from .llvm_types import Unliftable
from .memory import UNCERTAIN, Address, Memory, Value, as_node

_MAX_UNROLLED = 64
_MAX_INSTRUCTIONS = 400_000


class _InPhi(NamedTuple):
    name: str
    path: tuple[int, ...]


class _InMemory(NamedTuple):
    address: Address
    size: int


Location = _InPhi | _InMemory


@dataclass
class Arrival:
    """One path's state as it enters an LLVM block."""

    phis: dict[str, Value]
    memory: Memory
    block: Block

    def read(self, location: Location) -> Value:
        if isinstance(location, _InMemory):
            return self.memory.read(*location)
        value = self.phis[location.name]
        for index in location.path:
            value = value[index]
        return value

    def write(self, location: Location, value: Value) -> None:
        if isinstance(location, _InMemory):
            self.memory.write(*location, value)
        else:
            self.phis[location.name] = replaced(self.phis[location.name], location.path, value)

    def differences(self, other: "Arrival") -> list[Location]:
        def within(name: str, a: Value, b: Value, path: tuple[int, ...]) -> list[Location]:
            if not isinstance(a, tuple):
                return [] if a == b else [_InPhi(name, path)]
            pairs = enumerate(zip(a, b, strict=True))
            return [found for i, (x, y) in pairs for found in within(name, x, y, (*path, i))]

        phis = [
            x for name in self.phis for x in within(name, self.phis[name], other.phis[name], ())
        ]
        return phis + [_InMemory(*found) for found in self.memory.differences(other.memory)]

    def generalised(self, values: dict[Location, Value]) -> "Arrival":
        state = Arrival(dict(self.phis), self.memory.copy(), Block())
        for location, value in values.items():
            state.write(location, value)
        return state

    def jump(self, target: Block, phis: dict[Location, Value]) -> None:
        self.block.successors = [target]
        self.block.moves = [(v, self.read(at)) for at, v in phis.items() if isinstance(v, Node)]


Arrivals = dict[str, list[Arrival]]  # by the label of the block arrived at


def _placeholder(location: Location, arrivals: list[Arrival]) -> Value:
    plain = all(isinstance(arrival.read(location), Node) for arrival in arrivals)
    if not plain:
        return UNCERTAIN
    size = location.size if isinstance(location, _InMemory) else 8
    return Node("result", most=(1 << 8 * size) - 1)


def _join(arrivals: list[Arrival]) -> Arrival:
    first, *others = arrivals
    if not others:
        return first
    locations = [location for other in others for location in first.differences(other)]
    phis = {location: _placeholder(location, arrivals) for location in locations}
    joined = first.generalised(phis)
    for arrival in arrivals:
        arrival.jump(joined.block, phis)
    return joined


class Lifter:
    def __init__(self, module: Module, function: Function, graph: Graph) -> None:
        self._function = function
        self._executor = Executor(module, function, graph)
        self._budget = _MAX_INSTRUCTIONS
        self._successors = {
            label: re.findall(rf"label (%{NAME})", lines[-1])
            for label, lines in function.blocks.items()
        }
        self._order = reverse_postorder(next(iter(function.blocks)), self._successors.__getitem__)
        self._loops = self._find_loops()

    def lift(self, arguments: list[Value]) -> Block:
        for parameter, argument in zip(self._function.parameters, arguments, strict=True):
            self._executor.locals[parameter.value.name] = argument
        entry = Block()
        self._run_region(self._order, Arrival({}, self._executor.memory, entry))
        return entry

    def _find_loops(self) -> dict[str, list[str]]:
        """Each loop's blocks, in order, by its header."""
        position = {label: index for index, label in enumerate(self._order)}
        predecessors: dict[str, list[str]] = {label: [] for label in self._order}
        for label in self._order:
            for successor in self._successors[label]:
                predecessors[successor].append(label)
        loops = {}
        for header in self._order:
            pending = [
                label for label in predecessors[header] if position[label] >= position[header]
            ]
            if pending:
                members = {header}
                while pending:
                    if (label := pending.pop()) not in members:
                        members.add(label)
                        pending += predecessors[label]
                loops[header] = sorted(members, key=position.__getitem__)
                if loops[header][0] != header:
                    raise Unliftable("has a loop with two ways in")
        return loops

    def _run_region(self, labels: list[str], start: Arrival) -> Arrivals:
        """Runs the blocks once. Returns the paths that leave them, or go back to the first."""
        pending = self._run_block(labels[0], start)
        for label in labels[1:]:
            if label in pending:
                run = self._run_loop if label in self._loops else self._run_block
                for target, arrivals in run(label, _join(pending.pop(label))).items():
                    pending.setdefault(target, []).extend(arrivals)
        return pending

    def _run_loop(self, header: str, state: Arrival) -> Arrivals:
        for _ in range(_MAX_UNROLLED):
            trial = state.generalised({})
            outcome = self._run_region(self._loops[header], trial)
            if header in outcome and len(outcome) > 1:
                break
            state.jump(trial.block, {})
            if header not in outcome:
                return outcome
            state = _join(outcome[header])
        return self._keep_loop(header, state)

    def _keep_loop(self, header: str, entry: Arrival) -> Arrivals:
        """Runs the body again and again, until all that an iteration changes has a phi."""
        phis: dict[Location, Value] = {}
        while True:
            top = entry.generalised(phis)
            start = top.generalised({})
            top.jump(start.block, {})
            outcome = self._run_region(self._loops[header], start)
            repeats = outcome.pop(header, [])
            wanted = dict(phis)
            for location in [*phis, *(x for repeat in repeats for x in top.differences(repeat))]:
                value = _placeholder(location, [entry, *repeats])
                if location not in wanted or value is UNCERTAIN:
                    wanted[location] = value
            if wanted == phis:
                for arrival in (entry, *repeats):
                    arrival.jump(top.block, phis)
                return outcome
            phis = wanted

    def _run_block(self, label: str, state: Arrival) -> Arrivals:
        executor = self._executor
        executor.locals |= state.phis
        executor.memory, executor.block = state.memory, state.block
        *body, last = self._function.blocks[label]
        self._budget -= len(body) + 1
        if self._budget < 0:
            raise Unliftable("is too long once its loops are unrolled")
        try:
            for line in body:
                if " = phi " not in line:
                    executor.execute(line)
            return self._leave(label, last, state)
        except Stopped:
            return {}

    def _leave(self, label: str, line: str, state: Arrival) -> Arrivals:
        executor, targets = self._executor, self._successors[label]
        tokens = executor.module.tokens(line)
        operation = tokens.take()
        if operation == "ret":
            if tokens.peek() != "void" and as_node(executor.value(tokens.operand())).constant != 0:
                raise Unliftable("returns a value")
            return {}
        if operation == "unreachable":
            executor.calls().refuse("the host function aborts")
        if operation != "br":
            raise tokens.unreadable()
        if len(set(targets)) == 2:
            condition = as_node(executor.value(tokens.operand()))
            if condition.constant is None:
                arms = [
                    Arrival(self._phis(t, label), state.memory.copy(), Block()) for t in targets
                ]
                state.block.condition, state.block.successors = condition, [a.block for a in arms]
                return {target: [arm] for target, arm in zip(targets, arms, strict=True)}
            targets = targets if condition.constant else targets[1:]
        return {targets[0]: [Arrival(self._phis(targets[0], label), state.memory, state.block)]}

    def _phis(self, label: str, source: str) -> dict[str, Value]:
        values = {}
        for line in self._function.blocks[label]:
            name, found, rest = line.partition(" = phi ")
            if not found:
                break
            tokens = self._executor.module.tokens(rest)
            kind = tokens.type()
            while tokens.accept("["):
                operand = tokens.value(kind)
                tokens.expect(",")
                if tokens.take() == source:
                    values[name] = self._executor.value(operand)
                tokens.expect("]")
                tokens.accept(",")
        return values
