"""The JSON Schema of a spec, for editors."""

from typing import Any

from runtime._formats.device import FACTS
from runtime._formats.dtypes import DTYPES, SCALAR_DTYPES
from runtime._formats.index import TENSOR_KINDS
from runtime._formats.targets import TARGETS

from .args import COMMON_KEYS, KIND_KEYS
from .formulas import FORMS
from .parser import DIM_KEYS, KEYS, REQUIRED_KEYS

Schema = dict[str, Any]

_HELP = {
    "name": "The kernel's name in the bundle.",
    "entry": "file.py:Name beside the spec, or package.module:Name. The builder runs this code.",
    "targets": "The GPUs to compile for.",
    "args": "The arguments, in the caller's order. Each binds to the parameter of its name.",
    "matrix": "Axes that change what is computed.",
    "tune": "Axes that change only the speed.",
    "defaults": "The value of an axis for a call that selects none.",
    "let": "Names for expressions.",
    "where": "At build time: a variant is kept only if all of these hold.",
    "default_build": "Without --full, a variant is built only if all of these hold.",
    "init": "The entry is called with these, and returns the thing to compile.",
    "dims": "Sizes known only at run time.",
    "when": "At run time: a variant takes a call only if all of these hold.",
    "options": "Options for the compiler.",
    "env": "Environment variables for the compiler's process.",
    "device": "Facts about the GPU to assume. They are checked on the serving GPU.",
    "inputs": "The files, folders or globs that a child process or native code reads for it.",
    "import_roots": "Folders, relative to the spec, in which Python looks for modules.",
    "pdl_without_wait": "Allows a PDL launch of kernels that have no griddepcontrol.wait.",
    "description": "A note for readers of the spec.",
    "input": "The dtype of a tensor that is only read.",
    "output": "The dtype of a tensor that is written.",
    "inout": "The dtype of a tensor that is read and written.",
    "scalar": "The dtype of a number.",
    "pointer": "The dtype behind an address.",
    "const": "A value that is fixed at build time.",
    "none": "Always None.",
    "stream": "Where the launch stream goes.",
    "list": "Arguments that the entry takes as one list.",
    "tuple": "Arguments that the entry takes as one tuple.",
    "struct": "The NamedTuple or dataclass that `fields` construct.",
    "fields": "A struct's members.",
    "param": "The entry's parameter, if it has another name.",
    "if": "Where this is false, the argument is None.",
    "shape": "Each extent: a number, a dim, or an expression of dims.",
    "strides": "Each stride in elements; _ is a free one. Without this, compact and row-major.",
    "align": "The alignment of the address, in bytes.",
    "large": "Allows a span of 2**31 elements or more.",
    "in_place": "The tensors that this one may be the very same view as.",
    "overlaps": "With `any`, it may share memory with the other tensors in any way.",
    "count": "Makes the argument a list of this many.",
    "default": "What a call gets that omits the argument.",
    "value": "The runtime computes this, and the caller does not pass it.",
    "min": "The least value.",
    "max": "The greatest value.",
    "multiple_of": "Every value is a multiple of this.",
    "traced_as": "The DSL's type that the kernel sees the elements as. It has the dtype's width.",
    "nullable": "The address may be null.",
    "generic": "The kernel takes the pointer in the generic address space.",
    "captured": "Ties the spec to the compile that `cubinet capture` wrote it from.",
    "bits": "32 or 64.",
    "leading": "The dim stands for any number of leading axes, which the launcher folds.",
}
_REFERENCE = {"type": "string", "pattern": r"^[^:]+: *[^:\s]+\s*$"}
_TARGET = r"^([sS][mM]|compute)?[_-]?[0-9]{1,2}\.?[0-9][aAfF]?$"
_MARKER = {"enum": [True, None]}
_INTEGER = {"type": ["integer", "string"]}
_CONDITION = {"type": ["boolean", "integer", "string"]}
_SCALAR = {"type": ["number", "boolean", "string"]}
_DIM_TYPES = dict.fromkeys(DIM_KEYS, _INTEGER) | {"leading": {"type": "boolean"}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_list(item: Schema, least: int = 0) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, "minItems": least}]}


