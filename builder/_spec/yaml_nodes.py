"""Reads YAML into nodes that know their line. Scalars follow YAML 1.2, and no tag is obeyed."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runtime._errors import did_you_mean

from .._errors import SpecError
from .numerals import grouped_number

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 32
MAX_NODES = 200_000  # in a file, with every alias expanded
_CHARACTERS_PER_NODE = 8  # long text counts for more, since each alias of it is parsed anew

_INTEGER = re.compile(r"[-+]?[0-9]{1,40}|0o[0-7]{1,44}|0x[0-9a-fA-F]{1,32}")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_COMMA_HINT = " Inside {...} a comma starts the next key: put lists in [...], and text in quotes."
_UNREAD_KEYS = ("description", "x-")
# YAML 1.2 allows a tab between a key and its value, and before a comment; PyYAML does not.
_SEPARATOR = re.compile(r"(?m)(?<=[:,])[ \t]++|(?<![ \t])[ \t]++(?=#|$)")
_DESCRIPTION = re.compile(r"(?m)^description: .*(?:\n(?: .*)?$)*+")
_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "~"), None),
}


@dataclass(frozen=True)
class Location:
    path: Path
    line: int
    key: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.key}" if self.key else f"{self.path}:{self.line}"

    def error(self, message: str) -> SpecError:
        return SpecError(f"{self}: {message}")


@dataclass(frozen=True)
class Node:
    location: Location
    value: Any  # a scalar, a list of nodes, or a dict of them
    text: str = ""  # a scalar as it was typed
    quoted: bool = False
    size: int = 1
    height: int = 1
    doubt: str | None = None  # why a list's items may not be the ones that were meant

    @property
    def shown(self) -> str:
        if isinstance(self.value, (list, dict)):
            return "a list" if isinstance(self.value, list) else "a mapping"
        return f"'{self.text:.200}'"

    def expected(self, what: str, hint: str = "") -> SpecError:
        return self.location.error(f"expected {what}, got {self.shown}.{hint}")

    def _child(self, node: "Node", name: str) -> "Node":
        return node.at(Location(node.location.path, node.location.line, name))

    def at(self, location: Location) -> "Node":
        return Node(
            location, self.value, self.text, self.quoted, self.size, self.height, self.doubt
        )

    def as_list(self) -> list["Node"]:
        """A single value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        if self.doubt:
            raise self.location.error(self.doubt)
        return [self._child(item, self.location.key) for item in self.value]

    def as_mapping(self, keys: Collection[str] | None = None) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise self.expected("a mapping" + (f" with {', '.join(keys)}" if keys else ""))
        prefix = f"{self.location.key}." if self.location.key else ""
        children = {key: self._child(node, prefix + key) for key, node in self.value.items()}
        for key, child in children.items():
            if keys is not None and key not in keys:
                expected = f"one of {', '.join(keys)}" if keys else "none here"
                raise child.location.error(
                    f"unknown key; expected {expected}.{did_you_mean(key, keys)}"
                )
        return children

    def as_scalar(self) -> Any:
        if type(self.value) is int and _LEADING_ZERO.fullmatch(self.text):
            raise self.expected(
                "a number with no leading zero",
                " A comma starts the next item, so write 4096 and not 4,096; octal is 0o17.",
            )
        return self.value

    def as_text(self, what: str = "text") -> str:
        if isinstance(self.value, (list, dict)) or not self.text.strip():
            raise self.expected(what)
        return self.text.strip()


def scalar_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0 if text[:2] in ("0o", "0x") else 10)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _SPECIAL_FLOAT.fullmatch(text) else text


