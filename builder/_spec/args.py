"""Reads the `args` section."""

from collections.abc import Collection, Iterator

from runtime._errors import did_you_mean, listed
from runtime._formats.dtypes import DTYPES
from runtime._formats.index import RESERVED_NAMES, TENSOR_KINDS

from .axes import check_name
from .formulas import read_formula, read_reference
from .model import GROUP_KINDS, ArgSpec, walk_args
from .yaml_nodes import Node

COMMON_KEYS = ("param", "if")
_TENSOR_KEYS = ("shape", "strides", "align", "large", "count", "overlaps", "traced_as")
KIND_KEYS: dict[str, tuple[str, ...]] = {
    "input": _TENSOR_KEYS,
    **dict.fromkeys(("output", "inout"), (*_TENSOR_KEYS, "in_place")),
    "scalar": ("default", "min", "max", "multiple_of", "value", "count"),
    "pointer": ("align", "count", "generic", "nullable", "traced_as"),
    "const": (),
    "none": (),
    "stream": (),
    "list": (),
    "tuple": (),
    "struct": ("fields",),
}
_MARKERS = ("none", "stream")


def _members_key(kind: str) -> str:
    return "fields" if kind == "struct" else kind


def scalar_names(section: Node) -> Iterator[str]:
    """The scalars that expressions may name, found before any expression is read."""
    for name, node in section.as_mapping().items():
        if isinstance(node.value, dict):
            if "scalar" in node.value and "count" not in node.value and name not in DTYPES:
                yield name
            for key in map(_members_key, GROUP_KINDS):
                if key in node.value:
                    yield from scalar_names(node.as_mapping()[key])


def _kind(node: Node) -> str:
    what = f"one of {', '.join(KIND_KEYS)}"
    if not isinstance(node.value, dict):
        word = "none" if node.value is None else node.text.lower()
        if word not in _MARKERS:
            hint = did_you_mean(word, _MARKERS)
            raise node.expected(f"`stream`, `none` or a mapping with {what}", hint)
        return word
    kinds = [key for key in node.value if key in KIND_KEYS]
    if len(kinds) > 1:
        raise node.location.error(f"expected one kind, got {' and '.join(kinds)}. Keep one.")
    if not kinds:
        node.as_mapping([*KIND_KEYS, *COMMON_KEYS, *sorted(set().union(*KIND_KEYS.values()))])
        raise node.location.error(f"expected the argument's kind: {what}.")
    return str(kinds[0])


def _read_arg(name: str, node: Node, known: Collection[str]) -> ArgSpec:
    check_name(name, node, in_expressions=False)
    kind = _kind(node)
    if not isinstance(node.value, dict):
        return ArgSpec(name, kind, name, node.location, {})
    if kind == "input" and "in_place" in node.value:
        raise node.location.error(
            f"`in_place` goes on the tensor that is written. Give that one `in_place: [{name}]`."
        )
    keys = node.as_mapping((kind, *KIND_KEYS[kind], *COMMON_KEYS))
    required = {**dict.fromkeys(TENSOR_KINDS, "shape"), "struct": "fields"}.get(kind)
    if required and required not in keys:
        raise node.location.error(f"expected the key `{required}` beside `{kind}`.")
    if "value" in keys and (extra := keys.keys() & {"default", "count"}):
        raise keys[min(extra)].location.error("the caller does not pass a scalar that has `value`.")
    if "count" in keys and "default" in keys:
        raise keys["default"].location.error("a list of scalars cannot have a default.")
    if kind in _MARKERS and (marker := keys.pop(kind)).value not in (True, None):
        raise marker.expected("true")
    param = keys.pop("param").as_text("a parameter's name") if "param" in keys else name
    members = _read_group(keys.pop(_members_key(kind)), known) if kind in GROUP_KINDS else ()
    maker = read_reference(keys.pop(kind)) if kind == "struct" else None
    in_place = tuple(keys.pop("in_place").as_list()) if "in_place" in keys else ()
    if (overlaps := keys.pop("overlaps", None)) and overlaps.text.lower() != "any":
        raise overlaps.expected("any", " To allow only the very same view, use `in_place`.")
    formulas = {
        key: read_formula(item, [*known, "_"] if key == "strides" else known)
        for key, item in keys.items()
    }
    return ArgSpec(
        name, kind, param, node.location, formulas, members, maker, in_place, bool(overlaps)
    )


def _read_group(section: Node, known: Collection[str]) -> tuple[ArgSpec, ...]:
    args = tuple(_read_arg(name, node, known) for name, node in section.as_mapping().items())
    params: dict[str, str] = {}
    for arg in args:
        if params.setdefault(arg.param, arg.name) != arg.name:
            raise arg.location.error(
                f"{params[arg.param]} already binds the parameter {arg.param}."
            )
    return args


def _check_in_place(args: Collection[ArgSpec]) -> None:
    tensors = [arg.name for arg in args if arg.kind in TENSOR_KINDS]
    for arg in args:
        others = [name for name in tensors if name != arg.name]
        for node in arg.in_place:
            if node.text not in others:
                hint = (
                    f" Write a list: [{node.text}]."
                    if "," in node.text
                    else did_you_mean(node.text, others)
                )
                raise node.expected(f"another tensor argument ({listed(others)})", hint)


def read_args(section: Node, known: Collection[str]) -> tuple[ArgSpec, ...]:
    args = _read_group(section, known)
    seen: dict[str, ArgSpec] = {}
    for arg, _ in walk_args(args):
        if arg.from_caller and arg.name in RESERVED_NAMES:
            raise arg.location.error(
                f"'{arg.name}' is a reserved name in calls. Rename the argument, and bind it with "
                f"`param: {arg.name}`."
            )
        if (arg.from_caller or arg.kind == "scalar") and seen.setdefault(arg.name, arg) is not arg:
            raise arg.location.error(
                f"line {seen[arg.name].location.line} has an argument of the same name. Rename "
                f"one, and bind it with `param: {arg.param}`."
            )
    _check_in_place(seen.values())
    return args
