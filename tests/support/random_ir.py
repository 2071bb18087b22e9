"""Seeded random host functions: nested loops and branches, overlapping memory, every type."""

import itertools
import random
import struct

from tests.support.host_ir import LAUNCH, PARAM_BYTES, host_function

INTEGERS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 5, 24, 33)}
FLOATS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
BITS = INTEGERS | FLOATS
STORED = [kind for kind, bits in BITS.items() if bits % 8 == 0]
_SUFFIX = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_ARGUMENTS = ("i1", "i8", "i16", "i32", "i32", "i64", "i64", *FLOATS)
_INTEGER_TESTS = "eq ne ult ule ugt uge slt sle sgt sge".split()
_FLOAT_TESTS = [o + t for o in "ou" for t in "eq ne lt le gt ge".split()] + ["ord", "uno"]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.numbers = itertools.count()
        self.lines, self.declarations, self.label = [], set(), "start"
        self.values = [(kind, f"%a{index}") for index, kind in enumerate(_ARGUMENTS)]
        self.exits = []  # for each open loop: its exit's label, and the blocks that go there

    def name(self, prefix="%v"):
        return f"{prefix}{next(self.numbers)}"

    def emit(self, text):
        self.lines.append(f"  {(name := self.name())} = {text}")
        return name

    def define(self, kind, text):
        self.values.append((kind, self.emit(text)))
        return self.values[-1][1]

    def end(self, terminator, following):
        """Ends the current block, and returns its label."""
        self.lines += [f"  {terminator}", f"{following}:"]
        ended, self.label = self.label, following
        return ended

    def constant(self, kind):
        if kind in FLOATS:
            real = self.pick((0.0, -0.0, 1.0, -2.5, 0.125, 96.0, float("inf")))
            return "0x" + struct.pack(">d", real).hex().upper()
        bits = BITS[kind]
        power = 1 << self.random.randrange(bits)
        value = self.pick((0, 1, -1, 3, power, power - 1, -power, self.random.getrandbits(bits)))
        return str((value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))

    def value(self, kind, constants=0.25):
        known = [name for other, name in self.values if other == kind]
        if self.random.random() < constants:
            return self.constant(kind)
        if not known:
            return self.define(kind, f"trunc i64 {self.value('i64', 0)} to {kind}")
        return self.pick(known[-3:] if self.random.random() < 0.7 else known)

    def intrinsic(self, name, kind, count, *flags):
        callee = f"{kind} @llvm.{name}.{_SUFFIX.get(kind, kind)}"
        operands = [f"{kind} {self.value(kind, 0.1)}" for _ in range(count)] + list(flags)
        self.declarations.add(f"declare {callee}({', '.join(x.split()[0] for x in operands)})")
        self.define(kind, f"call {callee}({', '.join(operands)})")

    def integer(self):
        kind = self.pick(list(INTEGERS))
        operation = self.pick("add sub mul and or xor shl lshr ashr udiv sdiv urem srem".split())
        a, b = self.value(kind), self.value(kind, 0.5)
        if operation[1:] in ("div", "rem") and (kind == "i1" or b in ("0", "-1")):
            operation = "add"
        elif operation[1:] in ("div", "rem") and b[0] == "%":
            b = self.emit(f"or {kind} {self.emit(f'and {kind} {b}, -3')}, 1")  # never 0 or -1
        elif "sh" in operation and b[0] != "%":
            b = int(b) % BITS[kind]
        self.define(kind, f"{operation} {kind} {a}, {b}")

    def bounded(self):
        """The lifter knows these operands' ranges and low zeros, and simplifies by them."""
        kind, small = self.pick(("i8", "i32", "i64")), (1, 2, 3, 4, 6, 7, 8, 12, 15, 16, 120, 127)
        a, b = (self.emit(f"and {kind} {self.value(kind, 0)}, {self.pick(small)}") for _ in "ab")
        result = self.emit(f"{self.pick('add sub mul or xor shl'.split())} {kind} {a}, {b}")
        for operation in self.random.sample("and udiv sdiv urem srem lshr ashr".split(), 3):
            operand = self.pick(small[:6] if "sh" in operation else small)
            self.define(kind, f"{operation} {kind} {result}, {operand}")
        self.define("i1", f"icmp {self.pick(_INTEGER_TESTS)} {kind} {result}, {self.pick(small)}")

    def real(self):
        kind, operation = self.pick(list(FLOATS)), self.pick("fadd fsub fmul fdiv frem".split())
        self.define(kind, f"{operation} {kind} {self.value(kind)}, {self.value(kind)}")
        if self.random.random() < 0.2:
            self.define(kind, f"fneg {kind} {self.value(kind)}")

    def function(self):
        whole, real = self.pick(list(INTEGERS)[1:]), self.pick(("float", "double"))
        self.intrinsic(
            *self.pick(
                [(name, whole, 1, "i1 false") for name in ("abs", "ctlz", "cttz")]
                + [(name, whole, 2) for name in ("smin", "smax", "umin", "umax")]
                + [("ctpop", whole, 1)]
                + [(name, real, 1) for name in ("fabs", "sqrt", "floor", "ceil", "rint", "round")]
                + [(name, real, 2) for name in ("copysign", "minimum", "maximum")]
            )
        )

    def cast(self):
        source, result = self.random.sample(list(BITS), 2)
        grows, sign = BITS[result] > BITS[source], self.pick("su")
        if BITS[source] == BITS[result]:
            operation = "bitcast"
        elif source in FLOATS:
            operation = f"fpto{sign}i" if result in INTEGERS else "fpext" if grows else "fptrunc"
        elif result in FLOATS:
            operation = f"{sign}itofp"
        else:
            operation = self.pick(("zext", "sext")) if grows else "trunc"
        self.define(result, f"{operation} {source} {self.value(source, 0.1)} to {result}")

    def compare(self):
        kind = self.pick(list(BITS))
        test = "fcmp " + self.pick(_FLOAT_TESTS) if kind in FLOATS else "icmp "
        test += "" if kind in FLOATS else self.pick(_INTEGER_TESTS)
        return self.define("i1", f"{test} {kind} {self.value(kind, 0.1)}, {self.value(kind)}")

    def select(self):
        kind = self.pick(list(BITS))
        a, b = self.value(kind), self.value(kind)
        self.define(kind, f"select i1 {self.compare()}, {kind} {a}, {kind} {b}")

    def address(self, size):
        offset = self.random.randrange(self.pick((24, PARAM_BYTES)) - size + 1)
        return self.emit(f"getelementptr i8, ptr %out, i64 {offset}")

    def store(self):
        kind = self.pick([kind for kind, _ in self.values[-3:] if kind in STORED] or STORED)
        self.lines.append(f"  store {kind} {self.value(kind)}, ptr {self.address(8)}, align 1")

    def load(self):
        kind = self.pick(STORED)
        self.define(kind, f"load {kind}, ptr {self.address(8)}, align 1")

    def fill(self):
        size = self.random.randrange(1, 13)
        callee, source = self.pick(
            [
                ("memset.p0", f"i8 {self.value('i8')}"),
                ("memmove.p0.p0", f"ptr {self.address(size)}"),
            ]
        )
        callee = f"void @llvm.{callee}.i64"
        self.declarations.add(f"declare {callee}(ptr, {source.split()[0]}, i64, i1)")
        self.lines.append(f"  call {callee}(ptr {self.address(size)}, {source}, i64 {size}, i1 0)")

    def aggregate(self):
        first, second = self.pick(STORED), self.pick(STORED)
        pair = self.pick(("{ %s, %s }", "<{ %s, %s }>")) % (first, second)
        whole = self.emit(f"load {pair}, ptr {self.address(16)}, align 1")
        whole = self.emit(f"insertvalue {pair} {whole}, {first} {self.value(first)}, 0")
        self.define(second, f"extractvalue {pair} {whole}, 1")
        self.lines.append(f"  store {pair} {whole}, ptr {self.address(16)}, align 1")

    def vector(self):
        lanes = self.emit(f"bitcast i64 {self.value('i64', 0)} to <4 x i16>")
        lanes = self.emit(f"insertelement <4 x i16> {lanes}, i16 {self.value('i16')}, i32 2")
        lanes = self.emit(f"mul <4 x i16> {lanes}, <i16 3, i16 -1, i16 0, i16 256>")
        self.define("i64", f"bitcast <4 x i16> {lanes} to i64")

    def launch(self):
        self.store()
        self.emit(LAUNCH)

    def leave(self):
        """A break out of any open loop, or else an early return."""
        following = self.name("b")
        if self.exits:
            target = self.pick(self.exits)
            self.end(f"br i1 {self.compare()}, label %{target}, label %{following}", following)
        else:
            early = self.name("b")
            self.end(f"br i1 {self.compare()}, label %{early}, label %{following}", early)
            visible = len(self.values)
            self.launch()
            self.end("ret i32 0", following)
            del self.values[visible:]

    def branch(self, depth):
        yes, no, join = (self.name("b") for _ in range(3))
        kinds, arms = self.random.sample(list(BITS), 3), []
        self.end(f"br i1 {self.compare()}, label %{yes}, label %{no}", yes)
        visible = len(self.values)
        for following in (no, join):
            self.statements(self.random.randrange(5), depth + 1)
            results = [self.value(kind) for kind in kinds]
            label = self.end(f"br label %{join}", following)
            arms.append([f"[ {result}, %{label} ]" for result in results])
            del self.values[visible:]
        for kind, *incoming in zip(kinds, *arms, strict=True):
            self.define(kind, f"phi {kind} {', '.join(incoming)}")

    def loop(self, depth):
        top, body, after = (self.name("b") for _ in range(3))
        trips = self.pick(("0", "1", "3", *[self.emit(f"and i32 {self.value('i32', 0)}, 3")] * 3))
        # Two have one type, so that an iteration can swap them.
        kinds = ["i32", *[self.pick(list(BITS))] * 2, self.pick(list(BITS))]
        firsts = ["0", *map(self.value, kinds[1:])]
        before, position = self.end(f"br label %{top}", top), len(self.lines)
        count, *carried = phis = [self.name() for _ in kinds]
        self.values += zip(kinds, phis, strict=True)
        self.exits.append(after)
        self.statements(self.random.randrange(3), depth + 1, plain=True)
        more = self.emit(f"icmp ult i32 {count}, {trips}")
        self.end(f"br i1 {more}, label %{body}, label %{after}", body)
        visible = len(self.values)
        self.statements(self.random.randrange(1, 7), depth + 1)
        nexts = [self.emit(f"add i32 {count}, 1"), *map(self.value, kinds[1:])]
        if self.random.random() < 0.3:
            nexts[1:3] = carried[1::-1]
        last = self.end(f"br label %{top}", self.exits.pop())
        self.lines[position:position] = [
            f"  {phi} = phi {kind} [ {first}, %{before} ], [ {following}, %{last} ]"
            for phi, kind, first, following in zip(phis, kinds, firsts, nexts, strict=True)
        ]
        del self.values[visible:]

    def statements(self, count, depth, plain=False):
        simple = [self.integer] * 6 + [self.store, self.cast] * 3 + [self.real, self.load] * 2
        simple += [self.function, self.select, self.fill, self.aggregate, self.vector, self.launch]
        simple += [self.bounded] * 2
        for _ in range(count):
            roll = 1 if plain else self.random.random()
            if roll < 0.25 and depth < 3:
                self.pick((self.branch, self.loop))(depth)
            else:
                (self.leave if 0.25 < roll < 0.3 else self.pick(simple))()

    def reveal(self):
        """Launches with the latest values, so that a wrong one shows."""
        for index, (kind, name) in enumerate(self.values[-24:]):
            if index % 8 == 0:
                self.emit(LAUNCH)
            if kind not in STORED:
                kind, name = "i64", self.emit(f"zext {kind} {name} to i64")
            slot = self.emit(f"getelementptr i64, ptr %out, i64 {index % 8}")
            self.lines.append(f"  store {kind} {name}, ptr {slot}")
        self.emit(LAUNCH)


def random_host_function(seed):
    writer = _Writer(seed)
    writer.statements(20, 0)
    writer.reveal()
    arguments = {f"a{index}": kind for index, kind in enumerate(_ARGUMENTS)}
    declarations = "\n".join(sorted(writer.declarations))
    return host_function("\n".join(writer.lines), declarations, **arguments)