class _Composer:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._size = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors = {}
                node = self._node(next(self._events), 1, False)
                if node.value != "" or node.quoted:
                    yield node

    def _node(self, event: Any, depth: int, in_flow: bool) -> Node:
        location = Location(self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise location.error(
                    f"the alias *{event.anchor} has no finished anchor &{event.anchor} above it."
                )
            node = self._anchors[event.anchor]
        elif event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise location.error(f"the YAML tag {event.tag} is not allowed in a spec. Remove it.")
        elif depth > MAX_NESTING:
            raise location.error(f"expected at most {MAX_NESTING} levels of nesting, got more.")
        elif isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, location, in_flow)
        else:
            node = self._collection(event, location, depth)
        self._size += 1 if isinstance(event, yaml.CollectionStartEvent) else node.size
        if self._size > MAX_NODES or depth + node.height - 1 > MAX_NESTING:
            raise location.error(
                f"with its aliases expanded, this passes the limit of {MAX_NODES} values or "
                f"{MAX_NESTING} levels."
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, location: Location, in_flow: bool) -> Node:
        text, quoted = event.value, bool(event.style or event.tag)
        if in_flow and not quoted and text.count("(") > text.count(")"):
            raise location.error(
                f"the expression '{text}' was cut at a comma, which inside {{...}} or [...] "
                f'starts the next item. Put it in quotes: "{text}, ...)".'
            )
        size = 1 + len(text) // _CHARACTERS_PER_NODE
        return Node(location, text if quoted else scalar_value(text), text, quoted, size)

    def _collection(self, start: Any, location: Location, depth: int) -> Node:
        items: list[Node] = []
        lines: list[int] = []
        outline, end = [], -2  # of the whole numbers, and of the commas that have no space
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            items.append(self._node(event, depth + 1, bool(start.flow_style)))
            lines.append(event.start_mark.line + 1)
            outline.append("," if event.start_mark.index == end + 1 else ", ")
            outline.append(items[-1].text if type(items[-1].value) is int else "x")
            end = event.end_mark.index
        size = 1 + sum(item.size for item in items)
        height = 1 + max((item.height for item in items), default=0)
        if isinstance(start, yaml.MappingStartEvent):
            pairs = self._pairs(items, lines, bool(start.flow_style), depth == 1)
            return Node(location, pairs, size=size, height=height)
        for item in items:
            if _is_blank(item):
                raise item.location.error("this list item has no value. Give it one, or remove it.")
        doubt = grouped_number("".join(outline)) if start.flow_style and "," in outline else None
        return Node(location, items, size=size, height=height, doubt=doubt)

    def _pairs(
        self, items: list[Node], lines: list[int], in_flow: bool, at_top: bool
    ) -> dict[str, Node]:
        pairs: dict[str, Node] = {}
        written: dict[str, int] = {}
        for key, value, line in zip(items[::2], items[1::2], lines[::2], strict=True):
            name = key.as_text("a name as the key")
            location = Location(self._path, line, name)
            if name in written:
                raise location.error(
                    f"duplicate key; it is also on line {written[name]}. Keep one."
                )
            if _is_blank(value) and not (at_top and name.startswith(_UNREAD_KEYS)):
                hint = _COMMA_HINT if in_flow else " An empty mapping is written {}."
                hint = " A colon needs a space after it." if ":" in name else hint
                if in_flow and name.isdecimal():
                    hint = " A comma starts the next key, so write 16384 and not 16,384."
                raise location.error(f"this key has no value. Give it one, or remove it.{hint}")
            written[name] = line
            if name == "<<" and not key.quoted:
                for source in value.at(location).as_list():
                    for merged, node in source.as_mapping().items():
                        pairs.setdefault(merged, node)
            else:
                pairs[name] = value.at(location)
        return pairs


def _is_blank(node: Node) -> bool:
    return node.value == "" and not node.quoted


def _decode(content: bytes, path: Path) -> str:
    try:
        text = content.decode(json.detect_encoding(content))  # YAML has the same rules.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Location(path, line).error(
            "this is not UTF-8 text. Save the file as UTF-8."
        ) from None
    # Files that were joined keep the byte-order mark of each.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _syntax_error(error: yaml.YAMLError, text: str, path: Path) -> SpecError:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return Location(path, line).error(f"not valid YAML: {str(error).splitlines()[0]}.")
    mark = error.problem_mark
    location = Location(path, min(mark.line, text.rstrip().count("\n")) + 1)
    found = text[mark.index : mark.index + 1]
    if found == "\t":
        return location.error("a tab stands here, and YAML allows only spaces. Replace it.")
    if text.startswith("```", mark.index):
        return location.error("this line is a Markdown fence, not YAML. Remove it.")
    hint = ""
    if error.context and error.context_mark:
        hint = f" ({error.context} from line {error.context_mark.line + 1})"
    if found and found in "[{" and "flow" in (error.context or ""):
        hint += ". Inside {...} or [...], an expression with brackets needs quotes"
    return location.error(f"not valid YAML: {error.problem}{hint}.")


def _compose(text: str, path: Path) -> list[Node]:
    """libyaml is ten times as fast, but PyYAML's own parser explains errors better."""
    if yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):
            return list(_Composer(path, yaml.parse(text, yaml.CSafeLoader)).documents())
    try:
        return list(_Composer(path, yaml.parse(text, yaml.SafeLoader)).documents())
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, path) from None
    except (
        ValueError,
        OverflowError,
    ) as error:  # PyYAML lets a bad escape, such as \U00110000, out.
        raise Location(path, 1).error(f"not valid YAML: {error}.") from None


def _without_separating_tabs(text: str) -> str:
    """Tabs that are part of a quoted or block scalar stay."""
    spaced = _SEPARATOR.sub(lambda match: " " * len(match[0]), text)
    pieces, done = [], 0
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):  # Parsing reports it.
        for token in yaml.scan(spaced, yaml.SafeLoader):
            if isinstance(token, yaml.ScalarToken) and token.style:
                start, end = token.start_mark.index, token.end_mark.index
                if token.style in "|>":  # Its first line is a header, and blank lines end it.
                    header, _, body = spaced[start:end].partition("\n")
                    start += len(header) + 1
                    end = start + len(body.rstrip())
                pieces += [spaced[done:start], text[start:end]]
                done = end
    return "".join([*pieces, spaced[done:]])


def read_documents(path: Path, content: bytes) -> list[Node]:
    if len(content) > MAX_FILE_BYTES:
        raise Location(path, 1).error(
            f"expected a file of at most {MAX_FILE_BYTES} bytes. Split it."
        )
    text = _decode(content, path)
    code = _DESCRIPTION.sub(lambda match: match[0].replace("\xa0", " "), text)
    for number, line in enumerate(code.split("\n"), 1):
        if "\xa0" in line.partition("#")[0] and not any(quote in line for quote in "'\""):
            raise Location(path, number).error("a no-break space stands here. Type a plain space.")
    text = _without_separating_tabs(text) if "\t" in text else text
    if not (documents := _compose(text, path)):
        raise Location(path, 1).error("the file is empty; expected name, entry, targets and args.")
    return documents
