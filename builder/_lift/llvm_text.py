"""Reads the LLVM IR that the DSL's host code translates to."""

import functools
import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime._formats.operations import float_to_bits, unsigned

from .llvm_types import FLOAT_KINDS, Type, Unliftable

NAME = r'(?:"[^"]*"|[-\w.$]+)'
_TOKEN = re.compile(rf'[%@]{NAME}|c?"[^"]*"|\.\.\.|[-+]?[\w.][-+\w.]*|<\{{|\}}>|\S')
_LABEL = re.compile(rf"({NAME}):")
_MAX_MEMBERS = 1 << 16
_ZERO_WORDS = ("null", "false", "undef", "poison", "zeroinitializer")
_DECORATIONS = frozenset(
    "nsw nuw nusw exact disjoint nneg samesign inbounds volatile fast nnan ninf nsz arcp contract "
    "afn reassoc noundef nonnull noalias readonly writeonly signext zeroext immarg inreg".split()
)


class Local(NamedTuple):
    name: str


class Global(NamedTuple):
    name: str


class Operand(NamedTuple):
    type: Type
    value: Any  # a Local, a Global, a constant's bits, a list of Operands, or None for all zeros


class Tokens:
    def __init__(self, text: str, named_types: dict[str, str]) -> None:
        self.text = text
        self._named_types = named_types
        self._tokens = [t for t in _TOKEN.findall(text) if t not in _DECORATIONS]
        self._position = 0

    def peek(self, ahead: int = 0) -> str:
        index = self._position + ahead
        return self._tokens[index] if index < len(self._tokens) else ""

    def take(self) -> str:
        if not (token := self.peek()):
            raise self.unreadable()
        self._position += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self._position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unreadable()

    def more_operands(self) -> bool:
        """Takes a comma, unless only alignment or metadata follows it."""
        return self.peek(1) not in ("align", "!", "addrspace") and self.accept(",")

    def unreadable(self) -> Unliftable:
        return Unliftable(f"has the instruction `{self.text.strip():.160}`")

    def type(self) -> Type:
        token = self.take()
        if token in ("{", "<{"):
            closing = "}" if token == "{" else "}>"
            members = []
            while not self.accept(closing):
                members.append(self.type())
                self.accept(",")
            text = f"{token} {', '.join(member.text for member in members)} {closing}"
            return _aggregate(text, "struct" if token == "{" else "packed", tuple(members), 1)
        if token in ("[", "<"):
            count = int(self.take())
            self.expect("x")
            member = self.type()
            text = f"{token}{count} x {member.text}{self.take()}"
            if count > _MAX_MEMBERS:
                raise Unliftable(f"uses the large type {text}")
            return _aggregate(text, "array" if token == "[" else "vector", (member,), count)
        if token == "ptr" and self.accept("addrspace"):
            token += " addrspace" + self.take() + self.take() + self.take()
        if token in self._named_types:
            body = Tokens(self._named_types[token], self._named_types).type()
            return Type(token, body.form, members=body.members)
        return _simple_type(token)

    def operand(self) -> Operand:
        kind = self.type()
        if self.accept("align"):
            self.take()
        return self.value(kind)

    def operands_until(self, closing: str) -> list[Operand]:
        operands = []
        while not self.accept(closing):
            operands.append(self.operand())
            self.accept(",")
        return operands

    def value(self, kind: Type) -> Operand:
        token = self.take()
        if token[0] in "%@":
            return Operand(kind, Local(token) if token[0] == "%" else Global(token[1:].strip('"')))
        if token in _ZERO_WORDS:
            return Operand(kind, None)
        if closing := {"{": "}", "[": "]", "<": ">", "<{": "}>"}.get(token):
            return Operand(kind, self.operands_until(closing))
        if token.startswith('c"'):
            return Operand(kind, [Operand(kind.members[0], byte) for byte in string_bytes(token)])
        if token in ("splat", "inttoptr"):
            self.expect("(")
            inner = self.operand()
            if self.accept("to"):
                self.type()
            self.expect(")")
            return Operand(kind, [inner] * len(kind.members) if token == "splat" else inner.value)
        try:
            bits = (
                _float_bits(token, kind) if kind.form == "float" else int(token == "true" or token)
            )
        except (ValueError, struct.error):
            raise self.unreadable() from None
        return Operand(kind, unsigned(bits, kind.bits))


@functools.lru_cache(maxsize=1024)
def _aggregate(text: str, form: str, members: tuple[Type, ...], repeats: int) -> Type:
    return Type(text, form, members=members * repeats)


@functools.cache
def _simple_type(token: str) -> Type:
    if token in FLOAT_KINDS:
        return Type(token, "float", int(FLOAT_KINDS[token].lstrip("bf")))
    if token.startswith("ptr"):
        return Type(token, "pointer", 64)
    if re.fullmatch(r"i\d+", token) and int(token[1:]) <= 64:
        return Type(token, "integer", int(token[1:]))
    if token == "void":
        return Type(token, "void")
    raise Unliftable(f"uses the type {token}")


def _float_bits(token: str, kind: Type) -> int:
    if token.startswith(("0xH", "0xR", "f0x")):
        return int(token[3:], 16)
    if token.startswith("0x"):
        return float_to_bits(kind.kind, struct.unpack(">d", int(token, 16).to_bytes(8))[0])
    return float_to_bits(kind.kind, float(token.replace("qnan", "nan")))


def string_bytes(token: str) -> bytes:
    text = token[2:-1].replace("\\\\", "\\5C").encode()
    return re.sub(rb"\\([0-9A-Fa-f]{2})", lambda match: bytes([int(match[1], 16)]), text)


@dataclass
class Function:
    header: str
    parameters: list[Operand]
    blocks: dict[str, list[str]]  # the entry first; a label is written as `%7`


class Module:
    def __init__(self, text: str) -> None:
        self.text = re.sub(r",? !dbg !\d+", "", text)  # Line info adds these.
        self.named_types = dict(re.findall(rf"(?m)^(%{NAME}) = type (.*)$", text))

    def tokens(self, line: str) -> Tokens:
        return Tokens(line, self.named_types)

    def body(self, name: str) -> list[str]:
        """A function's lines, from its `define` up to its closing brace."""
        match = re.search(rf'(?m)^define [^@\n]*@"?{re.escape(name)}"?\(', self.text)
        if match is None:
            raise Unliftable(f"lacks the function {name}")
        return self.text[match.start() : self.text.index("\n}", match.start())].split("\n")

    def function(self, name: str) -> Function:
        header, *lines = self.body(name)
        tokens = self.tokens(header[header.index("@") :])
        tokens.take()
        tokens.expect("(")
        parameters = tokens.operands_until(")")
        # An entry block with no label takes the first number that no parameter has.
        label = f"%{sum(parameter.value.name[1:].isdigit() for parameter in parameters)}"
        blocks: dict[str, list[str]] = {}
        for line in lines:
            if match := _LABEL.match(line):
                label = f"%{match[1]}"
            elif line.strip() and not line.lstrip().startswith((";", "#dbg")):
                blocks.setdefault(label, []).append(line.strip())
        return Function(header, parameters, blocks)

    def string(self, name: str) -> str:
        pattern = rf'(?m)^@"?{re.escape(name)}"? = [^"\n]*(c"[^"]*")'
        match = re.search(pattern, self.text)
        text = string_bytes(match[1]).decode(errors="replace") if match else ""
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())
