"""Executes straight-line LLVM instructions on symbolic values."""

from collections.abc import Callable, Sequence

from runtime._formats.operations import signed

from . import arithmetic, tma
from .calls import Calls
from .flow import TMA, Block, Require
from .graph import Graph, Node
from .llvm_text import Function, Global, Local, Module, Operand, Tokens
from .llvm_types import Type, Unliftable
from .memory import UNCERTAIN, Address, Memory, Opaque, Value, as_address, as_node

_POINTER_CASTS = ("ptrtoint", "inttoptr", "addrspacecast")


class Executor:
    def __init__(self, module: Module, function: Function, graph: Graph) -> None:
        self.module = module
        self.graph = graph
        self.locals: dict[str, Value] = {}
        self.memory = Memory(graph)
        self.block = Block()
        self._packing = tma.find_packing(function)

    def value(self, operand: Operand) -> Value:
        kind, value = operand
        if isinstance(value, Local):
            return self.locals[value.name]
        if isinstance(value, Global):
            return Opaque(f"the global {value.name}", value.name)
        if isinstance(value, list):
            return tuple(map(self.value, value))
        if kind.is_scalar:
            return self.graph.constant(value or 0)
        return tuple(self.value(Operand(member, None)) for member in kind.members)

    def calls(self) -> Calls:
        return Calls(self.module, self.graph, self.memory, self.block)

    def execute(self, line: str) -> None:
        tokens = self.module.tokens(line)
        name = tokens.take() if tokens.peek(1) == "=" else ""
        tokens.accept("=")
        tokens.accept("tail")
        operation = tokens.take()
        if operation in arithmetic.BINARY:
            result = self._binary(operation, tokens, name in self._packing.exact_divisions)
        elif operation in (*arithmetic.CASTS, *_POINTER_CASTS, "bitcast"):
            result = self._cast(operation, tokens)
        elif operation in ("icmp", "fcmp"):
            result = self._compare(operation, tokens)
        elif operation in _HANDLERS:
            result = _HANDLERS[operation](self, tokens)
        else:
            raise tokens.unreadable()
        self.locals[name] = result

    def _operands(self, tokens: Tokens) -> list[Operand]:
        operands = [tokens.operand()]
        while tokens.more_operands():
            operands.append(tokens.operand())
        return operands

    def _pair(self, tokens: Tokens) -> tuple[Type, Value, Value]:
        first = tokens.operand()
        tokens.expect(",")
        return first.type, self.value(first), self.value(tokens.value(first.type))

    def _binary(self, operation: str, tokens: Tokens, exact: bool) -> Value:
        kind, a, b = self._pair(tokens)
        if operation == "add" and isinstance(a, Address):
            return self._offset(a, as_node(b))
        if exact:
            self._require_no_remainder(as_node(a), as_node(b))
        name = arithmetic.BINARY[operation]
        return _each(kind, lambda k, x, y: self.graph.compute(name, k.kind, x, y), a, b)

    def _require_no_remainder(self, value: Node, divisor: Node) -> None:
        graph = self.graph
        rest = graph.apply("urem", "i64", value, divisor)
        if (holds := graph.apply("eq", "i64", rest, graph.constant(0))).constant != 1:
            over = graph.apply("udiv", "i64", rest, graph.constant(divisor.number // 16))
            self.block.effects.append(Require(holds, TMA, tma.MESSAGE, (over,)))

    def _compare(self, operation: str, tokens: Tokens) -> Value:
        predicate = tokens.take()
        kind, a, b = self._pair(tokens)
        compare = arithmetic.compare_integers if operation == "icmp" else arithmetic.compare_floats
        return _each(kind, lambda k, x, y: compare(self.graph, predicate, k.kind, x, y), a, b)

    def _cast(self, operation: str, tokens: Tokens) -> Value:
        source = tokens.operand()
        tokens.expect("to")
        result, value = tokens.type(), self.value(source)
        if operation in _POINTER_CASTS:
            return value if result.bits == 64 else self.graph.truncate(as_node(value), result.bits)
        if operation == "bitcast":
            scratch = Memory(self.graph)
            address = scratch.allocate(max(result.size, source.type.size))
            scratch.store(address, source.type, value)
            return scratch.load(address, result)
        element = result if result.is_scalar else result.members[0]
        return _each(
            source.type, lambda k, x: arithmetic.cast(self.graph, operation, k, element, x), value
        )

    def _negate(self, tokens: Tokens) -> Value:
        operand = tokens.operand()
        return _each(
            operand.type,
            lambda k, x: arithmetic.negate_float(self.graph, k, x),
            self.value(operand),
        )

    def _freeze(self, tokens: Tokens) -> Value:
        return self.value(tokens.operand())

    def _select(self, tokens: Tokens) -> Value:
        def choose(condition: Value, a: Value, b: Value) -> Value:
            if isinstance(a, tuple):
                conditions = condition if isinstance(condition, tuple) else (condition,) * len(a)
                return tuple(map(choose, conditions, a, b))
            if a == b or condition.constant is not None:
                return a if condition.constant else b
            if isinstance(a, Node) and isinstance(b, Node):
                return self.graph.apply("select", "i64", condition, a, b)
            return UNCERTAIN

        return choose(*map(self.value, self._operands(tokens)))

    def _indices(self, tokens: Tokens) -> list[int]:
        indices = []
        while tokens.more_operands():
            indices.append(int(tokens.take()))
        return indices

    def _extract_value(self, tokens: Tokens) -> Value:
        value = self.value(tokens.operand())
        for index in self._indices(tokens):
            value = value[index]
        return value

    def _insert_value(self, tokens: Tokens) -> Value:
        whole = self.value(tokens.operand())
        tokens.expect(",")
        part = self.value(tokens.operand())
        return replaced(whole, self._indices(tokens), part)

    def _fixed_index(self, operand: Operand) -> int:
        constant = as_node(self.value(operand)).constant
        if constant is None:
            raise Unliftable("indexes or sizes a host array by a run-time value")
        return signed(constant, operand.type.bits)

    def _extract_element(self, tokens: Tokens) -> Value:
        vector, index = self._operands(tokens)
        return self.value(vector)[self._fixed_index(index)]

    def _insert_element(self, tokens: Tokens) -> Value:
        vector, element, index = self._operands(tokens)
        return replaced(self.value(vector), [self._fixed_index(index)], self.value(element))

    def _shuffle(self, tokens: Tokens) -> Value:
        a, b, mask = map(self.value, self._operands(tokens))
        return tuple((a + b)[index.number] for index in mask)

    def _allocate(self, tokens: Tokens) -> Value:
        kind = tokens.type()
        count = self._fixed_index(tokens.operand()) if tokens.more_operands() else 1
        return self.memory.allocate(kind.size * count)

    def _load(self, tokens: Tokens) -> Value:
        kind = tokens.type()
        tokens.expect(",")
        pointer = self.value(tokens.operand())
        if isinstance(pointer, Opaque) and pointer.name and kind.form == "pointer":
            return Opaque("a kernel's handle", pointer.name)
        return self.memory.load(as_address(pointer), kind)

    def _store(self, tokens: Tokens) -> None:
        source, pointer = self._operands(tokens)
        value = self.value(source)
        if fields := self._packing.stores.get(tokens.text):
            held = [(field, as_node(self.locals[name])) for field, name in fields]
            if as_node(value).constant is None or any(node.constant is None for _, node in held):
                value = self.graph.packed(as_node(value), held)
        self.memory.store(as_address(self.value(pointer)), source.type, value)

    def _offset(self, base: Value, offset: Node) -> Value:
        if not isinstance(base, Address):
            return self.graph.apply("add", "i64", as_node(base), offset) if offset.most else base
        if offset.constant is None:
            raise Unliftable("indexes a host array by a run-time value")
        return Address(base.allocation, base.offset + signed(offset.constant))

    def _element_pointer(self, tokens: Tokens) -> Value:
        graph, kind = self.graph, tokens.type()
        tokens.expect(",")
        base, *indices = self._operands(tokens)
        offset = graph.constant(0)
        for depth, index in enumerate(indices):
            if depth and kind.form in ("struct", "packed"):
                field = self._fixed_index(index)
                step, kind = graph.constant(kind.offsets[field]), kind.members[field]
            else:
                kind = kind.members[0] if depth else kind
                count = graph.sign_extend(as_node(self.value(index)), index.type.bits)
                step = graph.apply("mul", "i64", count, graph.constant(kind.size))
            offset = graph.apply("add", "i64", offset, step)
        return self._offset(self.value(base), offset)

    def _call(self, tokens: Tokens) -> Value:
        kind = tokens.type()
        while not (callee := tokens.take()).startswith("@"):
            if callee.startswith("%") or callee == "asm":
                raise Unliftable("makes an indirect call, or has inline assembly")
        callee = callee[1:].strip('"')
        tokens.expect("(")
        args = [self.value(operand) for operand in tokens.operands_until(")")]
        numeric = kind.is_scalar and args and all(isinstance(arg, Node) for arg in args)
        if numeric and (result := arithmetic.math_function(self.graph, callee, kind, args)):
            return result
        self.calls().make(callee, args)
        return self.graph.constant(0)  # Success: a failure ends the call in the runtime.


def _each(kind: Type, compute: Callable[..., Node], *values: Value) -> Value:
    """Applies a scalar operation, lane by lane if the values are vectors."""
    if kind.is_scalar:
        return compute(kind, *map(as_node, values))
    return tuple(_each(kind.members[0], compute, *lane) for lane in zip(*values, strict=True))


def replaced(whole: Value, path: Sequence[int], part: Value) -> Value:
    if not path:
        return part
    index = path[0]
    return (*whole[:index], replaced(whole[index], path[1:], part), *whole[index + 1 :])


_HANDLERS: dict[str, Callable[[Executor, Tokens], Value]] = {
    "fneg": Executor._negate,
    "freeze": Executor._freeze,
    "select": Executor._select,
    "extractvalue": Executor._extract_value,
    "insertvalue": Executor._insert_value,
    "extractelement": Executor._extract_element,
    "insertelement": Executor._insert_element,
    "shufflevector": Executor._shuffle,
    "alloca": Executor._allocate,
    "load": Executor._load,
    "store": Executor._store,
    "getelementptr": Executor._element_pointer,
    "call": Executor._call,
}