def _mapping(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _record(properties: dict[str, Schema], *required: str) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return {**schema, "required": list(required)} if required else schema


def _described(keys: tuple[str, ...], types: dict[str, Schema]) -> dict[str, Schema]:
    """A key that the parser gains is an error here until it has its help."""
    return {
        key: {"description": _HELP[key], "allOf": [types.get(key, _ref("value"))]} for key in keys
    }


def _dtype(names: Any) -> Schema:
    """Any expression may stand here, so the names are only suggestions."""
    return {"anyOf": [{"enum": list(names)}, {"type": "string"}, _ref("text")]}


def _argument() -> Schema:
    types: dict[str, Schema] = {
        **dict.fromkeys((*TENSOR_KINDS, "pointer"), _ref("dtype")),
        **dict.fromkeys(("none", "stream"), _MARKER),
        **dict.fromkeys(("list", "tuple", "fields"), _mapping(_ref("argument"))),
        **dict.fromkeys(("align", "count", "multiple_of"), _INTEGER),
        **dict.fromkeys(("default", "value", "min", "max"), _SCALAR),
        **dict.fromkeys(("if", "large", "generic", "nullable"), _CONDITION),
        "scalar": _dtype(SCALAR_DTYPES),
        "struct": _REFERENCE,
        "traced_as": _ref("value"),
        "param": {"type": "string"},
        "in_place": _one_or_list({"type": "string"}),
        "overlaps": {"enum": ["any"]},
        "shape": _one_or_list(_INTEGER),
        "strides": {"anyOf": [_one_or_list(_INTEGER), {"type": "null"}]},
    }
    kinds = [
        _record(
            _described((kind, *keys, *COMMON_KEYS), types),
            kind,
            *(key for key in keys if key in ("shape", "fields")),
        )
        for kind, keys in KIND_KEYS.items()
    ]
    return {"anyOf": [{"enum": ["stream", "none", "None", None]}, *kinds]}


def _value() -> Schema:
    types = {
        **dict.fromkeys(("import", "call"), _REFERENCE),
        **dict.fromkeys(("dict", "kwargs"), _mapping(_ref("value"))),
        "text": _SCALAR,
    }
    forms = [
        _record({key: types.get(key, _ref("value")) for key in keys}, form)
        for form, keys in FORMS.items()
    ]
    plain = {**_mapping(_ref("value")), "propertyNames": {"not": {"enum": list(FORMS)}}}
    items = {"type": "array", "items": _ref("value")}
    return {"anyOf": [_SCALAR, {"type": "null"}, items, *forms, plain]}


def spec_schema() -> Schema:
    target = {
        "anyOf": [{"enum": TARGETS}, {"type": "string", "pattern": _TARGET}, {"type": "number"}]
    }
    setting = {"anyOf": [_SCALAR, _ref("text"), _record({"value": _ref("value")}, "value")]}
    counts = _mapping({"type": ["integer", "string", "null"]})
    literals = {"type": "array", "items": _ref("literal")}
    types: dict[str, Schema] = {
        **dict.fromkeys(
            ("matrix", "tune"), _mapping({"allOf": [_ref("literal"), {"minItems": 1}]})
        ),
        **dict.fromkeys(("let", "init"), _mapping(_ref("value"))),
        **dict.fromkeys(("where", "default_build", "when"), _one_or_list(_CONDITION)),
        "name": {"type": ["string", "integer"], "pattern": r"^[^\s/.-][^\s/]*$", "maxLength": 100},
        "entry": _REFERENCE,
        "targets": _one_or_list(target, 1),
        "args": _mapping(_ref("argument")),
        "defaults": _mapping(_ref("literal")),
        "dims": _mapping(_record(_described(DIM_KEYS, _DIM_TYPES))),
        "options": _one_or_list(setting),
        "env": _mapping(setting),
        "device": _record(dict.fromkeys(FACTS, _INTEGER) | {"active_clusters": counts}),
        **dict.fromkeys(("inputs", "import_roots"), _one_or_list({"type": "string"})),
        "captured": {"type": "object"},
        "description": {"type": ["string", "null"]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Cubinet spec",
        **_record(_described(KEYS, types), *REQUIRED_KEYS),
        "patternProperties": {"^x-": {"description": "Holds anchors, and means nothing."}},
        "definitions": {
            "argument": _argument(),
            "value": _value(),
            "literal": {"anyOf": [_SCALAR, {"type": "null"}, _ref("text"), literals]},
            "text": _record({"text": _SCALAR}, "text"),
            "dtype": _dtype(DTYPES),
        },
    }
